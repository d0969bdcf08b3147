"""The observations of a robot's last control ticks."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from reflexd._tensors import Inputs, numbers

# One tick's inputs, by name.
Kept: TypeAlias = dict[str, Any]


def keep(observation: Inputs) -> Kept:
    """Arrays are copied, because a camera's driver may use its buffer again."""
    named = observation if isinstance(observation, Mapping) else {"": observation}
    return {
        name: numbers(name, value).copy()
        if isinstance(value, Sequence) or hasattr(value, "__array__")
        else value
        for name, value in named.items()
    }


class History:
    def __init__(self, ticks: int) -> None:
        """With 0 ticks, the model takes one observation and has no axis for ticks."""
        self._has_axis = ticks > 0
        self._ticks: deque[Kept] = deque(maxlen=max(ticks, 1))

    def add(self, kept: Kept, ticks: int) -> None:
        """It stands for that many ticks. With 0, it replaces the newest."""
        self._ticks.extend([kept] * ticks)
        self._ticks[-1] = kept

    def inputs(self) -> Inputs:
        newest = self._ticks[-1]
        if not self._has_axis:
            return newest
        if any(tick.keys() != newest.keys() for tick in self._ticks):
            raise ValueError("the inputs differ from tick to tick; give the same ones")
        return {name: self._stack(name) for name in newest}

    def _stack(self, name: str) -> Any:
        arrays = [numbers(name, tick[name]) for tick in self._ticks]
        if len(shapes := {array.shape for array in arrays}) > 1:
            raise ValueError(
                f"input {name!r} has the shapes {sorted(shapes)} at different ticks"
            )
        return np.stack(arrays)
