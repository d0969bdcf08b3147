"""The observations of a robot's last control ticks."""

from collections import deque
from typing import Any, TypeAlias

import numpy as np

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
        self._ticks: deque[Kept] = deque(maxlen=max(ticks, 1))

    def add(self, kept: Kept, ticks: int) -> None:
        """It stands for that many ticks. With 0, it replaces the newest."""
        self._ticks.extend([kept] * ticks)
        self._ticks[-1] = kept

    def inputs(self) -> Observed:
        newest = self._ticks[-1]
        if not self._has_axis:
            return newest
        if any(tick.keys() != newest.keys() for tick in self._ticks):
            raise ValueError("the inputs differ from tick to tick; give the same ones")
        return {name: self._stack(name) for name in newest}

    def _stack(self, name: str) -> Any:
        arrays = [tick[name] for tick in self._ticks]
        if len(shapes := {array.shape for array in arrays}) > 1:
            raise ValueError(
                f"input {name!r} has the shapes {sorted(shapes)} at different ticks"
            )
        return np.stack(arrays)
