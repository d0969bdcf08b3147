"""What robots say of their steps: rewards, and the ends of their episodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from reflexd import _wire, v1
from reflexd._frames import numbers_or_frames
from reflexd._tensors import FLOAT32, Floats, Inputs, by_name, numbers

Flags = NDArray[np.bool_]


@dataclass(slots=True)
class Outcomes:
    """The arguments of `report`."""

    rewards: ArrayLike
    terminated: ArrayLike
    truncated: ArrayLike
    final_observation: Inputs | None
    executed: ArrayLike | None
    where: ArrayLike | None = None


def _floats(name: str, value: ArrayLike, shape: tuple[int, ...]) -> Floats:
    array = numbers(name, value)
    if array.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, not {array.shape}")
    if array.dtype == FLOAT32:
        return array
    with np.errstate(over="ignore"):
        return array.astype(FLOAT32)


def _check_finite(name: str, values: Floats) -> None:
    if not np.isfinite(values).all():
        raise ValueError(f"{name} must be finite, also as float32")


def _flags(name: str, value: ArrayLike, shape: tuple[int, ...]) -> Flags:
    if value is False:
        return np.zeros(shape, bool).reshape(-1)
    array = numbers(name, value)
    if array.shape != shape or not (
        array.dtype == bool or np.isin(array, (0, 1)).all()
    ):
        raise ValueError(
            f"{name} must be bools of shape {shape}, not {array.dtype} of {array.shape}"
        )
    return array.astype(bool).reshape(-1)


def _ended_rows(
    given: Any, ended: Flags, leading: tuple[int, ...], size: int
) -> Floats:
    """One input's rows that end an episode, each of `size` values.

    The size is 0 for an input that was sent as frames, and only the server knows it.
    """
    name = "final_observation"
    if leading and getattr(given, "dtype", None) == np.dtype(object):
        # Gymnasium's vector environments have None where an episode goes on.
        size = size or max(np.size(row) for row in given)
        given = [np.zeros(size) if row is None else np.ravel(row) for row in given]
    array = numbers_or_frames(name, given)
    if array.dtype.kind == "O":
        raise TypeError(f"{name} cannot be frames; give their pixels, or leave it out")
    size = size or array.size // len(ended)
    if array.shape[: len(leading)] != leading or array.size != len(ended) * size:
        raise ValueError(
            f"{name} must be like the step's observation, with {size} values for "
            f"each robot, but has the shape {array.shape}"
        )
    rows = array.reshape(len(ended), size)[ended]
    values = _floats(name, rows, rows.shape)
    _check_finite(name, values)
    return values


def _final_observations(
    given: Inputs, sent: _wire.Observation, ended: Flags, leading: tuple[int, ...]
) -> list[v1.Tensor]:
    named = by_name(given)
    sizes = {
        name: len(data) // kind.itemsize // len(ended) for name, kind, data in sent
    }
    if len(named) == len(sizes) == 1:
        named = dict(zip(sizes, named.values(), strict=True))
    if named.keys() != sizes.keys():
        raise ValueError(f"final_observation must have the inputs {list(sizes)}")
    return [
        v1.Tensor(
            name=name, raw=_ended_rows(value, ended, leading, sizes[name]).tobytes()
        )
        for name, value in named.items()
    ]


class Ledger:
    """Sums up each robot's episode, and holds reports until a server has them.

    A usual step only adds to `steps`, so a session that never reports pays nothing.
    """

    def __init__(self, states: Sequence[bytes], has_row_axis: bool) -> None:
        rows = len(states)
        self._leading = (rows,) if has_row_axis else ()
        self.steps = 0  # Those that returned an action.
        self.versions = b""  # Of the last reply, packed.
        self.last_version = 0  # One that ran a row of the last reply that had any.
        self.pending = b""  # As fields of a request.
        self._reported_at = 0
        self._running = np.zeros(rows, np.uint64)  # 0 for a refused row.
        self._ran = np.zeros(rows, bool)
        # For each robot's episode: what `steps` was when it began, and its first
        # version. A refused step moves the start, so that it adds no length.
        self._start = np.zeros(rows, np.int64)
        self._first = np.zeros(rows, np.uint64)
        self._mixed = np.zeros(rows, bool)
        self._total = np.zeros(rows)
        self._saw_start = np.array([not state for state in states])

    def note(
        self, reply: bytes, versions: bytes, resets: Sequence[Sequence[int]]
    ) -> None:
        """For a step that had resets, refused rows, or other versions than before."""
        if versions != self.versions:
            self.versions = versions
            self._running[:] = v1.EvaluateStepResponse.FromString(reply).versions[:]
            self._ran = self._running != 0
            self.last_version = int(self._running.max()) or self.last_version
        for listed in resets:
            rows = np.asarray(listed)
            self._start[rows] = self.steps - 1
            self._first[rows] = self._total[rows] = 0
            self._mixed[rows], self._saw_start[rows] = False, True
        self._start += ~self._ran
        np.copyto(self._first, self._running, where=self._first == 0)
        self._mixed |= self._ran & (self._running != self._first)

    def keep_undelivered(self) -> None:
        """A refused row's report has not been counted."""
        kept = v1.EvaluateStepRequest()
        for report in self.reports():
            report.versions[:] = np.where(self._ran, 0, report.versions[:]).tolist()
            if any(report.versions):
                kept.reports.append(report)
        self.pending = kept.SerializeToString()

    def reports(self) -> Sequence[v1.Report]:
        return v1.EvaluateStepRequest.FromString(self.pending).reports

    def add(
        self,
        outcomes: Outcomes,
        number: int,
        observation: _wire.Observation,
        actions: _wire.ActionReader,
    ) -> list[int]:
        """Returns the rows whose episodes end. If it raises, nothing has changed."""
        if self._reported_at >= self.steps:
            raise ValueError(
                "there is no step to report on; report once after each step that "
                "returns an action"
            )
        rewards = _floats("the reward", outcomes.rewards, self._leading).reshape(-1)
        terminated = _flags("terminated", outcomes.terminated, self._leading)
        truncated = _flags("truncated", outcomes.truncated, self._leading)
        versions = self.versions
        if outcomes.where is not None:
            where = _flags("where", outcomes.where, self._leading)
            rewards = np.where(where, rewards, FLOAT32.type(0))
            terminated, truncated = terminated & where, truncated & where
            versions = b"".join(map(_wire.varint, (self._running * where).tolist()))
        _check_finite("the reward", rewards)
        ended = terminated | truncated
        rows: list[int] = ended.nonzero()[0].tolist()
        rest = v1.Report()
        if outcomes.executed is not None:
            executed = _floats("executed", outcomes.executed, actions.shape)
            # A refused row had NaN for an action.
            executed = np.where(self._ran[:, None], executed.reshape(len(ended), -1), 0)
            _check_finite("executed", executed)
            rest.executed.name, rest.executed.raw = actions.name, executed.tobytes()
        if outcomes.final_observation is not None:
            finals = _final_observations(
                outcomes.final_observation, observation, ended, self._leading
            )
            rest.final_observations.extend(finals if rows else ())

        self._reported_at = self.steps
        self._total += rewards * self._ran
        for row in rows:
            if self._ran[row] and self._saw_start[row]:
                rest.episodes.add(
                    row=row,
                    total_reward=self._total[row],
                    steps=self.steps - int(self._start[row]),
                    mixed=bool(self._mixed[row]),
                )
        columns = [_wire.varint(number) * len(ended), versions, rewards.tobytes()]
        if rows:
            columns += terminated.tobytes(), truncated.tobytes()
        self.pending += _wire.report(columns, rest.SerializeToString())
        return rows
