"""Writes native_v1.safetensors from the layout in docs/models.md alone.

Every later release must open that file, so there is no need to run this again.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file


def main() -> None:
    values = {
        "w": [[1, 2], [-3, -4]],
        "b": [0.5, 0],
        "x": [[[-1, 0]]],
        "y": [[[0, 3]]],
    }
    tensors = {name: np.array(each, np.float32) for name, each in values.items()}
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
    graph = json.dumps(
        {
            "format_version": 1,
            "inputs": [{"shape": [2]}],
            "layers": [layer],
            "example": example,
        }
    )
    checksum = hashlib.sha256(graph.encode())
    for name, tensor in sorted(tensors.items()):
        shape = ",".join(map(str, tensor.shape))
        checksum.update(f"\n{name}\n{shape}\n".encode() + tensor.tobytes())
    metadata = {"reflexd.graph": graph, "reflexd.sha256": checksum.hexdigest()}
    save_file(tensors, Path(__file__).with_name("native_v1.safetensors"), metadata)


if __name__ == "__main__":
    main()
