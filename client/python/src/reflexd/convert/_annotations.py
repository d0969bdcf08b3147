"""The metadata in which a file declares what ONNX has no place for (docs/onnx.md)."""

import base64
import dataclasses
import hashlib
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray

PREFIX = "reflexd."


def encode_floats(values: ArrayLike) -> str:
    return base64.b64encode(np.asarray(values, "<f4").tobytes()).decode()


def decode_floats(text: str) -> NDArray[np.float32]:
    return np.frombuffer(base64.b64decode(text), "<f4")


def weights_digest(graph: onnx.GraphProto) -> str:
    digest = hashlib.sha256()
    for tensor in sorted(graph.initializer, key=lambda each: each.name):
        values = onnx.numpy_helper.to_array(tensor)
        if values.dtype.kind == "f":
            digest.update(values.astype("<f4").tobytes())
    return digest.hexdigest()


def annotate(model: onnx.ModelProto, entries: dict[str, str]) -> None:
    for key, value in entries.items():
        model.metadata_props.add(key=PREFIX + key, value=value)


def annotate_states(model: onnx.ModelProto, initial: Mapping[str, ArrayLike]) -> None:
    """Each of these inputs is fed by the output that has "next_" before its name."""
    for name, values in initial.items():
        annotate(model, {f"state.{name}": f"next_{name}"})
        if np.asarray(values).any():
            annotate(model, {f"initial.{name}": encode_floats(values)})


def annotate_example(
    model: onnx.ModelProto,
    inputs: Mapping[str, NDArray[Any]],
    outputs: Mapping[str, NDArray[Any]],
) -> None:
    """Each array is [steps, rows, ...]."""
    steps, rows = map(str, next(iter(inputs.values())).shape[:2])
    entries = {"weights": weights_digest(model.graph), "steps": steps, "rows": rows}
    entries |= {f"input.{name}": encode_floats(x) for name, x in inputs.items()}
    entries |= {f"output.{name}": encode_floats(x) for name, x in outputs.items()}
    annotate(model, {f"example.{key}": text for key, text in entries.items()})


def metadata_of(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def entries_under(model: onnx.ModelProto, prefix: str = "") -> dict[str, str]:
    """Our entries whose keys start so, by the rest of their keys."""
    return {
        key.removeprefix(PREFIX + prefix): value
        for key, value in metadata_of(model).items()
        if key.startswith(PREFIX + prefix)
    }


def _ports_text(ports: Iterable[onnx.ValueInfoProto], skipped_axes: int) -> str:
    def shape(port: onnx.ValueInfoProto) -> list[int]:
        return [axis.dim_value for axis in port.type.tensor_type.shape.dim]

    return ", ".join(f"{p.name} {shape(p)[skipped_axes:]}" for p in ports) or "none"


@dataclasses.dataclass
class Converted:
    """A model, with what its user is told and the entries that it still lacks."""

    model: onnx.ModelProto
    source: str
    assumptions: list[str]
    notices: list[str]
    entries: dict[str, str]

    def report(self, logger: logging.Logger) -> None:
        graph, states = self.model.graph, entries_under(self.model, "state.")
        inputs = [port for port in graph.input if port.name not in states]
        outputs = [port for port in graph.output if port.name not in states.values()]
        kept = [port for port in graph.input if port.name in states]
        logger.info("Source   %s", self.source)
        logger.info("Inputs   %s", _ports_text(inputs, 1))
        logger.info("Outputs  %s", _ports_text(outputs, 1))
        logger.info("State    %s", _ports_text(kept, 0))
        for line in self.assumptions:
            logger.warning("%s", line)
        for line in self.notices:
            logger.info("%s", line)

    def finish(self) -> bytes:
        """Adds the notices and the entries to the model, and returns its file."""
        notices = [*self.assumptions, *self.notices]
        annotate(self.model, {f"notice.{i:02}": x for i, x in enumerate(notices)})
        annotate(self.model, {"source": self.source, **self.entries})
        data: bytes = self.model.SerializeToString()
        return data
