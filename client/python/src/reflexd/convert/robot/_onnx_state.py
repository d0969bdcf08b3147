"""Pairs an ONNX policy's inputs with their next values, by the rules of docs/onnx.md.

The server guesses nothing in a file that has an example, so a wrapped model has to
declare each state.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from reflexd.convert._errors import ConversionError
from reflexd.convert.robot._data_flow import (
    Values,
    computed,
    kept,
    moved,
    reached_from,
    results_of,
)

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


def names_action(name: str) -> bool:
    subject = [x for x in _words(name) if x not in _TIME_WORDS and not x.isdigit()]
    return subject[-1:] in (["act"], ["action"], ["actions"])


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


class _Cells:
    """Tells from the data flow which output continues which input."""

    def __init__(self, graph: onnx.GraphProto, outputs: list[str]) -> None:
        self._graph = graph
        self._outputs = outputs
        self._squashed, gates = results_of(graph, "Tanh"), results_of(graph, "Sigmoid")
        products = (
            node.output[0]
            for node in graph.node
            if node.op_type == "Mul"
            and self._squashed.intersection(node.input)
            and gates.intersection(node.input)
        )
        self._gated = reached_from(graph, products, moved)

    def _feeds_another(self, name: str, output: str) -> bool:
        """Unlike an input that the policy only corrects, such as a planner's action."""
        fed = reached_from(self._graph, [name], computed).intersection(self._outputs)
        return output in fed and len(fed) > 1 and not names_action(output)

    def continues(self, name: str, output: str) -> bool:
        is_kept = output in reached_from(self._graph, [name], kept)
        return is_kept and self._feeds_another(name, output)

    def is_hidden(self, name: str, output: str) -> bool:
        """The h of an LSTM or RNN cell that is written out passes through weights."""
        is_read = any(output in node.input for node in self._graph.node)
        is_named = bool(_MEMORY_WORDS.intersection(_words(name)))
        is_plain_cell = output in self._squashed and (is_read or is_named)
        is_cell = is_plain_cell or output in self._gated
        return is_cell and self._feeds_another(name, output)


def find_states(
    graph: onnx.GraphProto, inputs: list[str], values: Values, given: Mapping[str, str]
) -> dict[str, str]:
    """For each input that is state, the output that is its next value."""
    outputs = list(dict.fromkeys(port.name for port in graph.output))
    _check_given(inputs, outputs, values, given)
    pairs, cells = dict(given), _Cells(graph, outputs)
    for rule in (_names_match, cells.continues, cells.is_hidden):
        matches = [
            (name, output)
            for name in inputs
            for output in outputs
            if name not in pairs
            and output not in pairs.values()
            and _are_alike(values[name], values[output])
            and rule(name, output)
        ]
        for name, output in matches:
            rivals = sum(a == name or b == output for a, b in matches) - 1
            if not rivals and len(pairs) + 1 < len(inputs):
                pairs[name] = output
    return {name: pairs[name] for name in inputs if name in pairs}
