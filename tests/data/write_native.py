"""Writes samples of the native file from the layout in docs/models.md alone.

Every later release must open those files, so there is no need to run this again.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file


def write_v1() -> None:
    values = {
        "w": [[1, 2], [-3, -4]],
        "b": [0.5, 0],
        "x": [[[-1, 0]]],
        "y": [[[0, 3]]],
    }
    layer = {
        "type": "combination",
        "out": 2,
        "activation": "relu",
        "parameters": {"weights": "w", "bias": "b"},
    }
    example = {
        "steps": 1,
        "rows": 1,
        "inputs": {"input": "x"},
        "outputs": {"output": "y"},
    }
    write("native_v1", 1, values, {"layers": [layer], "example": example})


def write_v2() -> None:
    values = {"w": [[1, 2], [3, 4]], "a": [1, -1], "b": [0, 1]}
    layers = [
        {
            "name": name,
            "type": "combination",
            "out": 2,
            "parameters": {"weights": weights, "bias": name},
        }
        for name, weights in (("a", "w"), ("b", {"same_as": "a"}))
    ]
    write("native_v2", 2, values, {"layers": layers})


def write_loop() -> None:
    step = {"type": "combination", "out": 2, "bias": False}
    layers = [
        {**step, "name": "a", "parameters": {"weights": "w"}},
        {"name": "turn", "type": "loop", "turns": 3},
        {**step, "name": "b", "inputs": ["turn:1"]}
        | {"parameters": {"weights": {"same_as": "a"}}},
        {"name": "end", "type": "loop_end", "inputs": ["turn", "b", "b"]},
    ]
    members = {"layers": layers, "outputs": [{"value": "end:1"}]}
    write("stored/v2/loop", 2, {"w": [[0, 1], [1, 1]]}, dict(members))


def write(
    file: str, version: int, values: dict[str, object], members: dict[str, object]
) -> None:
    tensors = {name: np.array(each, np.float32) for name, each in values.items()}
    graph = json.dumps(
        {"format_version": version, "inputs": [{"shape": [2]}]} | members
    )
    checksum = hashlib.sha256(graph.encode())
    for name, tensor in sorted(tensors.items()):
        shape = ",".join(map(str, tensor.shape))
        checksum.update(f"\n{name}\n{shape}\n".encode() + tensor.tobytes())
    metadata = {"reflexd.graph": graph, "reflexd.sha256": checksum.hexdigest()}
    path = Path(__file__).parent / f"{file}.safetensors"
    save_file(tensors, path, metadata)


if __name__ == "__main__":
    write_v1()
    write_v2()
    write_loop()
