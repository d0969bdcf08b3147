"""Which action of which chunk a tick gets, and when to ask for the next chunk.

Nothing here reads a clock or does I/O. tests/data/chunk_rules.json states the rules,
for every client.
"""

import copy
import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from reflexd import v1
from reflexd._errors import (
    DeadlineExceededError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    OutOfRangeError,
    ResourceExhaustedError,
    is_transient,
)
from reflexd._tensors import Floats

_REMEMBERED_DELAYS = 16
# The next chunk is asked for this many delays before the plan ends. That covers a
# reply that is lost, and a second one that is slower than any before it.
_DELAYS_OF_LEAD = 3
_SPARE_TICKS = 2
# A loop may make up for lost time, or follow a camera whose clock is a little fast.
_SPARE_STEPS = 3
_MOST_STEPS_A_TICK = 1.25
_RATE_TOLERANCE = 0.01


@dataclass(frozen=True)
class Chunk:
    actions: Floats  # Row i is for i ticks after the observation.
    version: int
    terms: v1.ChunkTerms


def _is_refusal(error: Exception) -> bool:
    """Whether it speaks against the robot or the policy, not only of a delay."""
    if isinstance(error, DeadlineExceededError | ResourceExhaustedError):
        return False
    return not (isinstance(error, Error) and is_transient(error))


def _within_reach(action: Floats, last: Floats, change: Floats) -> Floats:
    start = last.astype(np.float64)
    moved: Floats = np.clip(action, start - change, start + change).astype(np.float32)
    rounded_beyond = np.abs(moved - start) > change
    return np.where(rounded_beyond, np.nextafter(moved, last), moved)


class Schedule:
    """One episode. Times are seconds on any steady clock.

    Each step calls `advance`, then `ask` if `wants_chunk`, and then `action`. Each
    `ask` is followed, then or between later steps, by `accept` or `fail`.

    The clock says which tick it is: the nearest one, counted from the observation of
    the newest chunk. So a late loop skips actions, and one that catches up does not
    run ahead. The first chunk counts from its arrival, since the robot has waited.
    Without a rate, each action that is given makes a tick.
    """

    def __init__(self, rate: float | None, blend: bool, history: int) -> None:
        self._rate = rate
        self._blend = blend
        self._history = max(history, 1)
        self.tick = 0
        self.clamped = False
        self._began = 0.0
        self._steps = 0
        self._unbroken_ticks = 0  # The latest ticks in a row that had a step.
        # The time and the tick at which the plan starts, and those of the open request.
        self._origin = (0.0, 0)
        self._asked: tuple[float, int] | None = None
        self._delays: deque[float] = deque(maxlen=_REMEMBERED_DELAYS)
        self._newest: Chunk | None = None
        self._plan: Floats = np.zeros(0, np.float32)  # From the origin's tick on.
        self._failure: Exception | None = None
        self._given: Floats | None = None
        self._given_tick = -1
        self._given_ports = 0

    @property
    def started(self) -> bool:
        return self._newest is not None

    @property
    def waits(self) -> bool:
        """Whether a step that asks must wait for the reply."""
        return self._rate is None or not self.started

    @property
    def delay(self) -> float:
        return max(self._delays, default=0.0)

    @property
    def actions_left(self) -> int:
        """The planned actions that come after this tick's."""
        return max(self._end - self.tick - 1, 0)

    @property
    def patience(self) -> float:
        """The seconds after which a reply would have no action left to play."""
        if self._rate is None or self._newest is None:
            return math.inf
        return len(self._newest.actions) / self._rate

    @property
    def _end(self) -> int:
        return self._origin[1] + len(self._plan)

    def advance(self, now: float) -> int:
        """Gives how many ticks of the history this step's observation stands for."""
        if not self.started:
            self._began, self._steps, self._unbroken_ticks = now, 1, self._history
            return self._history
        if self._rate is None:
            tick = self._given_tick + 1
        else:
            ticks = (now - self._began) * self._rate
            if self._steps >= _SPARE_STEPS + _MOST_STEPS_A_TICK * ticks:
                raise FailedPreconditionError(
                    f"the steps come faster than the rate of {self._rate:g} a second; "
                    "step once a tick, or give a simulator rate=None"
                )
            time, tick = self._origin
            tick += math.floor((now - time) * self._rate + 0.5)
        passed = max(tick - self.tick, 0)
        self.tick += passed
        self._steps += 1
        self._unbroken_ticks = 1 if passed > 1 else self._unbroken_ticks + passed
        return min(passed, self._history)

    @property
    def wants_chunk(self) -> bool:
        if self._rate is None or self._newest is None:
            return self.tick >= self._end
        lead = math.ceil(_DELAYS_OF_LEAD * self.delay * self._rate) + _SPARE_TICKS
        lead = max(lead, len(self._newest.actions) // 4)
        if self._unbroken_ticks < self._history:
            lead //= 2  # A history without a gap is worth some of the margin.
        return self._asked is None and self.actions_left <= lead

    def ask(self, now: float) -> None:
        self._asked = now, self.tick

    def accept(self, chunk: Chunk, arrived: float) -> None:
        assert self._asked is not None
        period = chunk.terms.control_period
        if self._rate and period and abs(self._rate * period - 1) > _RATE_TOLERANCE:
            error = InvalidArgumentError(
                f"version {chunk.version} plans {1 / period:g} actions a second, not "
                f"{self._rate:g}; run the loop at that rate"
            )
            return self.fail(error)
        (asked, first), self._asked = self._asked, None
        plan = chunk.actions.copy()
        start = self.tick + 1
        overlap = min(self._end, first + len(plan)) - start
        if overlap > 0 and self._blends_with(chunk):
            old = self._plan[start - self._origin[1] :][:overlap].astype(np.float64)
            new = plan[start - first :][:overlap]
            weights = np.arange(1, overlap + 1) / (overlap + 1)
            new[:] = old + ((new - old).T * weights).T
        self._origin = (asked if self.started else arrived), first
        self._plan, self._newest, self._failure = plan, chunk, None
        self._delays.append(arrived - asked)

    def _blends_with(self, chunk: Chunk) -> bool:
        # A version that was rolled back must not linger in the blend.
        return (
            self._blend
            and not chunk.terms.whole_numbers
            and self._newest is not None
            and self._newest.version == chunk.version
            and self._newest.actions.shape[1:] == chunk.actions.shape[1:]
        )

    def fail(self, error: Exception) -> None:
        """After a refusal, what is left of the plan is not played."""
        self._asked, self._failure = None, error
        if _is_refusal(error):
            self._plan = self._plan[:0]

    def action(self) -> Floats:
        if self._newest is None or self.tick >= self._end:
            # Raising the same object at every tick would lengthen its traceback.
            raise copy.copy(self._failure) if self._failure else self._none_left()
        if self._given is None or self._given_tick != self.tick:
            planned = self._plan[self.tick - self._origin[1], ...]
            terms = self._newest.terms
            action = self._guarded(planned.reshape(-1), terms).reshape(planned.shape)
            self.clamped = not np.array_equal(action, planned)
            if self.clamped and terms.guards_refuse:
                self._plan = self._plan[:0]
                self._failure = self._refusal(planned.ravel(), action.ravel())
                raise copy.copy(self._failure)
            self._given, self._given_tick = action, self.tick
            self._given_ports = terms.ports_id
        return self._given.copy()

    def _guarded(self, action: Floats, terms: v1.ChunkTerms) -> Floats:
        if terms.max_action_change and self._given is not None:
            if self._given_ports != terms.ports_id or self._given.size != action.size:
                raise FailedPreconditionError(
                    "max-action-change needs the robot's last action, but that was "
                    "for other ports; reset the session"
                )
            change = np.array(terms.max_action_change[:], np.float32)
            action = _within_reach(action, self._given.reshape(-1), change)
        if terms.action_min:
            bounds = np.array([terms.action_min[:], terms.action_max[:]], np.float32)
            action = np.clip(action, bounds[0], bounds[1])
        return action

    def _refusal(self, planned: Floats, allowed: Floats) -> Error:
        at = int(np.argmax(planned != allowed))
        return OutOfRangeError(
            f"value {at} of the action would be {planned[at]:g}, but after the last "
            f"action the guards allow only {allowed[at]:g}; reset the session, or "
            "change max-action-change or on-violation"
        )

    def _none_left(self) -> Error:
        return DeadlineExceededError(
            f"no action is left for tick {self.tick}: a chunk lasts "
            f"{self.patience:.3g} s, which must cover two replies and any pause of "
            f"the loop, and replies have taken up to {self.delay:.3g} s"
        )
