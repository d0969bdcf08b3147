"""The observations of a robot's last control ticks."""

from collections import deque
from typing import Any, TypeAlias

import numpy as np

from reflexd._errors import InvalidArgumentError
from reflexd._frames import Observed, numbers_or_frames
from reflexd._tensors import by_name

# One tick's inputs, by name.
Kept: TypeAlias = dict[str, Any]


def keep(observation: Observed) -> Kept:
    """Arrays are copied, because a camera's driver may use its buffer again."""
    named = by_name(observation)
    return {name: numbers_or_frames(name, each).copy() for name, each in named.items()}


class History:
    def __init__(self, ticks: int) -> None:
        """With 0 ticks, the model takes one observation and has no axis for ticks."""
        self._has_axis = ticks > 0
        self._length = max(ticks, 1)
        self._ticks: deque[Kept] = deque(maxlen=self._length)

    def add(self, kept: Kept, ticks: int) -> None:
        """It stands for that many ticks. With 0, it replaces the newest."""
        self._ticks.extend([kept] * (ticks if self._ticks else self._length))
        self._ticks[-1] = kept

    def forget(self) -> None:
        """The next observation stands for all ticks."""
        self._ticks.clear()

    def inputs(self) -> Observed:
        newest = self._ticks[-1]
        if not self._has_axis:
            return newest
        if any(tick.keys() != newest.keys() for tick in self._ticks):
            raise InvalidArgumentError(
                "the inputs differ from tick to tick; give the same ones"
            )
        return {name: self._stack(name) for name in newest}

    def _stack(self, name: str) -> Any:
        arrays = [tick[name] for tick in self._ticks]
        if len({(array.shape, array.dtype == object) for array in arrays}) > 1:
            raise InvalidArgumentError(
                f"input {name!r} differs from tick to tick; give it in one shape, and "
                "always as an array or always as a Jpeg or Png"
            )
        return np.stack(arrays)
