"""The blocking client: threads and gRPC's synchronous channel."""

import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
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
from reflexd._chunk_sessions import ChunkSession
from reflexd._endpoint import Metadata
from reflexd._errors import Error, UnavailableError, error_for, from_rpc
from reflexd._frames import Observed
from reflexd._paths import CONNECTIONS, Event
from reflexd._shared import SharedStream
from reflexd._tensors import Floats
from reflexd._wire import Request

P = ParamSpec("P")
T = TypeVar("T")

_HEALTH_CHECK = "/grpc.health.v1.Health/Check"
_ABANDON_CHECK_SECONDS = 0.01


class _GrpcStream:
    """A call of StreamSteps. A thread reads it, since a read cannot time out."""

    is_shared = False

    def __init__(
        self,
        channel: grpc.Channel,
        metadata: Metadata,
        events: "queue.SimpleQueue[Event]",
    ) -> None:
        tag = self.tag = object()
        requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        method: grpc.StreamStreamMultiCallable[bytes, bytes]
        method = channel.stream_stream(STREAM_STEPS)
        call = method(iter(requests.get, None), metadata=metadata)

        def read() -> None:
            ending: Error = UnavailableError("the stream ended")
            try:
                for reply in call:
                    events.put((tag, reply))
            except grpc.RpcError as failure:
                ending = from_rpc(failure)
            finally:
                requests.put(None)
                events.put((tag, ending))

        self._requests = requests
        self._events = events
        # Also when a session is dropped without being closed.
        self._cancel = weakref.finalize(self, call.cancel)
        threading.Thread(target=read, name="reflexd-steps", daemon=True).start()

    def send(self, request: Request) -> None:
        self._requests.put(b"".join(request))

    def receive(self, seconds: float) -> Event:
        try:
            return self._events.get(timeout=seconds)
        except queue.Empty:
            return None

    def close(self) -> None:
        self._cancel()


class _SharedStream(SharedStream):
    def receive(self, seconds: float) -> Event:
        reply = self._end.receive(seconds, self._spin, True)
        return self._news() if reply is None else (self.tag, reply)


_Stream: TypeAlias = _GrpcStream | _SharedStream


def _wait_unless(
    abandoned: threading.Event, stream: _Stream | None, seconds: float
) -> Event:
    """Waits for the stream, or pauses. It raises soon after `abandoned` is set."""
    if abandoned.wait(0 if stream else seconds):
        raise error_for(grpc.StatusCode.CANCELLED, "the step was abandoned")
    return stream.receive(min(seconds, _ABANDON_CHECK_SECONDS)) if stream else None


class _Runner:
    def __init__(self, client: "Client") -> None:
        self._client = client


def _method(plan: Callable[P, Plan[T]]) -> Callable[Concatenate[Any, P], T]:
    def method(self: "_Runner | Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        client = self if isinstance(self, Client) else self._client
        return client._run(plan(*args, **kwargs))

    describe_as(method, plan)
    return method


class Models(_Runner):
    """The service Models, as `Client.models`. Version 0 means the active one."""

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


class Training(_Runner):
    """The service Training, as `Client.training`."""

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
    def __init__(self, client: "Client", group: Group) -> None:
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()

        def open_grpc(connection: int, metadata: Metadata) -> _Stream:
            return _GrpcStream(client._channels[connection], metadata, events)

        super().__init__(group, client._openers(group, open_grpc, _SharedStream))
        self._client = client
        # For a step in the background, which another thread may abandon.
        self._abandoned: threading.Event | None = None

    def step(self, observation: Observed, *, timeout: float | None = None) -> Floats:
        """Returns the action for an array, or for a mapping from inputs to arrays.

        A `Jpeg` or a `Png` may stand for an array of pixels.

        It reconnects and resumes as needed, and raises DeadlineExceededError after
        `timeout` seconds, or the session's. A step that raises does not count: the
        next goes on from the last action that was returned.
        """
        turn, memory = unless_stepping(self._stepping), self._stepper.memory
        try:
            with turn:
                waits = self._stepper.step(
                    observation, self._timeout if timeout is None else timeout
                )
                try:
                    stream, seconds = next(waits)
                    while True:
                        if self._abandoned is not None:
                            event = _wait_unless(self._abandoned, stream, seconds)
                        elif stream is None:
                            time.sleep(seconds)
                            event = None
                        else:
                            event = stream.receive(seconds)
                        stream, seconds = waits.send(event)
                except StopIteration as end:
                    action: Floats = end.value
            return action
        except BaseException:
            self._stepper.take_back(memory)  # Ctrl-C can come at the last moment.
            raise

    def wait_ready(self, timeout: float = 30.0) -> None:
        """Waits for the server, and checks that it has the model and allows steps."""
        self._client._run(self._wait_ready(timeout))

    def close(self) -> None:
        """Frees the server's state, if the server can be reached."""
        self._client._run(self._close())

    def __enter__(self: SessionT) -> SessionT:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Session(_Session, OneRobot[_Stream]):
    """One robot's run of a model. Its arrays have no batch axis."""


class VectorSession(_Session, ManyRobots[_Stream]):
    """Many robots that step together. Row i of each array belongs to `ids[i]`."""


class Client(BaseClient):
    """A connection to a server. Threads may share it."""

    evaluate = _method(_inference.evaluate)
    evaluate_all = _method(_inference.evaluate_all)
    describe_ports = _method(_inference.describe_ports)
    close_sessions = _method(_inference.close_sessions)
    learn = _method(_training.learn)

    @property
    def models(self) -> Models:
        return Models(self)

    @property
    def training(self) -> Training:
        return Training(self)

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
    ) -> Session:
        """Makes a session for one robot. Its first step starts an episode.

        Args:
            model: The model's name.
            id: The robot's name within the model. Default: a random one.
            timeout: The seconds that a step may take, reconnecting included.
            version: The version to use, instead of each episode's active one.
            output: The output that is the action, if the model has several.
            joints: The robot's own order of joints. Each port whose elements have
                these names takes or returns them in this order.
            explore: Samples the actions, with the newest weights of a job that
                learns from rewards, or else with the version's own noise.
            simulated: The robot is not real, so such a job may hold a step back
                for up to half of its `timeout`.
            seed: The same seed and id give the same noise. Default: a random one.
            state: The `state` of an earlier session with this id, to go on from.
        """
        options = StepOptions(
            timeout, version, output, joints, explore, simulated, seed
        )
        return Session(self, Group.of_one(model, id, state, options))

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
    ) -> VectorSession:
        """Like `session`, for the robots with these ids, or for this many.

        Args:
            partial: A refused row gets NaN and an entry in `last.errors`, and the
                others go on. Otherwise it makes the whole step raise.
            routing_key: What a proxy chooses the replica by. Default: the first id.
        """
        options = StepOptions(
            timeout, version, output, joints, explore, simulated, seed
        )
        group = Group.of_many(model, ids, states, routing_key, options, partial)
        return VectorSession(self, group)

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
    ) -> ChunkSession:
        """Like `session`, for a model that plans many ticks at once: [horizon, ...].

        Args:
            rate: The ticks in a second. None is for a simulator, whose time stands
                still: each step is then one tick, and waits if no action is left.
            blend: A new chunk fades in over what is left of the one before it.
            timeout: The most seconds that a request for a chunk may take.
        """
        options = StepOptions.for_chunks(timeout, version, output, joints, seed)
        group = Group.of_one(model, id, b"", options)
        return ChunkSession(Session(self, group), rate, blend)

    def close(self) -> None:
        """Ends all calls. Sessions that are still open expire on the server."""
        self._begin_closing()
        for channel in self._channels:
            channel.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_channels(self) -> None:
        to = self._endpoint
        self._channels = [
            grpc.insecure_channel(to.server, to.options)
            if to.credentials is None
            else grpc.secure_channel(to.server, to.credentials, to.options)
            for _ in range(CONNECTIONS if self._resends else 1)
        ]

        self._probes: dict[int, grpc.Future[bytes]] = {}

    def _connect(self, connection: int) -> None:
        """A call makes a channel connect, and leaves no thread behind."""
        if connection not in self._probes and not self._closed:
            check: grpc.UnaryUnaryMultiCallable[bytes, bytes]
            check = self._channels[connection].unary_unary(_HEALTH_CHECK)
            self._probes[connection] = check.future(b"", self._retry_for)

    def _run(self, plan: Plan[T]) -> T:
        try:
            rpc = next(plan)
            while True:
                try:
                    reply = self._call(rpc)
                except Exception as failure:
                    rpc = plan.throw(failure)
                else:
                    rpc = plan.send(reply)
        except StopIteration as end:
            result: T = end.value
            return result
        finally:
            plan.close()

    def _call(self, rpc: Rpc[Any]) -> object:
        retries = self._retries(rpc)
        while True:
            try:
                return self._attempt(rpc, retries)
            except grpc.RpcError as failure:
                time.sleep(retries.pause_after(from_rpc(failure)))

    def _attempt(self, rpc: Rpc[Any], retries: Retries) -> object:
        metadata, left = self._metadata(rpc.routing_key), retries.time_left()
        parse = rpc.reply_type.FromString
        if not callable(rpc.request):
            unary = self._channels[0].unary_unary(rpc.path, bytes, parse)
            return unary(rpc.request.SerializeToString(), left, metadata)
        attempt = Attempt(rpc, retries)
        streaming = self._channels[0].stream_stream(rpc.path, bytes, parse)
        call = streaming(attempt.requests(), left, metadata)
        try:
            for reply in call:
                attempt.receive(reply)
        finally:
            call.cancel()
            attempt.raise_own_failure()
        return attempt.result()
