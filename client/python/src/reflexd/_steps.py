"""The protocol of stepping, for the blocking and the asyncio sessions alike.

The truth about a robot is its Memory: the state after the last action that it was
given. A step that raised never counts, whether or not a server ran it. Every request
has that state's mark, which the server checks, so the state stays home while the
server is likely to hold it. tests/data/client_rules.json states the rules, for every
client.
"""

import functools
import logging
import secrets
from collections import deque
from collections.abc import Sequence
from time import monotonic
from typing import Generic

from grpc import StatusCode

from reflexd import _wire, v1
from reflexd._calls import pauses
from reflexd._errors import DeadlineExceededError, Error, error_for, from_refusal
from reflexd._frames import Observed
from reflexd._memory import MAX_LOGGED_STEPS, Memory
from reflexd._paths import Paths, StreamT, Waits
from reflexd._reports import Ledger, Outcomes
from reflexd._tensors import Floats, to_array

_log = logging.getLogger("reflexd")

_MAX_JUMPS = 12
_GUARDS = [
    (name.removeprefix("GUARD_").lower().replace("_", "-"), bit)
    for name, bit in v1.Guard.items()
]


class StepResult:
    """All that a step returned. Lists have an entry for each robot."""

    def __init__(self, reply: bytes, step: int, skipped_axes: int) -> None:
        self._bytes = reply
        self._skipped_axes = skipped_axes
        self.step = step
        """The number that it ran under."""

    @functools.cached_property
    def _reply(self) -> v1.EvaluateStepResponse:
        return v1.EvaluateStepResponse.FromString(self._bytes)

    @property
    def outputs(self) -> dict[str, Floats]:
        """Every output of the model, by name."""
        return {t.name: to_array(t, self._skipped_axes) for t in self._reply.outputs}

    @property
    def versions(self) -> list[int]:
        return list(self._reply.versions)

    @property
    def revisions(self) -> list[int]:
        """Of the normalization statistics, or of a learning job's weights."""
        return list(self._reply.revisions)

    @property
    def started(self) -> list[bool]:
        """Whether the step ran from the initial state."""
        return list(self._reply.started)

    @property
    def clamped(self) -> list[list[str]]:
        """The guards that changed the robot's input or action, such as "action-max"."""
        bits = self._reply.clamped or [0] * len(self._reply.versions)
        return [[name for name, bit in _GUARDS if row & bit] for row in bits]

    @property
    def chunk_terms(self) -> v1.ChunkTerms | None:
        """In a chunk session, how the reply is to be played."""
        return self._reply.chunk if self._reply.HasField("chunk") else None

    @property
    def errors(self) -> dict[int, Error]:
        """With `partial`, why each refused row was refused."""
        return {e.row: from_refusal(e) for e in self._reply.row_errors}


def _is_out_of_step(refusal: v1.StepError) -> bool:
    """Whether the server's copy of a session is not the one that was expected."""
    # An unknown model or version is NOT_FOUND too, but names no row.
    lost = refusal.code == StatusCode.NOT_FOUND.value[0] and refusal.HasField("row")
    return lost or refusal.HasField("expected_step")


def _conflict_in(data: bytes) -> v1.StepError | None:
    """The refusal that another request may mend. Raises one that none can."""
    reply = v1.EvaluateStepResponse.FromString(data)
    if not reply.HasField("error"):
        conflicts = filter(_is_out_of_step, reply.row_errors)
        return max(conflicts, key=lambda e: e.expected_step, default=None)
    if not _is_out_of_step(reply.error):
        raise from_refusal(reply.error)
    return reply.error


def _random_marks(rows: int) -> bytes:
    """So that an earlier program's first step does not pass for this one's."""
    return (secrets.randbits(32) or 1).to_bytes(4, "little") * rows


class Stepper(Generic[StreamT]):
    """Steps a group of sessions under one series of numbers.

    One step runs at a time. Its generator may be dropped at any point, by an
    interrupt or a cancellation. `reset`, `states` and `last` suit any thread.
    """

    def __init__(
        self,
        paths: Paths[StreamT],
        template: v1.EvaluateStepRequest,
        states: Sequence[bytes],
        output: str | None,
        has_row_axis: bool,
    ) -> None:
        self._paths = paths
        self._template = template.SerializeToString()
        self._rows = len(template.sessions)
        self._added_axes = () if has_row_axis else (1,)
        self._actions = _wire.ActionReader(output, len(self._added_axes))

        self.memory = Memory(_random_marks(self._rows), states)
        self.ledger = Ledger(states, has_row_axis)
        self._has_joints = bool(template.joints)
        self._explores = template.explore
        self._observation: _wire.Observation = ()  # Of the last step.
        self._resets: deque[Sequence[int]] = deque()  # Until a step succeeds.
        self._next_number = 0
        self._last: tuple[bytes, int] | None = None
        # What the latest step replaced and used up, for `take_back`.
        self._before: tuple[tuple[bytes, int] | None, Sequence[Sequence[int]]]
        self._built: tuple[object, StepResult] | None = None
        self._server_is_current = False
        # After an interrupted exchange, nobody knows how many replies are still owed.
        self._interrupted = False

    def reset(self, rows: Sequence[int]) -> None:
        if rows:
            self._resets.append(rows)

    def report(self, outcomes: Outcomes) -> None:
        number = self._last[1] if self._last else 0
        self.reset(self.ledger.add(outcomes, number, self._observation, self._actions))

    def states(self) -> list[bytes]:
        return self._states_after(list(self._resets))

    @property
    def last(self) -> StepResult | None:
        last, built = self._last, self._built
        if last is None:
            return None
        if built is None or built[0] is not last:
            built = self._built = last, StepResult(*last, len(self._added_axes))
        return built[1]

    def take_back(self, memory: Memory) -> None:
        """Undoes the step that followed `memory`, if that got as far as to count."""
        if self.memory is not memory:
            self._server_is_current = False
            self._last, resets = self._before
            self._resets.extend(resets)
            self.ledger.steps -= 1
            self.memory = memory

    def _merged_resets(self) -> Sequence[Sequence[int]]:
        """Joins the waiting resets, which would otherwise pile up while steps fail."""
        waiting = list(self._resets)
        if len(waiting) > 1:
            self._resets[0] = list(set().union(*waiting))
            for _ in waiting[1:]:
                del self._resets[1]
        return (self._resets[0],)

    def _states_after(self, resets: Sequence[Sequence[int]]) -> list[bytes]:
        states = self.memory.states()
        for rows in resets:
            for row in rows:
                states[row] = b""
        return states

    def _origin(self, resets: Sequence[Sequence[int]], bare: bool) -> bytes:
        """The fields that say what rows start from. A bare request has no states."""
        last = _wire.last_version(self.ledger.last_version) if self._explores else b""
        if bare:
            flags = bytearray(self._rows)
            for rows in resets:
                for row in rows:
                    flags[row] = 1
            return last + _wire.resets(bytes(flags))
        states = self._states_after(resets)
        fresh = _wire.resets(bytes(not state for state in states))
        return last + fresh + _wire.states(states)

    def step(self, inputs: Observed, timeout: float) -> Waits[StreamT, Floats]:
        """Sends the step until it has run."""
        deadline = monotonic() + timeout
        parts, observation = _wire.inputs(inputs, self._added_axes)
        bare, self._server_is_current = self._server_is_current, False
        if self._interrupted:
            self._paths.drop()
        resets = self._merged_resets() if self._resets else ()
        origin = self._origin(resets, bare) if resets or not bare else b""
        logged = _wire.logged_steps(self.memory.logged_steps)
        ledger, number = self.ledger, self._next_number
        jumps = 0
        outage: Error | None = None
        backoff = None
        while True:
            self._next_number = number + 1
            numbers = _wire.varint(number) * self._rows
            numbering = _wire.numbering(numbers, self.memory.marks)
            request = (
                self._template,
                *parts,
                numbering,
                origin,
                logged,
                ledger.pending,
            )
            self._interrupted = True
            try:
                reply = yield from self._paths.exchange(request, deadline)
            except Error as error:
                self._interrupted = error.code == StatusCode.INTERNAL
                raise
            self._interrupted = False

            if isinstance(reply, tuple):
                data, spans, _ = reply
                refused = _wire.ERROR in spans or _wire.ROW_ERRORS in spans
                refusal = _conflict_in(data) if refused else None
                if refusal is None:
                    break
                if refusal.expected_step > number and jumps < _MAX_JUMPS:
                    # Another run of the program got further. A refusal names only
                    # one of many rows, so later jumps overshoot.
                    if bare:
                        _log.warning(
                            "another client steps this session: %s", refusal.message
                        )
                    number = min(refusal.expected_step + 16**jumps - 1, 2**64 - 1)
                    jumps += 1
                elif not bare:
                    raise from_refusal(refusal)
            elif reply is None:
                reason = f": {outage}" if outage else ""
                raise DeadlineExceededError(
                    f"step {number} missed its deadline{reason}"
                ) from outage
            else:
                _log.debug("reconnecting: %s", reply)
                outage, backoff = reply, backoff or pauses()
                yield None, max(0, min(next(backoff), deadline - monotonic()))
            if bare:  # The server's copy is lost, stale or another's.
                bare, origin = False, self._origin(resets, False)

        if self._has_joints and _wire.IN_JOINT_ORDER not in spans:
            raise error_for(
                StatusCode.UNIMPLEMENTED, "the server cannot reorder joints; upgrade it"
            )
        memory = None
        if not refused:
            memory = self._memory_after(reply, numbers, observation, bare)
        memory = memory or self._memory_in_full(data, number, observation, resets)
        action = self._actions.read(reply)
        # This thread or task may have been held up while the reply waited for it.
        if monotonic() > deadline:
            raise DeadlineExceededError(
                f"step {number} missed its deadline: its reply was read too late"
            )
        self._before = self._last, resets
        self.memory, self._last = memory, (data, number)
        ledger.steps += 1
        for _ in resets:
            self._resets.popleft()
        self._observation = observation
        start, end = spans.get(_wire.VERSIONS, (0, 0))
        if resets or refused or data[start:end] != ledger.versions:
            ledger.note(data, data[start:end], resets)
        if ledger.pending:
            self._note_delivery(reply, refused)
        self._server_is_current = not refused and _wire.MARKS in spans
        return action

    def _note_delivery(self, reply: _wire.Reply, refused: bool) -> None:
        data, spans, _ = reply
        if _wire.REPORT_ERROR in spans:
            error = v1.EvaluateStepResponse.FromString(data).report_error
            _log.warning("%s", error.message)
        if refused:
            self.ledger.keep_undelivered()
        else:
            self.ledger.pending = b""

    def _memory_after(
        self,
        reply: _wire.Reply,
        numbers: bytes,
        observation: _wire.Observation,
        bare: bool,
    ) -> Memory | None:
        """For the usual reply, which has marks, and tokens where they are due."""
        data, spans, _ = reply
        start, end = spans.get(_wire.STEPS, (0, 0))
        if data[start:end] != numbers or _wire.STATES in spans:
            return None
        start, end = spans.get(_wire.MARKS, (0, 0))
        marks, due = data[start:end], b""
        if len(marks) != 4 * self._rows:
            return None
        if (span := spans.get(_wire.DUE_STATES)) is not None:
            due = data[span[0] : span[1]]
            if _wire.count_due(data, span) == self._rows:
                return Memory(marks, None, due)
        earlier = self.memory
        if not bare or earlier.logged_steps == MAX_LOGGED_STEPS:
            return None
        return Memory(marks, None, due, observation, earlier, earlier.logged_steps + 1)

    def _memory_in_full(
        self,
        data: bytes,
        number: int,
        observation: _wire.Observation,
        resets: Sequence[Sequence[int]],
    ) -> Memory:
        """For a reply with refused rows, or from a server that gives every token."""
        reply = v1.EvaluateStepResponse.FromString(data)
        refused = {refusal.row for refusal in reply.row_errors}
        ran = [row for row in range(self._rows) if row not in refused]
        earlier, due = self.memory, reply.due_states
        if reply.states:
            due = v1.DueStates(rows=range(len(reply.states)), states=reply.states)
        has_marks = len(reply.marks) == self._rows
        can_log = has_marks and earlier.logged_steps < MAX_LOGGED_STEPS
        if (
            len(reply.steps) != self._rows
            or any(reply.steps[row] != number for row in ran)
            or not (can_log or set(ran) <= set(due.rows))
        ):
            self._paths.drop()
            raise error_for(StatusCode.INTERNAL, f"the reply is not for step {number}")
        marks = bytearray(earlier.marks)
        for row in ran if has_marks else ():
            marks[4 * row : 4 * row + 4] = reply.marks[row].to_bytes(4, "little")
        after = Memory(
            bytes(marks), None, due.SerializeToString(), observation, earlier
        )
        states = after.states()
        if refused:
            before = self._states_after(resets)
            states = [
                (before if r in refused else states)[r] for r in range(self._rows)
            ]
        return Memory(after.marks, states)
