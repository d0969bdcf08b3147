"""Gymnasium's spaces as a model's ports."""

import functools
import math
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from reflexd._tensors import Floats


def _ranges(space: Space[Any]) -> list[range] | None:
    """The whole numbers that each element may be, or None for a Box."""
    if isinstance(space, spaces.Box):
        return None
    if isinstance(space, spaces.Discrete):
        return [range(space.start, space.start + space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        pairs = zip(space.start.flat, space.nvec.flat, strict=True)
        return [range(start, start + count) for start, count in pairs]
    if isinstance(space, spaces.MultiBinary):
        return [range(2)] * math.prod(space.shape)
    raise TypeError(
        f"no port can hold {space}; wrap the environment so that it has a Box, "
        "Discrete, MultiDiscrete or MultiBinary there"
    )


@dataclass(frozen=True)
class Port:
    """An array within an observation."""

    keys: tuple[str | int, ...]  # The way to it through Dicts and Tuples.
    shape: tuple[int, ...]
    ranges: list[range] | None

    @property
    def name(self) -> str:
        return ".".join(map(str, self.keys)) or "observation"

    def pick(self, observation: Any) -> Any:
        return functools.reduce(operator.getitem, self.keys, observation)


def ports_of(space: Space[Any], keys: tuple[str | int, ...] = ()) -> list[Port]:
    parts: list[tuple[str | int, Space[Any]]]
    if isinstance(space, spaces.Dict):
        parts = list(space.items())
    elif isinstance(space, spaces.Tuple):
        parts = list(enumerate(space.spaces))
    else:
        return [Port(keys, space.shape or (), _ranges(space))]
    return [port for key, part in parts for port in ports_of(part, (*keys, key))]


class ActionShapeError(ValueError):
    pass


class Actions:
    """Turns a model's rows into a vector environment's actions."""

    def __init__(self, space: Space[Any]) -> None:
        self.ranges = _ranges(space)
        self.shape = space.shape or ()
        self.size = math.prod(self.shape)
        self._space = space
        self._dtype = space.dtype
        self._starts = np.array([choices.start for choices in self.ranges or ()])
        self._counts = [len(choices) for choices in self.ranges or ()]
        self._bounds = None
        if isinstance(space, spaces.Box):
            if space.dtype.kind != "f":
                raise TypeError(f"{space} holds whole numbers; use a MultiDiscrete")
            self._bounds = space.low, space.high

    def settings(self) -> dict[str, Any]:
        """What a job has to know of them."""
        if self._bounds is None:
            return {"discrete": True}
        low, high = self._bounds
        if not (np.isfinite(low).all() and np.isfinite(high).all()):
            return {}
        return {"action_min": low, "action_max": high}

    def of(self, rows: Floats) -> NDArray[Any]:
        count, size = len(rows), rows.size // len(rows)
        if size == self.size and self._bounds is not None:
            # Only a policy that was not learned here can leave the bounds.
            low, high = self._bounds
            shaped = rows.reshape(count, *self.shape)
            bounded: NDArray[Any] = np.minimum(np.maximum(shaped, low), high)
            return bounded
        flat = rows.reshape(count, size)
        if size == self.size:
            indices = flat.astype(np.int64)
        elif size == sum(self._counts):  # A score for each choice.
            groups = np.split(flat, np.cumsum(self._counts)[:-1], axis=1)
            indices = np.stack([group.argmax(axis=1) for group in groups], axis=1)
        else:
            raise ActionShapeError(
                f"the model's action has {size} values, which is no action in "
                f"{self._space}"
            )
        indices += self._starts
        return indices.astype(self._dtype, copy=False).reshape(count, *self.shape)
