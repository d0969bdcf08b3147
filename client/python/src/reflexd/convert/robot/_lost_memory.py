"""Refuses an ONNX policy whose export turned its memory into constants.

The server would, but it trusts a file with an example, as a wrapped model is.
"""

import numpy as np
import onnx

from reflexd.convert._errors import ConversionError
from reflexd.convert.robot._data_flow import (
    RECURRENT,
    Values,
    computed,
    moved,
    reached_from,
    results_of,
)


class _Signs:
    """Each method says whether a node starts from a constant where memory belongs."""

    def __init__(
        self, graph: onnx.GraphProto, inputs: list[str], values: Values
    ) -> None:
        self._values = values
        self._varying = reached_from(graph, inputs, computed)
        self._frames = reached_from(graph, inputs, moved)
        self._gates = results_of(graph, "Sigmoid")
        self._squashed = results_of(graph, "Tanh")
        self._overwritten = {x.input[0] for x in graph.node if "Scatter" in x.op_type}

    def _size(self, name: str) -> int:
        return int(np.size(self._values[name]))

    def recurrent_node(self, node: onnx.NodeProto) -> bool:
        """One that runs over a window of several steps has no memory to lose."""
        layout = next((x.i for x in node.attribute if x.name == "layout"), 0)
        starts = [*node.input[5:7], "", ""][: 2 if node.op_type == "LSTM" else 1]
        is_one_step = self._values[node.input[0]].shape[layout] == 1
        return bool(is_one_step and set(starts) - self._varying)

    def gated_cell(self, node: onnx.NodeProto) -> bool:
        """An LSTM's forget gate on a constant c, or a GRU's constant h less its n."""
        live, fixed = sorted(node.input, key=lambda name: name not in self._varying)
        return bool(
            self._gates
            and self._squashed
            and live in (self._gates if node.op_type == "Mul" else self._squashed)
            and fixed not in self._varying
            and self._size(fixed) == self._size(live) > 1
        )

    def plain_cell(self, node: onnx.NodeProto) -> bool:
        """Recurrent weights, which are square, on a constant h."""
        h, weights = sorted(map(self._size, node.input[:2]))
        return h > 1 and weights == h * h and self._varying.isdisjoint(node.input)

    def joined_history(self, node: onnx.NodeProto) -> bool:
        """A flat vector with constants after it is more likely padded."""
        live = [name for name in node.input if name in self._varying]
        if len(live) != 1 or live[0] not in self._frames:
            return False
        is_stacked = np.squeeze(self._values[node.output[0]]).ndim > 1
        is_newest_last = live[0] == node.input[-1]
        return (is_stacked or is_newest_last) and self._holds_frames(node, live[0])

    def written_history(self, node: onnx.NodeProto) -> bool:
        """A tensor that is filled frame by frame keeps nothing."""
        target, _, frame = node.input
        return (
            target not in self._varying
            and frame in self._frames
            and node.output[0] not in self._overwritten
            and self._holds_frames(node, frame)
        )

    def _holds_frames(self, node: onnx.NodeProto, frame: str) -> bool:
        size, whole = self._size(frame), self._size(node.output[0])
        return size > 1 and whole >= 2 * size and whole % size == 0


def check_memory_is_not_lost(
    graph: onnx.GraphProto, inputs: list[str], values: Values
) -> None:
    signs = _Signs(graph, inputs, values)
    tests = {
        **dict.fromkeys(RECURRENT, signs.recurrent_node),
        **dict.fromkeys(("Mul", "Sub"), signs.gated_cell),
        **dict.fromkeys(("Gemm", "MatMul"), signs.plain_cell),
        **dict.fromkeys(("ScatterND", "ScatterElements"), signs.written_history),
        "Concat": signs.joined_history,
    }
    for node in graph.node:
        if node.op_type in tests and tests[node.op_type](node):
            raise ConversionError(
                f"its node {node.name or node.output[0]!r} ({node.op_type}) starts "
                "from a constant at every step, so the export has lost the policy's "
                "memory; wrap its TorchScript or checkpoint instead, or the result of "
                "`reflexctl convert FILE --hidden-state carry --format onnx -o "
                "carried.onnx`"
            )
