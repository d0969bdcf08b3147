"""Calls other than steps, written once for the blocking and the asyncio clients.

A plan is a generator that yields what it needs done. A client does it, and sends
back the reply or throws in the exception.
"""

import inspect
import time
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar, get_args

from google.protobuf.message import Message

from reflexd._errors import Error, is_transient

T = TypeVar("T")
M = TypeVar("M", bound=Message)

# The size of the pieces of a transfer.
CHUNK_BYTES = 1 << 20


@dataclass
class Rpc(Generic[M]):
    method: str  # Such as "Models/GetModel".
    reply_type: type[M]
    # A function makes the call a stream, and gives each attempt its requests.
    request: Message | Callable[[], Iterable[Message]]
    # Gets each reply of a stream. The call's result is the last one.
    on_reply: Callable[[M], object] | None = None
    # Whether it does no harm to run it twice. A stream for which it does must have
    # no effect until its requests have ended.
    repeatable: bool = True
    # Whether it lasts for long, so that each outage gets the whole `retry_for`.
    follows: bool = False
    # These three default to the client's.
    timeout: float | None = None
    retry_for: float | None = None
    routing_key: str | None = None

    @property
    def path(self) -> str:
        return f"/reflex.v1.{self.method}"


Plan: TypeAlias = Generator[Rpc[Any], Any, T]


def call(rpc: Rpc[M]) -> Plan[M]:
    reply: M = yield rpc
    return reply


class Attempt(Generic[M]):
    """One try at a streaming call."""

    def __init__(self, rpc: Rpc[M], retries: "Retries") -> None:
        self._rpc = rpc
        self._retries = retries
        self._last: M | None = None
        self._own_failure: Exception | None = None
        retries.all_sent = False

    def requests(self) -> Iterator[bytes]:
        assert callable(self._rpc.request)
        try:
            for request in self._rpc.request():
                yield request.SerializeToString()
        except Exception as failure:
            # gRPC cancels the call, but tells nobody why.
            self._own_failure = failure
            raise
        self._retries.all_sent = True

    def receive(self, reply: M) -> None:
        self._last = reply
        self._retries.note_progress()
        if self._rpc.on_reply is not None:
            self._rpc.on_reply(reply)

    def raise_own_failure(self) -> None:
        if self._own_failure is not None:
            raise self._own_failure

    def result(self) -> M:
        return self._rpc.reply_type() if self._last is None else self._last


def pauses() -> Iterator[float]:
    """The seconds to wait before each further attempt to reach a server."""
    yield from (0, 0.005, 0.01, 0.02, 0.05)
    while True:
        yield 0.1


class Retries:
    """Decides whether a call that failed is tried again."""

    def __init__(self, rpc: Rpc[Any], timeout: float, retry_for: float) -> None:
        self._deadline = time.monotonic() + (
            timeout if rpc.timeout is None else rpc.timeout
        )
        self._patience = retry_for if rpc.retry_for is None else rpc.retry_for
        self._repeatable = rpc.repeatable
        self.all_sent = True
        self._follows = rpc.follows
        self._give_up: float | None = None
        self._pauses = pauses()

    def time_left(self) -> float | None:
        left = self._deadline - time.monotonic()
        return None if left > 1e8 else left

    def note_progress(self) -> None:
        if self._follows:
            self._give_up = None

    def pause_after(self, error: Error) -> float:
        """The seconds until the next attempt. Raises `error` if there is none."""
        now = time.monotonic()
        if self._give_up is None:
            self._give_up = min(now + self._patience, self._deadline)
        pause = next(self._pauses)
        # Transient errors include asyncio's INTERNAL for a write that races with a
        # refusal. That error hides the refusal, which another attempt brings out.
        harmless = self._repeatable or not self.all_sent
        if harmless and is_transient(error) and now + pause < self._give_up:
            return pause
        raise error from None


def describe_as(method: Any, plan: Callable[..., Plan[Any]]) -> None:
    """Gives help() and notebooks the plan's text and parameters for a method."""
    own = inspect.signature(plan)
    receiver = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    method.__signature__ = own.replace(
        parameters=[receiver, *own.parameters.values()],
        return_annotation=get_args(own.return_annotation)[-1],
    )
    method.__name__ = method.__qualname__ = plan.__name__
    method.__doc__ = plan.__doc__


def new_id(given: str | None = None) -> str:
    return uuid.uuid4().hex if given is None else given


def _enum_value(names: Sequence[str], field: str, name: str) -> str:
    prefix = names[0].removesuffix("UNSPECIFIED")
    choices = {full.removeprefix(prefix).lower(): full for full in names[1:]}
    key = name.upper().replace("-", "_").removeprefix(prefix).lower()
    if key not in choices:
        raise ValueError(f"{field} must be one of {', '.join(choices)}, not {name!r}")
    return choices[key]


def build(kind: type[M], fields: Mapping[str, Any]) -> M:
    """Makes a message whose enums may have short names, such as loss="mse"."""
    known = kind.DESCRIPTOR.fields_by_name
    values = dict(fields)
    for name, value in fields.items():
        if name not in known:
            raise TypeError(f"there is no setting {name!r}; use {', '.join(known)}")
        enum = known[name].enum_type
        if enum is not None and isinstance(value, str):
            values[name] = _enum_value([v.name for v in enum.values], name, value)
    return kind(**values)
