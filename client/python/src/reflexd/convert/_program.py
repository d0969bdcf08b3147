"""One step of a policy as a pure function, in PyTorch's own operators."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

_SERIALS = itertools.count()


@dataclasses.dataclass(eq=False)
class Value:
    """A constant, the result of an operator, or else an input or a state."""

    name: str = ""
    constant: torch.Tensor | None = None
    operator: Callable[..., Any] | None = None
    arguments: tuple[Any, ...] = ()  # With values in place of tensors.
    keywords: dict[str, Any] = dataclasses.field(default_factory=dict)
    varies: bool = False  # Whether it depends on an input or a state.
    is_random: bool = False
    # An operand is always older than its result.
    serial: int = dataclasses.field(default_factory=lambda: next(_SERIALS))

    def operands(self) -> list["Value"]:
        found: list[Value] = []
        replaced((self.arguments, self.keywords), Value, found.append)
        return found


def replaced(tree: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """An operator's arguments, with each of one type changed."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, dict):
        return {key: replaced(item, kind, change) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        items = [replaced(item, kind, change) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return tree


def needed_for(results: Iterable[Value]) -> list[Value]:
    """The results and all that they are computed from, in running order."""
    seen, waiting = set(), list(results)
    while waiting:
        value = waiting.pop()
        if value not in seen:
            seen.add(value)
            waiting += value.operands()
    return sorted(seen, key=lambda value: value.serial)


@dataclasses.dataclass
class State:
    current: Value
    next: Value
    initial: torch.Tensor


class Program(torch.nn.Module):
    """Takes the inputs and then the states, and returns the outputs and the states."""

    def __init__(
        self, inputs: Sequence[Value], outputs: Sequence[Value], states: Sequence[State]
    ) -> None:
        super().__init__()
        self.states = states
        self._given = [*inputs, *(state.current for state in states)]
        self._results = [*outputs, *(state.next for state in states)]
        self.values = needed_for(self._results)
        # As buffers, the constants become initializers under names that tell of them.
        self._buffer_names: dict[Value, str] = {}
        for value in self.values:
            if value.constant is not None:
                name = f"{value.name or 'constant'}#{len(self._buffer_names)}"
                self._buffer_names[value] = name.replace(".", "/")
                self.register_buffer(self._buffer_names[value], value.constant)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        known = dict(zip(self._given, tensors, strict=True))
        for value in self.values:
            if value.constant is not None:
                known[value] = getattr(self, self._buffer_names[value])
            elif value.operator is not None:
                arguments, keywords = replaced(
                    (value.arguments, value.keywords), Value, known.__getitem__
                )
                known[value] = value.operator(*arguments, **keywords)
        # The exporter gives a tensor one name, and one may be several results.
        return tuple(known[value].clone() for value in self._results)
