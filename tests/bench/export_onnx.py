"""Writes a benchmark policy as the ONNX graph that PyTorch would export for it.

Reads the JSON that `reflexctl convert --format json` writes. It handles the
chains of dense and GRU layers in policies/, and nothing more.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

OPERATORS = {"relu": "Relu", "elu": "Elu"}


class Exporter:
    def __init__(self, width: int) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.inputs = [self.port("input", ["batch", width])]
        self.states: list[onnx.ValueInfoProto] = []
        self.value = "input"
        self.width = width

    @staticmethod
    def port(name: str, shape: list[int | str]) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    def constant(self, array: np.ndarray) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def apply(self, operator: str, *constants: np.ndarray, **attributes: int) -> None:
        inputs = [self.value, *map(self.constant, constants)]
        self.value = f"value{len(self.nodes)}"
        self.nodes.append(
            helper.make_node(operator, inputs, [self.value], **attributes)
        )

    def add(self, layer: dict[str, Any]) -> None:
        weights = {
            name: np.array(values, np.float32)
            for name, values in layer.get("parameters", {}).items()
        }
        if layer["type"] == "combination":
            self.width = layer["out"]
            self.apply("Gemm", weights["weights"], weights["bias"], transB=1)
        elif layer["type"] == "gru":
            self.add_gru(layer["hidden"], weights)
        function = layer.get("function", layer.get("activation"))
        if function is not None:
            self.apply(OPERATORS[function])

    def add_gru(self, hidden: int, weights: dict[str, Any]) -> None:
        def gates(name: str) -> np.ndarray:
            reset, update, new = np.split(weights[name], 3)
            return np.concatenate([update, reset, new])[None]

        biases = np.concatenate([gates("bias_input"), gates("bias_hidden")], axis=1)
        constants = [gates("weights_input"), gates("weights_hidden"), biases]
        first_axis = np.array([0], np.int64)
        self.apply("Unsqueeze", first_axis)
        self.nodes.append(
            helper.make_node(
                "GRU",
                [self.value, *map(self.constant, constants), "", "h_in"],
                ["", "h_out"],
                hidden_size=hidden,
                linear_before_reset=1,
            )
        )
        self.inputs.append(self.port("h_in", [1, "batch", hidden]))
        self.states.append(self.port("h_out", [1, "batch", hidden]))
        self.value, self.width = "h_out", hidden
        self.apply("Squeeze", first_axis)

    def finish(self) -> onnx.ModelProto:
        self.nodes[-1].output[0] = "output"
        outputs = [self.port("output", ["batch", self.width]), *self.states]
        graph = helper.make_graph(
            self.nodes, "policy", self.inputs, outputs, self.constants
        )
        return helper.make_model(
            graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]
        )


def main(source: str, destination: str) -> None:
    description = json.loads(Path(source).read_text())
    exporter = Exporter(description["inputs"][0]["shape"][0])
    for layer in description["layers"]:
        exporter.add(layer)
    onnx.save(exporter.finish(), destination)


if __name__ == "__main__":
    main(*sys.argv[1:])
