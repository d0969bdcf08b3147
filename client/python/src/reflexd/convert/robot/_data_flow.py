"""Follows values through an ONNX graph, whose nodes are in the order that they run."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import onnx

# Each value of one trial step, by name.
Values: TypeAlias = Mapping[str, Any]

RECURRENT = ("RNN", "GRU", "LSTM")
# For a recurrent node's initial h and c, the places of the results that continue them.
_CONTINUED_BY = {5: (0, 1), 6: (2,)}
_MOVES = frozenset(
    {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Cast"}
    | {"Slice", "Split", "Gather", "Concat", "Expand", "ScatterND", "ScatterElements"}
)
# A cell keeps its state by masking it and adding to it, with no weights on the way.
_KEEPS = _MOVES | {"Mul", "Add", "Sub", "Where"}


def reached_from(
    graph: onnx.GraphProto,
    sources: Iterable[str],
    results: Callable[[onnx.NodeProto, int], Iterable[str]],
) -> set[str]:
    """`results` gives those of a node that its input at some place leads to."""
    reached = set(sources)
    for node in graph.node:
        for place, name in enumerate(node.input):
            if name and name in reached:
                reached.update(results(node, place))
    return reached


def computed(node: onnx.NodeProto, place: int) -> Iterable[str]:
    return () if node.op_type in ("Shape", "Size") else node.output


def kept(node: onnx.NodeProto, place: int) -> Iterable[str]:
    if node.op_type in RECURRENT:
        places = _CONTINUED_BY.get(place, ())
        return [name for i, name in enumerate(node.output) if i in places]
    return node.output if node.op_type in _KEEPS else ()


def moved(node: onnx.NodeProto, place: int) -> Iterable[str]:
    return node.output if node.op_type in _MOVES else ()


def results_of(graph: onnx.GraphProto, *operators: str) -> set[str]:
    made = (x for n in graph.node if n.op_type in operators for x in n.output)
    return reached_from(graph, made, moved)
