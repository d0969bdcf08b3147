"""Gets one request at a time answered, for the blocking and asyncio sessions alike.

It goes through shared memory where it can, by a new call when one breaks or stalls,
and on a spare connection when a reply is overdue. It knows nothing of sessions, and
does no waiting itself.
"""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from time import monotonic
from typing import Generic, Protocol, TypeAlias, TypeVar

from grpc import StatusCode

from reflexd import _wire, v1
from reflexd._errors import Error, from_refusal, is_transient
from reflexd._resending import ResendPolicy
from reflexd._wire import Reply

CONNECTIONS = 6  # A client's first, and its spares.

# A stream that owes replies and has been silent for this long is replaced.
_STALLED_SECONDS = 1.0
# One that is silent for this long, while another answers, has lost a packet.
_LOST_SECONDS = 0.05
# Further steps wait here, so that a server that recovers has no backlog to run.
_MAX_UNANSWERED = 2
# A further packet makes TCP notice the loss of an earlier one at once.
_MAX_UNANSWERED_WITH_RESENDS = 6
# Locks, timers and Durations overflow on longer times.
_LONGEST_WAIT = 86_400.0
_LONGEST_HOLD = 5.0
# Refusals that another stream might not get.
_ENDS_THE_STREAM = (StatusCode.UNAVAILABLE, StatusCode.UNAUTHENTICATED)


class Stream(Protocol):
    """One call of StreamSteps. Neither method blocks."""

    tag: object  # Names it in its events, which must not keep it alive.
    is_shared: bool  # Then a request replaces the one before it.

    def send(self, request: _wire.Request) -> None: ...
    def close(self) -> None: ...


class Declined:
    """Ends a stream whose server offers no shared memory. Nothing has run."""


StreamT = TypeVar("StreamT", bound=Stream)
T = TypeVar("T")

# From any stream of a session: its next reply, or why it ended. None is no news.
Event: TypeAlias = tuple[object, bytes | Error | Declined] | None
# Yields a stream and the most seconds to wait for an Event. No stream means a pause.
Waits: TypeAlias = Generator[tuple[StreamT | None, float], Event, T]


@dataclass
class Openers(Generic[StreamT]):
    """How a session reaches its server. The numbers are those of connections."""

    grpc: Callable[[int], StreamT]
    shared: Callable[[], StreamT] | None  # None for gRPC alone.
    connect: Callable[[int], None] | None  # None if steps are not to be resent.


@dataclass(slots=True)
class _Path(Generic[StreamT]):
    connection: int
    stream: StreamT | None = None
    unanswered: int = 0
    attempts: int = 0  # Sendings of the present request. They are its latest ones.
    sent_at: float = 0.0
    is_timed: bool = False  # No reply is owed before the last, so that can be timed.
    silent_since: float = 0.0


class Paths(Generic[StreamT]):
    """For one thread or task, but any other may close it."""

    def __init__(self, openers: Openers[StreamT]) -> None:
        self._openers = openers
        self._current: _Path[StreamT] = _Path(0)  # The last to answer.
        self._paths = [self._current]
        self._policy = ResendPolicy()
        self._declined = False
        self._has_leftovers = False
        self._held_until = 0.0
        self._overload = v1.StepError()
        self.closed = False
        # Now, so that the first step's deadline need not cover connecting.
        self._open(self._current)

    @property
    def uses_shared_memory(self) -> bool:
        return self._openers.shared is not None and not self._declined

    def close(self) -> None:
        self.closed = True
        for path in self._paths:
            if (stream := path.stream) is not None:
                stream.close()

    def drop(self) -> None:
        for path in self._paths:
            self._drop(path)

    def exchange(
        self, request: _wire.Request, deadline: float
    ) -> Waits[StreamT, Reply | Error | None]:
        """Gives the reply, or why to send the request anew, or None at the deadline.

        It raises the refusal of a new call, and that of an overloaded server which
        has asked to be left alone.
        """
        if self._has_leftovers:
            yield from self._catch_up()
        self._has_leftovers = True
        first = None  # Where it went first.
        fresh = None  # A path whose stream this exchange has opened.
        resends = 0
        is_sent = False
        now = began = monotonic()
        resend_at = self._policy.next_time(now, began, deadline)
        while True:
            if not now < deadline:
                return None
            if not is_sent:
                if self.closed:
                    raise ValueError("the session is closed")
                if now < self._held_until:
                    raise from_refusal(self._overload)
                path = self._current
                if path.stream is None:
                    fresh = self._open(path)
                if path.unanswered < _MAX_UNANSWERED:
                    self._send(path, request, deadline, now)
                    first, is_sent = path, True
            if now >= resend_at:
                resend_at = self._policy.next_time(now, began, deadline)
                if not self._policy.can_resend(resends):
                    resend_at = math.inf
                elif self._resend(request, deadline, now):
                    resends += 1
                    is_sent = True

            seconds = min(deadline, resend_at, now + _LONGEST_WAIT) - now
            event = yield self._current.stream, seconds
            now = monotonic()
            if event is None:
                continue
            path, news = self._take(event, now)
            if type(news) is tuple:
                self._current = path
                if self._openers.connect is not None:
                    helped = path is not first or path.attempts > 1
                    self._learn(path, now, resends if helped else 0)
                self._has_leftovers = path.unanswered > 0 or len(self._paths) > 1
                return news
            if news is None:
                continue
            others = [other for other in self._paths if other.attempts]
            was_current, was_sent = path is self._current, is_sent
            is_sent = bool(others)
            if others:
                self._current = others[0] if was_current else self._current
            elif isinstance(news, Error) and (was_current or was_sent):
                # An old stream may have ended over a token that is since renewed.
                if path is fresh and not is_transient(news):
                    raise news
                return news

    def _catch_up(self) -> Waits[StreamT, None]:
        """Passes over the replies to earlier exchanges that have arrived."""
        for path in self._paths:
            path.attempts = 0
        while owing := [path for path in self._paths if path.unanswered]:
            event = yield owing[0].stream, 0
            if event is None:
                break
            self._take(event, monotonic())
        for path in owing:
            if monotonic() - path.silent_since > _STALLED_SECONDS:
                self._drop(path)
        if self._current.unanswered or self._current.stream is None:
            free = (p for p in self._paths if p.stream and not p.unanswered)
            self._current = next(free, self._current)

    def _take(
        self, event: tuple[object, bytes | Error | Declined], now: float
    ) -> tuple[_Path[StreamT], Reply | Error | Declined | None]:
        """Gives the event's path, and what it means for this exchange."""
        tag, news = event
        for path in self._paths:
            if path.stream is not None and path.stream.tag is tag:
                break
        else:
            return path, None
        if isinstance(news, bytes):
            path.unanswered -= 1
            path.silent_since = now
            spans, outputs = _wire.spans(news, 0, len(news))
            ending = self._note_refusal(news, now) if _wire.ERROR in spans else None
            if ending is None:
                is_awaited = path.unanswered < path.attempts
                return path, (news, spans, outputs) if is_awaited else None
            news = ending
        self._drop(path)
        self._declined = isinstance(news, Declined)
        return path, news

    def _note_refusal(self, reply: bytes, now: float) -> Error | None:
        refusal = v1.EvaluateStepResponse.FromString(reply).error
        error = from_refusal(refusal)
        if error.code == StatusCode.RESOURCE_EXHAUSTED:
            self._policy.note_overload()
        if refusal.HasField("retry_after"):
            hold = refusal.retry_after.seconds + refusal.retry_after.nanos / 1e9
            self._held_until, self._overload = now + min(hold, _LONGEST_HOLD), refusal
        return error if error.code in _ENDS_THE_STREAM else None

    def _open(self, path: _Path[StreamT]) -> _Path[StreamT]:
        shared = None if self._declined else self._openers.shared
        path.stream = shared() if shared else self._openers.grpc(path.connection)
        return path

    def _drop(self, path: _Path[StreamT]) -> None:
        stream, path.stream, path.unanswered, path.attempts = path.stream, None, 0, 0
        self._declined &= self.closed  # The next server may be another.
        if stream is not None:
            stream.close()

    def _send(
        self, path: _Path[StreamT], request: _wire.Request, deadline: float, now: float
    ) -> None:
        stream = path.stream
        assert stream is not None
        if deadline - now < _LONGEST_WAIT:
            request += (_wire.timeout(int((deadline - now) * 1e4) + 1),)
        stream.send(request)
        path.sent_at = now
        path.is_timed = path.unanswered == 0
        if path.is_timed:
            path.silent_since = now
        if path.is_timed or stream.is_shared:
            path.unanswered = path.attempts = 1
        else:
            path.unanswered += 1
            path.attempts += 1

    def _resend(self, request: _wire.Request, deadline: float, now: float) -> bool:
        # A free one, or else the one that has waited longest.
        path = min(
            self._paths, key=lambda p: (p.unanswered > 0, not p.stream, p.sent_at)
        )
        if (
            self.closed
            or now < self._held_until
            or path.unanswered >= _MAX_UNANSWERED_WITH_RESENDS
        ):
            return False
        self._policy.note_resend()
        self._send(path if path.stream else self._open(path), request, deadline, now)
        return True

    def _learn(self, path: _Path[StreamT], now: float, useful_resends: int) -> None:
        if path.is_timed:
            self._policy.note_round_trip(now - path.sent_at)
        self._policy.note_answer(useful_resends)
        others = [other for other in self._paths if other is not path]
        has_lost = any(now - other.silent_since > _LOST_SECONDS for other in others)
        wants_spare = has_lost if others else self._policy.knows_round_trips
        has_spare = any(not other.unanswered for other in others)
        if wants_spare and not has_spare and len(self._paths) < CONNECTIONS:
            assert self._openers.connect is not None
            self._openers.connect(len(self._paths))
            self._paths.append(_Path(len(self._paths)))
