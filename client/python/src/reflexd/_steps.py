"""The protocol of stepping, for the blocking and the asyncio sessions alike.

The truth about a robot is its token: the state after the last action that it was
given. A step that raised never counts, whether or not a server ran it. Every request
has that state's mark, which the server checks, so the token stays home while the
server is likely to hold the state. tests/data/client_rules.json states the rules, for
every client.
"""

import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Generic, Protocol, TypeAlias, TypeVar

from grpc import StatusCode

from reflexd import v1
from reflexd._errors import (
    DeadlineExceededError,
    Error,
    error_for,
    from_refusal,
    is_transient,
)
from reflexd._tensors import Floats, Inputs, choose_output, to_array, to_tensors

_log = logging.getLogger("reflexd")

# A stream that owes replies and has been silent for this long is replaced.
_STALLED_SECONDS = 1.0
# Further steps wait here, so that a server that recovers has no backlog to run.
_MAX_UNANSWERED = 2
_MAX_JUMPS = 12
# Locks, timers and Durations overflow on longer times.
_LONGEST_WAIT = 86_400.0
# Refusals that another stream might not get.
_ENDS_THE_STREAM = (
    StatusCode.UNAVAILABLE.value[0],
    StatusCode.UNAUTHENTICATED.value[0],
)


class Stream(Protocol):
    """One call of StreamSteps. Neither method blocks."""

    def send(self, request: bytes) -> None: ...
    def close(self) -> None: ...


StreamT = TypeVar("StreamT", bound=Stream)
T = TypeVar("T")

# A stream's next reply, or why it ended, or None if the time ran out first.
Event: TypeAlias = v1.EvaluateStepResponse | Error | None
# Yields a stream and the seconds to wait for its Event. No stream means a pause.
Waits: TypeAlias = Generator[tuple[StreamT | None, float], Event, T]


def pauses() -> Iterator[float]:
    """The seconds to wait before each further attempt to reach a server."""
    yield from (0, 0.005, 0.01, 0.02, 0.05)
    while True:
        yield 0.1


class StepResult:
    """All that a step returned. Lists have an entry for each robot."""

    def __init__(
        self, reply: v1.EvaluateStepResponse, step: int, skipped_axes: int
    ) -> None:
        self._reply = reply
        self._skipped_axes = skipped_axes
        self.step = step
        """The number that it ran under."""

    @property
    def outputs(self) -> dict[str, Floats]:
        """Every output of the model, by name."""
        return {t.name: to_array(t, self._skipped_axes) for t in self._reply.outputs}

    @property
    def versions(self) -> list[int]:
        return list(self._reply.versions)

    @property
    def revisions(self) -> list[int]:
        """Of the normalization statistics."""
        return list(self._reply.revisions)

    @property
    def started(self) -> list[bool]:
        """Whether the step ran from the initial state."""
        return list(self._reply.started)

    @property
    def errors(self) -> dict[int, Error]:
        """With `partial`, why each refused row was refused."""
        return {e.row: from_refusal(e) for e in self._reply.row_errors}


def _is_out_of_step(refusal: v1.StepError) -> bool:
    """Whether the server's copy of a session is not the one that was expected."""
    # An unknown model or version is NOT_FOUND too, but names no row.
    lost = refusal.code == StatusCode.NOT_FOUND.value[0] and refusal.HasField("row")
    return lost or refusal.HasField("expected_step")


class Stepper(Generic[StreamT]):
    """Steps a group of sessions under one series of numbers.

    One step runs at a time. Its generator may be dropped at any point, by an
    interrupt or a cancellation. `reset`, `tokens` and `close` suit any thread.
    """

    def __init__(
        self,
        open_stream: Callable[[], StreamT],
        template: v1.EvaluateStepRequest,
        tokens: Sequence[bytes],
        output: str | None,
        has_row_axis: bool,
    ) -> None:
        self._open_stream = open_stream
        self._template = template
        self._rows = len(template.sessions)
        self._output = output
        self._added_axes = () if has_row_axis else (1,)

        self._tokens = tokens  # An empty one starts an episode.
        # Random, so that an earlier program's first step does not pass for this one's.
        self._marks: Sequence[int] = [secrets.randbits(32) or 1] * self._rows
        self._resets: deque[Sequence[int]] = deque()  # Not yet in `_tokens`.
        self._next_number = 0
        self.last: StepResult | None = None
        self.closed = False

        # Opened now, so that the first step's deadline need not cover connecting.
        self._stream: StreamT | None = open_stream()
        self._unanswered = 0
        self._silent_since = 0.0
        self._server_is_current = False
        self._interrupted = False  # Then `_unanswered` cannot be trusted.

    def reset(self, rows: Sequence[int]) -> None:
        if rows:
            self._resets.append(rows)

    def tokens(self) -> list[bytes]:
        resets = self._resets.copy()
        tokens = list(self._tokens)
        for rows in resets:
            for row in rows:
                tokens[row] = b""
        return tokens

    def close(self) -> None:
        """Also ends a step that another thread or task is in."""
        self.closed = True
        if (stream := self._stream) is not None:
            stream.close()

    def _drop_stream(self) -> None:
        self._server_is_current = False
        stream, self._stream, self._unanswered = self._stream, None, 0
        if stream is not None:
            stream.close()

    def step(self, inputs: Inputs, timeout: float) -> Waits[StreamT, Floats]:
        now = time.monotonic()
        request = v1.EvaluateStepRequest()
        request.CopyFrom(self._template)
        request.inputs.extend(to_tensors(inputs, self._added_axes))

        stalled = self._unanswered and now - self._silent_since > _STALLED_SECONDS
        if stalled or self._interrupted:
            self._drop_stream()
        bare, self._server_is_current = self._server_is_current, False
        if self._resets or not bare:
            taken = len(self._resets)
            self._tokens = self.tokens()
            for _ in range(taken):
                self._resets.popleft()
            request.resets.extend([not token for token in self._tokens])
        request.marks.extend(self._marks)

        deadline = now + timeout
        self._interrupted = True
        try:
            reply = yield from self._negotiate(request, bare, deadline)
        except Error:
            self._interrupted = False
            raise
        self._interrupted = False
        return self._accept(reply, request.steps[0], deadline)

    def _number(self, request: v1.EvaluateStepRequest, number: int) -> None:
        self._next_number = number + 1
        request.steps[:] = [number] * self._rows

    def _negotiate(
        self, request: v1.EvaluateStepRequest, bare: bool, deadline: float
    ) -> Waits[StreamT, v1.EvaluateStepResponse]:
        """Sends the step until it has run. A bare request has no tokens."""
        self._number(request, self._next_number)
        jumps = 0
        outage: Error | None = None
        backoff = pauses()
        while True:
            if not bare:
                request.states[:] = self._tokens
            reused = self._stream is not None
            reply = yield from self._exchange(request, deadline)
            if reply is None:
                reason = f": {outage}" if outage else ""
                raise DeadlineExceededError(
                    f"step {request.steps[0]} missed its deadline{reason}"
                ) from outage

            if isinstance(reply, Error):
                self._drop_stream()
                # An old stream may have ended over a token that is since renewed.
                if not (reused or is_transient(reply)):
                    raise reply
                _log.debug("reconnecting: %s", reply)
                outage, bare = reply, False
                yield None, max(0, min(next(backoff), deadline - time.monotonic()))
                continue

            if reply.HasField("error"):
                refusal = reply.error
                if not _is_out_of_step(refusal):
                    raise from_refusal(refusal)
            elif conflicts := [e for e in reply.row_errors if _is_out_of_step(e)]:
                refusal = max(conflicts, key=lambda e: e.expected_step)
            else:
                return reply

            number, expected = request.steps[0], refusal.expected_step
            if bare and expected <= number:
                bare = False  # The server's copy is lost, stale or another's.
            elif expected > number and jumps < _MAX_JUMPS:
                # Another run of the program got further. A refusal names only one
                # of many rows, so later jumps overshoot.
                if bare:
                    _log.warning(
                        "another client steps this session: %s", refusal.message
                    )
                self._number(request, min(expected + 16**jumps - 1, 2**64 - 1))
                jumps += 1
                bare = False
            else:
                raise from_refusal(refusal)

    def _exchange(
        self, request: v1.EvaluateStepRequest, deadline: float
    ) -> Waits[StreamT, Event]:
        """Sends a request once, and passes over the replies to earlier ones."""
        sent = False
        while True:
            now = time.monotonic()
            left = deadline - now
            if not sent:
                if self.closed:
                    raise ValueError("the session is closed")
                if not left > 0:
                    return None
                if self._stream is None:
                    self._stream = self._open_stream()
                if self._unanswered < _MAX_UNANSWERED:
                    if left < _LONGEST_WAIT:
                        request.timeout.FromNanoseconds(int(left * 1e9) + 1)
                    self._stream.send(request.SerializeToString())
                    if self._unanswered == 0:
                        self._silent_since = now
                    self._unanswered += 1
                    sent = True
            event = yield self._stream, max(0, min(left, _LONGEST_WAIT))
            if event is None:
                if left <= _LONGEST_WAIT:
                    return None
            elif isinstance(event, Error):
                return event
            elif event.error.code in _ENDS_THE_STREAM:
                return from_refusal(event.error)
            else:
                self._unanswered -= 1
                self._silent_since = time.monotonic()
                if sent and self._unanswered == 0:
                    return event

    def _accept(
        self, reply: v1.EvaluateStepResponse, number: int, deadline: float
    ) -> Floats:
        refused = len(reply.row_errors) > 0
        if len(reply.states) != self._rows or not (refused or reply.steps[0] == number):
            self._drop_stream()
            raise error_for(StatusCode.INTERNAL, f"the reply is not for step {number}")
        skipped_axes = len(self._added_axes)
        action = to_array(choose_output(reply, self._output), skipped_axes)
        tokens: Sequence[bytes] = reply.states
        has_marks = len(reply.marks) == self._rows
        marks: Sequence[int] = reply.marks if has_marks else self._marks
        if refused:
            tokens, marks = list(tokens), list(marks)
            for refusal in reply.row_errors:
                tokens[refusal.row] = self._tokens[refusal.row]
                marks[refusal.row] = self._marks[refusal.row]
        # This thread or task may have been held up while the reply waited for it.
        if time.monotonic() > deadline:
            raise DeadlineExceededError(
                f"step {number} missed its deadline: its reply was read too late"
            )
        self.last = StepResult(reply, number, skipped_axes)
        self._tokens, self._marks = tokens, marks
        self._server_is_current = has_marks and not refused
        return action
