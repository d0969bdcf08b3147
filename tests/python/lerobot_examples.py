"""Small converted policies of LeRobot's, and the examples in their files."""

import numpy as np
import onnx

from harness import ROOT
from reflexd.convert._annotations import decode_floats, entries_under


def converted(kind):
    return ROOT / f"tests/data/lerobot/{kind}.onnx"


def example_of(kind):
    """The first robot's inputs, and the chunk that LeRobot gave for them."""
    model = onnx.load(converted(kind))
    stored = entries_under(model, "example.")

    def first(side, port):
        shape = [axis.dim_value for axis in port.type.tensor_type.shape.dim[1:]]
        return decode_floats(stored[f"{side}.{port.name}"]).reshape(-1, *shape)[0]

    inputs = {port.name: first("input", port) for port in model.graph.input}
    inputs["observation.images.top"] = inputs["observation.images.top"].astype(np.uint8)
    return inputs, first("output", model.graph.output[0])
