"""Records what ONNX Runtime makes of a model, in the form of the corpus's cases."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

Array = Any
Draw = Callable[[np.random.Generator, Sequence[int]], Array]

DTYPES = {"float": "float32", "double": "float64"}


def uniform(rng: np.random.Generator, shape: Sequence[int]) -> Array:
    """Multiples of 1/64 within 2, which are short in print and exact."""
    return rng.integers(-128, 129, shape) / 64


def below(count: int) -> Draw:
    return lambda rng, shape: rng.integers(0, count, shape)


@dataclass
class Case:
    name: str
    model: bytes
    # Each input that is state, with the output that is its next value.
    state: Mapping[str, str] = field(default_factory=dict)
    draws: Mapping[str, Draw] = field(default_factory=dict)
    batched: bool = True  # Whether the first axis of each port is the batch.
    left_out: Sequence[str] = ()  # Outputs that are not served.
    atol: float = 2e-5


def pack(rows: list[Array], steps: int, batched: bool) -> dict[str, object]:
    array = np.array([row[0] if batched else row for row in rows], "float64")
    array = array.reshape(-1, steps, *array.shape[1:]).swapaxes(0, 1)
    data = [float(f"{x:.7g}") for x in array.flatten()]
    return {"shape": array.shape, "data": [int(x) if x % 1 == 0 else x for x in data]}


def write(
    path: Path,
    case: Case,
    steps: int,
    inputs: Mapping[str, list[Array]],
    outputs: Mapping[str, list[Array]],
) -> None:
    """Each port has a value for each row and, within that, for each step."""
    contents = {
        "atol": case.atol,
        "state": list(case.state.items()),
        "inputs": {k: pack(v, steps, case.batched) for k, v in inputs.items()},
        "outputs": {k: pack(v, steps, case.batched) for k, v in outputs.items()},
    }
    path.write_text(json.dumps(contents, separators=(",", ":"), allow_nan=False) + "\n")


def record(case: Case, folder: Path, rows: int = 2) -> None:
    """Runs each row by itself, with its state starting at zero."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = (
        onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    )
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(case.model, options)
    names = [port.name for port in session.get_outputs()]
    served = [n for n in names if n not in (*case.state.values(), *case.left_out)]
    rng = np.random.default_rng(1)
    steps = 3 if case.state else 1
    inputs: dict[str, list[Array]] = {}
    outputs: dict[str, list[Array]] = {name: [] for name in served}
    for _ in range(rows):
        results: dict[str, Array] = {}
        for _ in range(steps):
            feed = {}
            for port in session.get_inputs():
                shape = [n if isinstance(n, int) else 1 for n in port.shape]
                kind = port.type.removeprefix("tensor(").removesuffix(")")
                if port.name in case.state:
                    value = results.get(case.state[port.name], np.zeros(shape))
                else:
                    value = case.draws.get(port.name, uniform)(rng, shape)
                    inputs.setdefault(port.name, []).append(value)
                feed[port.name] = np.array(value, DTYPES.get(kind, kind)).reshape(shape)
            results = dict(zip(names, session.run(None, feed), strict=True))
            for name in served:
                outputs[name].append(results[name])
    write(folder / f"{case.name}.json", case, steps, inputs, outputs)
    (folder / f"{case.name}.onnx").write_bytes(case.model)
