"""The asyncio client: tasks and gRPC's asynchronous channel."""

import asyncio
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

import grpc

from reflexd import _inference, _models, _normalization, _replay, _training, _transfers
from reflexd._base import (
    STREAM_STEPS,
    BaseClient,
    BaseSession,
    Group,
    ManyRobots,
    OneRobot,
    StepOptions,
    unless_stepping,
)
from reflexd._calls import Attempt, Plan, Retries, Rpc, describe_as
from reflexd._chunk_sessions import AsyncChunkSession
from reflexd._endpoint import Metadata
from reflexd._errors import Error, UnavailableError, from_rpc
from reflexd._frames import Observed
from reflexd._paths import CONNECTIONS, Event
from reflexd._shared import SharedStream
from reflexd._tensors import Floats
from reflexd._wire import Request

P = ParamSpec("P")
T = TypeVar("T")


class _Events:
    """A queue for one reader. Its timeout, unlike wait_for's, costs no task."""

    def __init__(self) -> None:
        self._events: deque[Event] = deque()
        self._waiter: asyncio.Future[None] | None = None

    def put(self, event: Event) -> None:
        self._events.append(event)
        self._wake()

    async def get(self, seconds: float) -> Event:
        if not self._events and seconds > 0:
            loop = asyncio.get_running_loop()
            self._waiter = loop.create_future()
            timer = loop.call_later(seconds, self._wake)
            try:
                await self._waiter
            finally:
                timer.cancel()
        return self._events.popleft() if self._events else None

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


class _GrpcStream:
    """A call of StreamSteps. A task reads it, since cancelling a read ends it."""

    is_shared = False

    def __init__(
        self, channel: grpc.aio.Channel, metadata: Metadata, events: _Events
    ) -> None:
        tag = self.tag = object()
        loop = asyncio.get_running_loop()
        requests: asyncio.Queue[bytes | None] = asyncio.Queue()

        async def outgoing() -> AsyncIterator[bytes]:
            while (request := await requests.get()) is not None:
                yield request

        method = channel.stream_stream(STREAM_STEPS, bytes, bytes)
        call = method(outgoing(), metadata=metadata)

        async def read() -> None:
            ending: Error = UnavailableError("the stream ended")
            try:
                async for reply in call:
                    events.put((tag, reply))
            except grpc.RpcError as failure:
                ending = from_rpc(failure)
            finally:
                requests.put_nowait(None)
                events.put((tag, ending))

        # The loop holds tasks only weakly.
        reader = loop.create_task(read())
        _readers.add(reader)
        reader.add_done_callback(_readers.discard)

        def cancel() -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(call.cancel)

        self._requests = requests
        self.receive = events.get
        # Also when a session is dropped without being closed.
        self._cancel = weakref.finalize(self, cancel)

    def send(self, request: Request) -> None:
        self._requests.put_nowait(b"".join(request))

    def close(self) -> None:
        self._cancel()


class _SharedStream(SharedStream):
    # Polling holds up the loop's other tasks.
    _LONGEST_SPIN = 50e-6

    async def receive(self, seconds: float) -> Event:
        # Or else a loop of quick steps would never let another task run.
        await asyncio.sleep(0)
        end = self._end
        reply = end.receive(seconds, min(self._spin, self._LONGEST_SPIN), False)
        if reply is None and seconds > 0 and end.prepare_to_sleep():
            loop, woken = asyncio.get_running_loop(), _Events()
            loop.add_reader(end.fileno(), woken.put, None)
            try:
                await woken.get(seconds)
            finally:
                loop.remove_reader(end.fileno())
            end.check_socket()
        reply = end.receive(0, 0, False) if reply is None else reply
        return self._news() if reply is None else (self.tag, reply)


_Stream: TypeAlias = _GrpcStream | _SharedStream
_readers: set[asyncio.Task[None]] = set()


async def _in_thread(requests: Iterator[bytes]) -> AsyncIterator[bytes]:
    """Keeps reading and hashing files from holding up the loop's robots."""
    while (request := await asyncio.to_thread(next, requests, None)) is not None:
        yield request


class _Runner:
    def __init__(self, client: "AsyncClient") -> None:
        self._client = client


def _method(
    plan: Callable[P, Plan[T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    async def method(
        self: "_Runner | AsyncClient", /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        client = self if isinstance(self, AsyncClient) else self._client
        return await client._run(plan(*args, **kwargs))

    describe_as(method, plan)
    return method


class AsyncModels(_Runner):
    """The service Models, as `AsyncClient.models`. Version 0 means the active one."""

    get = _method(_models.get)
    list = _method(_models.list_models)
    update = _method(_models.update)
    delete = _method(_models.delete)
    upload = _method(_transfers.upload)
    download = _method(_transfers.download)
    download_to = _method(_transfers.download_to)
    analyze = _method(_models.analyze)
    replay = _method(_replay.replay)
    metrics = _method(_models.metrics)
    activate = _method(_models.activate)
    set_canary = _method(_models.set_canary)
    end_canary = _method(_models.end_canary)
    set_shadow = _method(_models.set_shadow)
    get_shadow = _method(_models.get_shadow)
    outcomes = _method(_models.outcomes)
    compare = _method(_models.compare)
    revoke = _method(_models.revoke)
    get_normalization = _method(_normalization.get_normalization)
    update_normalization = _method(_normalization.update_normalization)
    rollback_normalization = _method(_normalization.rollback_normalization)
    freeze_normalization = _method(_normalization.freeze_normalization)
    list_sessions = _method(_models.list_sessions)
    export_sessions = _method(_models.export_sessions)
    import_sessions = _method(_models.import_sessions)


class AsyncTraining(_Runner):
    """The service Training, as `AsyncClient.training`."""

    train = _method(_training.train)
    upload_dataset = _method(_training.upload_dataset)
    list_datasets = _method(_training.list_datasets)
    delete_dataset = _method(_training.delete_dataset)
    download_recording = _method(_training.download_recording)
    start = _method(_training.start)
    wait = _method(_training.wait)
    get = _method(_training.get)
    list = _method(_training.list_jobs)
    feed = _method(_training.feed)
    finish = _method(_training.finish)
    cancel = _method(_training.cancel)
    resume = _method(_training.resume)
    publish = _method(_training.publish)
    delete = _method(_training.delete)
    compute_gradients = _method(_training.compute_gradients)


SessionT = TypeVar("SessionT", bound="_Session")


class _Session(BaseSession[_Stream]):
    def __init__(self, client: "AsyncClient", group: Group) -> None:
        events = _Events()

        def open_grpc(connection: int, metadata: Metadata) -> _Stream:
            return _GrpcStream(client._channels[connection], metadata, events)

        super().__init__(group, client._openers(group, open_grpc, _SharedStream))
        self._client = client

    async def step(
        self, observation: Observed, *, timeout: float | None = None
    ) -> Floats:
        """See `Session.step`. A step that is cancelled does not count either."""
        with unless_stepping(self._stepping):
            waits = self._stepper.step(
                observation, self._timeout if timeout is None else timeout
            )
            try:
                stream, seconds = next(waits)
                while True:
                    if stream is None:
                        await asyncio.sleep(seconds)
                    event = await stream.receive(seconds) if stream else None
                    stream, seconds = waits.send(event)
            except StopIteration as end:
                action: Floats = end.value
                return action

    async def wait_ready(self, timeout: float = 30.0) -> None:
        """Waits for the server, and checks that it has the model and allows steps."""
        await self._client._run(self._wait_ready(timeout))

    async def close(self) -> None:
        """Frees the server's state, if the server can be reached."""
        await self._client._run(self._close())

    async def __aenter__(self: SessionT) -> SessionT:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class AsyncSession(_Session, OneRobot[_Stream]):
    """One robot's run of a model. Its arrays have no batch axis."""


class AsyncVectorSession(_Session, ManyRobots[_Stream]):
    """Many robots that step together. Row i of each array belongs to `ids[i]`."""


class AsyncClient(BaseClient):
    """`Client` for asyncio. Make it within the event loop that will use it."""

    evaluate = _method(_inference.evaluate)
    evaluate_all = _method(_inference.evaluate_all)
    describe_ports = _method(_inference.describe_ports)
    close_sessions = _method(_inference.close_sessions)
    learn = _method(_training.learn)

    @property
    def models(self) -> AsyncModels:
        return AsyncModels(self)

    @property
    def training(self) -> AsyncTraining:
        return AsyncTraining(self)

    def session(
        self,
        model: str,
        id: str | None = None,
        *,
        timeout: float = 5.0,
        version: int = 0,
        output: str | None = None,
        joints: Sequence[str] | None = None,
        explore: bool = False,
        simulated: bool = False,
        seed: int | None = None,
        state: bytes = b"",
    ) -> AsyncSession:
        """See `Client.session`."""
        options = StepOptions(
            timeout, version, output, joints, explore, simulated, seed
        )
        return AsyncSession(self, Group.of_one(model, id, state, options))

    def vector_session(
        self,
        model: str,
        ids: Sequence[str] | int,
        *,
        timeout: float = 5.0,
        version: int = 0,
        output: str | None = None,
        joints: Sequence[str] | None = None,
        explore: bool = False,
        simulated: bool = False,
        seed: int | None = None,
        states: Sequence[bytes] | None = None,
        partial: bool = False,
        routing_key: str | None = None,
    ) -> AsyncVectorSession:
        """See `Client.vector_session`."""
        options = StepOptions(
            timeout, version, output, joints, explore, simulated, seed
        )
        group = Group.of_many(model, ids, states, routing_key, options, partial)
        return AsyncVectorSession(self, group)

    def chunk_session(
        self,
        model: str,
        id: str | None = None,
        *,
        rate: float | None,
        blend: bool = True,
        timeout: float = 5.0,
        version: int = 0,
        output: str | None = None,
        joints: Sequence[str] | None = None,
        seed: int | None = None,
    ) -> AsyncChunkSession:
        """See `Client.chunk_session`."""
        options = StepOptions.for_chunks(timeout, version, output, joints, seed)
        group = Group.of_one(model, id, b"", options)
        return AsyncChunkSession(AsyncSession(self, group), rate, blend)

    async def close(self) -> None:
        """Ends all calls. Sessions that are still open expire on the server."""
        self._begin_closing()
        for channel in self._channels:
            await channel.close(None)

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _open_channels(self) -> None:
        asyncio.get_running_loop()  # Without one, gRPC would pick another loop.
        to = self._endpoint
        self._channels = [
            grpc.aio.insecure_channel(to.server, to.options)
            if to.credentials is None
            else grpc.aio.secure_channel(to.server, to.credentials, to.options)
            for _ in range(CONNECTIONS if self._resends else 1)
        ]

    def _connect(self, connection: int) -> None:
        if not self._closed:
            self._channels[connection].get_state(try_to_connect=True)

    async def _run(self, plan: Plan[T]) -> T:
        try:
            rpc = next(plan)
            while True:
                try:
                    reply = await self._call(rpc)
                except Exception as failure:
                    rpc = plan.throw(failure)
                else:
                    rpc = plan.send(reply)
        except StopIteration as end:
            result: T = end.value
            return result
        finally:
            plan.close()

    async def _call(self, rpc: Rpc[Any]) -> object:
        retries = self._retries(rpc)
        while True:
            try:
                return await self._attempt(rpc, retries)
            except grpc.RpcError as failure:
                await asyncio.sleep(retries.pause_after(from_rpc(failure)))

    async def _attempt(self, rpc: Rpc[Any], retries: Retries) -> object:
        metadata, left = self._metadata(rpc.routing_key), retries.time_left()
        parse = rpc.reply_type.FromString
        if not callable(rpc.request):
            unary = self._channels[0].unary_unary(rpc.path, bytes, parse)
            request = rpc.request.SerializeToString()
            return await unary(request, timeout=left, metadata=metadata)
        attempt = Attempt(rpc, retries)
        streaming = self._channels[0].stream_stream(rpc.path, bytes, parse)
        call = streaming(
            _in_thread(attempt.requests()), timeout=left, metadata=metadata
        )
        try:
            async for reply in call:
                attempt.receive(reply)
        finally:
            call.cancel()
            attempt.raise_own_failure()
        return attempt.result()
