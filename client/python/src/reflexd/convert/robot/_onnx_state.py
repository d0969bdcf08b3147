"""Finds the memory of an ONNX policy, by the rules of docs/onnx.md.

The server guesses nothing in a file that has an example, so a wrapped model has to
declare each state, and must not hide one that its export lost.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx

from reflexd.convert._errors import ConversionError

# Each value of one trial step, by name.
Values = Mapping[str, Any]

_RECURRENT = ("RNN", "GRU", "LSTM")
# For a recurrent node's initial h and c, the places of the results that continue them.
_CONTINUED_BY = {5: (0, 1), 6: (2,)}
_MOVES = frozenset(
    {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Cast"}
    | {"Slice", "Split", "Gather", "Concat", "Expand", "ScatterND", "ScatterElements"}
)
# A cell keeps its state by masking it and adding to it, with no weights on the way.
_KEEPS = _MOVES | {"Mul", "Add", "Sub", "Where"}
_TIME_WORDS = frozenset(
    {"in", "ins", "input", "past", "prev", "previous", "last", "old", "init", "initial"}
    | {"current", "out", "outs", "output", "present", "next", "new", "updated"}
    | {"final", "n", "key", "values"}
)
_MEMORY_WORDS = frozenset(
    {"h", "c", "hx", "cx", "hxs", "hidden", "cell", "carry", "memory", "mem", "cache"}
    | {"kv", "rnn", "lstm", "gru", "recurrent", "history", "hist", "buffer", "state"}
    | {"hiddens", "mems", "caches", "states"}
)


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name.removesuffix(":0"))
    return re.findall(r"[a-z]+|\d+", spaced.lower())


def _names_match(before: str, after: str) -> bool:
    old, new = _words(before), _words(after)
    subject = [word for word in old if word not in _TIME_WORDS]
    if subject != [word for word in new if word not in _TIME_WORDS]:
        return False
    if "past" in old and "present" in new:
        return old[-1] == new[-1]
    if all(word.isdigit() for word in subject):
        return False
    goes_through = {"in", "ins"} & set(old) and {"out", "outs"} & set(new)
    return bool(goes_through or _MEMORY_WORDS.intersection(old))


def _reached(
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


def _computed(node: onnx.NodeProto, place: int) -> Iterable[str]:
    return () if node.op_type in ("Shape", "Size") else node.output


def _kept(node: onnx.NodeProto, place: int) -> Iterable[str]:
    if node.op_type in _RECURRENT:
        places = _CONTINUED_BY.get(place, ())
        return [name for i, name in enumerate(node.output) if i in places]
    return node.output if node.op_type in _KEEPS else ()


def _moved(node: onnx.NodeProto, place: int) -> Iterable[str]:
    return node.output if node.op_type in _MOVES else ()


def _results_of(graph: onnx.GraphProto, *operators: str) -> set[str]:
    made = (x for n in graph.node if n.op_type in operators for x in n.output)
    return _reached(graph, made, _moved)


def _are_alike(a: Any, b: Any) -> bool:
    a, b = np.squeeze(a), np.squeeze(b)
    return bool(a.shape == b.shape and a.dtype == b.dtype)


def _check_given(
    inputs: list[str], outputs: list[str], values: Values, given: Mapping[str, str]
) -> None:
    for name, output in given.items():
        if name not in inputs or output not in outputs:
            raise ConversionError(
                f"the state {name}={output} does not name an input and an output; the "
                f"inputs are {', '.join(inputs)}, and the outputs {', '.join(outputs)}"
            )
        if not _are_alike(values[name], values[output]):
            raise ConversionError(
                f"the state {name}={output} pairs the shapes {values[name].shape} and "
                f"{values[output].shape}; pair ports of one shape and type"
            )


def find_states(
    graph: onnx.GraphProto, inputs: list[str], values: Values, given: Mapping[str, str]
) -> dict[str, str]:
    """For each input that is state, the output that is its next value."""
    outputs = [port.name for port in graph.output]
    _check_given(inputs, outputs, values, given)
    pairs = dict(given)
    kept = {name: _reached(graph, [name], _kept) for name in inputs}
    squashed = _results_of(graph, "Tanh")
    gates = _results_of(graph, "Sigmoid")
    gated = _reached(
        graph,
        (
            node.output[0]
            for node in graph.node
            if node.op_type == "Mul"
            and squashed.intersection(node.input)
            and gates.intersection(node.input)
        ),
        _moved,
    )

    def is_continued(name: str, output: str) -> bool:
        return output in kept[name]

    def is_hidden(name: str, output: str) -> bool:
        """The h of an LSTM or RNN cell that is written out passes through weights."""
        is_named = bool(_MEMORY_WORDS.intersection(_words(name)))
        is_cell = output in gated or (output in squashed and is_named)
        return is_cell and output in _reached(graph, [name], _computed)

    for rule in (_names_match, is_continued, is_hidden):
        matches = [
            (name, output)
            for name in inputs
            for output in outputs
            if name not in pairs
            and output not in pairs.values()
            and _are_alike(values[name], values[output])
            and rule(name, output)
        ]
        # Of outputs that are equal, state is the last. Other doubts pair nothing.
        for name, output in matches:
            rivals = [(a, b) for a, b in matches if a == name or b == output]
            is_sure = rule is not is_hidden or len(rivals) == 1
            is_sure &= all(a == name for a, _ in rivals) and rivals[-1][1] == output
            if is_sure and len(pairs) + 1 < len(inputs):
                pairs[name] = output
    return {name: pairs[name] for name in inputs if name in pairs}


def _lost_states(graph: onnx.GraphProto, values: Values) -> Iterator[onnx.NodeProto]:
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [port.name for port in graph.input if port.name not in weights]
    varying = _reached(graph, inputs, _computed)
    frames = _reached(graph, inputs, _moved)
    gates, squashed = _results_of(graph, "Sigmoid"), _results_of(graph, "Tanh")
    for node in graph.node:
        fixed = [np.size(values[x]) for x in node.input if x and x not in varying]
        live = [x for x in node.input if x in varying]
        if node.op_type in _RECURRENT:
            layout = next((x.i for x in node.attribute if x.name == "layout"), 0)
            starts = [*node.input[5:7], "", ""][: 2 if node.op_type == "LSTM" else 1]
            if values[node.input[0]].shape[layout] == 1 and set(starts) - varying:
                yield node
        elif len(fixed) == len(live) == 1 and np.size(values[live[0]]) > 1:
            size = np.size(values[live[0]])
            # An LSTM's forget gate on a constant c, or a GRU's constant h less its n.
            ends = {"Mul": gates, "Sub": squashed}.get(node.op_type, set())
            is_cell = gates and squashed and live[0] in ends and fixed[0] == size
            is_history = node.op_type == "Concat" and live[0] in frames
            if is_cell or (is_history and fixed[0] >= size and fixed[0] % size == 0):
                yield node


def check_memory_is_not_lost(graph: onnx.GraphProto, values: Values) -> None:
    """Exporting a module turns the memory in its buffers into constants."""
    for node in _lost_states(graph, values):
        raise ConversionError(
            f"its node {node.name or node.output[0]!r} ({node.op_type}) starts from a "
            "constant at every step, so the export has lost the policy's memory; wrap "
            "its TorchScript or checkpoint instead, or the result of `reflexctl convert "
            "FILE --hidden-state carry -o carried.onnx`"
        )
