"""For tests of the Python client: both of its kinds, and a network that fails."""

import asyncio
import contextlib
import inspect
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import reflexd
from harness import PATIENCE
from reflexd import v1

_STREAM_STEPS = "/reflex.v1.Inference/StreamSteps"


class _Awaited:
    """Presents an object of the asyncio client as its blocking twin."""

    def __init__(self, loop, target):
        self._loop, self._target = loop, target

    def __getattr__(self, name):
        return self._present(getattr(self._target, name))

    def __call__(self, *args, **kwargs):
        async def call():
            result = self._target(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

        future = asyncio.run_coroutine_threadsafe(call(), self._loop)
        return self._present(future.result())

    def _present(self, value):
        ours = type(value).__name__.startswith("Async")
        return _Awaited(self._loop, value) if ours or inspect.ismethod(value) else value


@contextlib.contextmanager
def clients(kind):
    """Gives a function like reflexd.Client, whose results are closed at the end."""
    with contextlib.ExitStack() as stack:
        make = reflexd.Client
        if kind == "asyncio":
            loop = asyncio.new_event_loop()
            thread = threading.Thread(target=loop.run_forever, daemon=True)
            thread.start()
            stack.callback(loop.close)
            stack.callback(thread.join)
            stack.callback(loop.call_soon_threadsafe, loop.stop)
            stack.callback(_Awaited(loop, _tasks_have_ended))
            make = _Awaited(loop, reflexd.AsyncClient)

        def connect(*args, **kwargs):
            client = make(*args, **kwargs)
            stack.callback(client.close)
            return client

        yield connect


async def _tasks_have_ended():
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        _, pending = await asyncio.wait(others, timeout=PATIENCE)
        assert not pending


def observations(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


class Relay:
    """Stands between a client and real servers, as a proxy would.

    A new call goes to `backend`. Each step takes the next of `faults`, if any:

    pass          nothing goes wrong
    lose request  the stream breaks before the server gets the step
    lose reply    it breaks after the server has answered
    late request  the step waits for release() before the server gets it
    late reply    its reply waits for release()
    """

    def __init__(self, backend):
        self.backend = backend
        self.faults = deque()
        self.requests = []  # Of steps.
        self.headers = []  # Of every call.
        self.lose_replies_to = []  # Other methods, each taken once.
        self.holding = threading.Event()
        self._gate = threading.Event()
        self._channels = {}
        self._server = grpc.server(ThreadPoolExecutor(32), handlers=[self])
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def release(self):
        gate, self._gate = self._gate, threading.Event()
        self.holding.clear()
        gate.set()

    def close(self):
        self._gate.set()
        self._server.stop(None).wait()
        for channel in list(self._channels.values()):
            channel.close()

    def service(self, details):
        self.headers.append(dict(details.invocation_metadata))

        def handle(requests, context):
            channel = self._channel_to(self.backend)
            try:
                if details.method == _STREAM_STEPS:
                    yield from self._steps(channel, requests, context)
                    return
                replies = list(channel.stream_stream(details.method)(requests))
            except grpc.RpcError as failure:
                if hasattr(failure, "code"):  # Or else the client has left.
                    context.abort(failure.code(), failure.details())
                return
            if (method := details.method.rpartition("/")[2]) in self.lose_replies_to:
                self.lose_replies_to.remove(method)
                yield from replies[:-1]
                context.abort(grpc.StatusCode.UNAVAILABLE, "the relay lost a reply")
            yield from replies

        return grpc.stream_stream_rpc_method_handler(handle)

    def _channel_to(self, backend):
        if backend not in self._channels:
            options = [("grpc.enable_http_proxy", 0)]
            self._channels.setdefault(backend, grpc.insecure_channel(backend, options))
        return self._channels[backend]

    def _steps(self, channel, requests, context):
        for request in requests:
            self.requests.append(v1.EvaluateStepRequest.FromString(request))
            gate = self._gate
            fault = self.faults.popleft() if self.faults else "pass"
            self._suffer(fault, "request", gate, context)
            (reply,) = channel.stream_stream(_STREAM_STEPS)(iter([request]))
            self._suffer(fault, "reply", gate, context)
            yield reply

    def _suffer(self, fault, moment, gate, context):
        if fault == f"lose {moment}":
            context.abort(grpc.StatusCode.UNAVAILABLE, f"the relay lost a {moment}")
        if fault == f"late {moment}":
            self.holding.set()
            gate.wait(PATIENCE)


def miss_a_step(session, relay, fault, observation):
    """Leaves the step held in the relay."""
    relay.faults.append(fault)
    while not relay.holding.is_set():
        with pytest.raises(reflexd.DeadlineExceededError):
            session.step(observation, timeout=0.05)
        # On a busy machine, the time may run out before the step is even sent.
        if not relay.holding.wait(2) and not relay.faults:
            # This step has taken the fault, so a further one could succeed.
            assert relay.holding.wait(PATIENCE)


def play(client, rows, name="r", **options):
    """The actions of one episode of the model "m", whose session is then closed."""
    with client.session("m", name, timeout=PATIENCE, **options) as robot:
        actions = np.array([robot.step(row) for row in rows])
    client.close_sessions("m", [name])  # A session's own close gives up after a second.
    return actions
