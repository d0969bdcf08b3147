"""Sessions that play chunks: a Schedule, a clock, and a session in the background."""

from __future__ import annotations

import asyncio
import concurrent.futures
import math
import threading
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from grpc import StatusCode

from reflexd import v1
from reflexd._base import OneRobot, unless_stepping
from reflexd._calls import Plan, Rpc, call
from reflexd._chunks import Chunk, Schedule
from reflexd._errors import InvalidArgumentError, OutOfRangeError, error_for
from reflexd._frames import Observed
from reflexd._history import History, keep
from reflexd._steps import StepResult
from reflexd._tensors import Floats

if TYPE_CHECKING:
    from reflexd._asyncio import AsyncSession  # noqa: F401
    from reflexd._blocking import Session

SessionT = TypeVar("SessionT", bound=OneRobot[Any])


@dataclass(frozen=True)
class _Reply:
    result: StepResult
    chunk: Chunk
    arrived: float


class _BaseChunkSession(Generic[SessionT]):
    """The parts that never wait."""

    def __init__(self, session: SessionT, rate: float | None, blend: bool) -> None:
        if rate is not None and not 0 < rate < math.inf:
            raise ValueError(f"rate must be a number of ticks a second, not {rate}")
        self._session = session
        self._rate = rate
        self._blend = blend
        self._history_ticks: int | None = None  # Until the server has been asked.
        self._history = History(0)
        self._schedule = Schedule(rate, blend, 0)
        self._wants_reset = False
        self._last: StepResult | None = None
        self._stepping = threading.Lock()
        self._pending: (
            concurrent.futures.Future[_Reply | Exception]
            | asyncio.Task[_Reply | Exception]
            | None
        ) = None

    @property
    def id(self) -> str:
        return self._session.id

    @property
    def tick(self) -> int:
        """The tick of the latest step. An episode's first is 0."""
        return self._schedule.tick

    @property
    def actions_left(self) -> int:
        """For how many further ticks there is an action."""
        return self._schedule.actions_left

    @property
    def delay(self) -> float:
        """The seconds that the slowest of the episode's last 16 replies took."""
        return self._schedule.delay

    @property
    def clamped(self) -> bool:
        """Whether a guard changed the latest action here, after the server."""
        return self._schedule.clamped

    @property
    def last(self) -> StepResult | None:
        """The details of the newest chunk."""
        return self._last

    @property
    def uses_shared_memory(self) -> bool:
        return self._session.uses_shared_memory

    def reset(self) -> None:
        """Makes the next step start a new episode, and wait for its first chunk."""
        self._wants_reset = True

    def report(self, *args: object, **kwargs: object) -> NoReturn:
        """Always raises."""
        raise error_for(
            StatusCode.UNIMPLEMENTED,
            "a report describes one reply, but a chunk session plays parts and "
            "blends of several; to report, step whole chunks with a plain session",
        )

    def _turn(self) -> threading.Lock:
        if self._session._paths.closed:
            raise ValueError("the session is closed")
        return unless_stepping(self._stepping)

    @property
    def _starts_episode(self) -> bool:
        return self._wants_reset or not self._schedule.started

    def _start_episode(self, deadline: float) -> Plan[None]:
        """The caller has stopped any request in the background."""
        if self._history_ticks is None:
            group, left = self._session._group, deadline - monotonic()
            request = v1.DescribePortsRequest(
                model=group.model, version=group.options.version
            )
            rpc = Rpc("Inference/DescribePorts", v1.DescribePortsResponse, request)
            rpc.timeout = rpc.retry_for = left
            rpc.routing_key = group.routing_key
            self._history_ticks = (yield from call(rpc)).observation_history
        self._session.reset()
        self._history = History(self._history_ticks)
        self._schedule = Schedule(self._rate, self._blend, self._history_ticks)
        self._pending, self._wants_reset = None, False

    def _begin_tick(self, observation: Observed) -> Observed | None:
        """Gives what to send, if it is time to ask."""
        now, kept = monotonic(), keep(observation)
        if self._pending is not None and self._pending.done():
            done, self._pending = self._pending, None
            self._take(done.result())
        self._history.add(kept, self._schedule.advance(now))
        if not self._schedule.wants_chunk:
            return None
        try:
            inputs = self._history.inputs()
        except InvalidArgumentError:
            self._note_bad_input()
            raise
        self._schedule.ask(now)
        return inputs

    def _note_bad_input(self) -> None:
        # A simulator's tick stands still, so a bad one would never leave the history.
        if self._rate is None:
            self._history.forget()

    def _timeout_until(self, deadline: float) -> float:
        return min(deadline - monotonic(), self._schedule.patience)

    def _read_reply(self) -> _Reply:
        arrived, result = monotonic(), self._session.last
        if result is None or (terms := result.chunk_terms) is None:
            raise error_for(
                StatusCode.UNIMPLEMENTED, "the server cannot serve chunks; upgrade it"
            )
        actions = list(result.outputs.values())[terms.output][: terms.actions]
        return _Reply(result, Chunk(actions, result.versions[0], terms), arrived)

    def _take(self, reply: _Reply | Exception) -> None:
        if isinstance(reply, _Reply):
            self._last = reply.result
            self._schedule.accept(reply.chunk, reply.arrived)
            return
        if isinstance(reply, InvalidArgumentError):
            self._history_ticks = None  # The model's ports may have changed.
        if isinstance(reply, InvalidArgumentError | OutOfRangeError):
            self._note_bad_input()
        self._schedule.fail(reply)


class ChunkSession(_BaseChunkSession["Session"]):
    """One robot's run of a model that plans many ticks at once."""

    def __init__(self, session: Session, rate: float | None, blend: bool) -> None:
        super().__init__(session, rate, blend)
        self._worker = concurrent.futures.ThreadPoolExecutor(1, "reflexd-chunks")
        self._abandoned = session._abandoned = threading.Event()

    def step(self, observation: Observed) -> Floats:
        """Takes this tick's observation, and returns this tick's action.

        Only an episode's first step waits. If no action is left, it raises
        DeadlineExceededError or the server's refusal; keep stepping, and actions
        resume with the next chunk.
        """
        deadline = monotonic() + self._session._timeout
        with self._turn():
            if self._starts_episode:
                self._stop_asking()
                self._session._client._run(self._start_episode(deadline))
            if (inputs := self._begin_tick(observation)) is not None:
                timeout = self._timeout_until(deadline)
                if self._schedule.waits:
                    self._take(self._fetch(inputs, timeout))
                else:
                    self._pending = self._worker.submit(self._fetch, inputs, timeout)
            return self._schedule.action()

    def _fetch(self, inputs: Observed, timeout: float) -> _Reply | Exception:
        try:
            self._session.step(inputs, timeout=timeout)
            return self._read_reply()
        except Exception as error:
            return error

    def _stop_asking(self) -> None:
        if isinstance(self._pending, concurrent.futures.Future):
            self._abandoned.set()
            self._pending.result()
            self._abandoned.clear()

    def wait_ready(self, timeout: float = 30.0) -> None:
        """See `Session.wait_ready`."""
        self._session.wait_ready(timeout)

    def close(self) -> None:
        """Stops asking, and frees the server's state if the server can be reached."""
        self._stop_asking()
        self._session.close()
        self._worker.shutdown(wait=False)

    def __enter__(self) -> ChunkSession:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncChunkSession(_BaseChunkSession["AsyncSession"]):
    """`ChunkSession` for asyncio. It asks ahead while the loop awaits its next tick."""

    async def step(self, observation: Observed) -> Floats:
        """See `ChunkSession.step`."""
        deadline = monotonic() + self._session._timeout
        with self._turn():
            if self._starts_episode:
                await self._stop_asking()
                await self._session._client._run(self._start_episode(deadline))
            if (inputs := self._begin_tick(observation)) is not None:
                fetch = self._fetch(inputs, self._timeout_until(deadline))
                if self._schedule.waits:
                    self._take(await fetch)
                else:
                    self._pending = asyncio.create_task(fetch)
            return self._schedule.action()

    async def _fetch(self, inputs: Observed, timeout: float) -> _Reply | Exception:
        try:
            await self._session.step(inputs, timeout=timeout)
            return self._read_reply()
        except Exception as error:
            return error

    async def _stop_asking(self) -> None:
        if isinstance(self._pending, asyncio.Task):
            self._pending.cancel()
            await asyncio.wait([self._pending])

    async def wait_ready(self, timeout: float = 30.0) -> None:
        """See `Session.wait_ready`."""
        await self._session.wait_ready(timeout)

    async def close(self) -> None:
        """See `ChunkSession.close`."""
        await self._stop_asking()
        await self._session.close()

    async def __aenter__(self) -> AsyncChunkSession:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
