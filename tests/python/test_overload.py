"""Clients that send too much, too little, or never listen."""

import contextlib
import itertools
import os
import queue
import signal
import threading
import time
from collections import Counter

import grpc
import numpy as np
import pytest

import reflexd
from harness import CARTPOLE, PATIENCE, ROOT, wait_for
from pinger import Pinger
from reflexd import v1

CART = f"--model=cart={CARTPOLE}"


def is_ready(channel):
    return channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"


def others_are_served(server):
    with reflexd.Client(server.address) as client:
        assert client.models.upload("other", CARTPOLE).version == 1
        expected = client.evaluate("cart", [[0, 0.05]])[0]
        robot = client.session("cart", "other", timeout=PATIENCE)
        assert robot.step([0, 0.05]) == expected


@pytest.mark.parametrize("method", ["EvaluateStep", "Evaluate"])
def test_a_flood_is_partly_refused_and_what_is_refused_moves_nothing(serve, method):
    large = ROOT / "tests/bench/policies/large_legged.json"
    server = serve(f"--model=m={large}", "--max-queue-time=20ms", "--threads=1")
    inputs = [v1.Tensor(values=np.zeros(32 * 48))]

    def request(call):
        if method == "Evaluate":
            return v1.EvaluateRequest(model="m", inputs=inputs)
        ids = [f"{call}-{row}" for row in range(32)]
        return v1.EvaluateStepRequest(
            model="m", sessions=ids, resets=[True] * 32, inputs=inputs
        )

    with grpc.insecure_channel(server.address) as channel:
        send = getattr(v1.InferenceStub(channel), method).future
        calls = []
        while not any(call.done() and call.exception() for call in calls):
            assert len(calls) < 10_000
            calls += [send(r) for r in [request(len(calls) + i) for i in range(200)]]
        assert is_ready(channel)
        codes = Counter(call.code() for call in calls)
        assert set(codes) == {grpc.StatusCode.OK, grpc.StatusCode.RESOURCE_EXHAUSTED}
        assert all("add a replica" in c.details() for c in calls if c.exception())
        opened = 32 * codes[grpc.StatusCode.OK] if method == "EvaluateStep" else 0
        assert server.metric('reflexd_sessions_open{model="m"}') == opened
        assert send(request("later")).result().outputs


def test_a_lasting_flood_is_told_to_hold_back(serve):
    large = ROOT / "tests/bench/policies/large_legged.json"
    server = serve(f"--model=m={large}", "--max-queue-time=5ms", "--threads=1")
    rows = 128

    def request(stream):
        return v1.EvaluateStepRequest(
            model="m",
            sessions=[f"{stream}-{row}" for row in range(rows)],
            resets=[True] * rows,
            inputs=[v1.Tensor(values=np.zeros(rows * 48))],
        )

    with server.inference() as stub:
        streams = [
            stub.StreamSteps(itertools.repeat(request(i)), timeout=PATIENCE)
            for i in range(16)
        ]
        errors = (next(stream).error for stream in itertools.cycle(streams))
        told = next(error for error in errors if error.HasField("retry_after"))
        for stream in streams:
            stream.cancel()
    assert told.code == grpc.StatusCode.RESOURCE_EXHAUSTED.value[0]
    assert 0 < told.retry_after.ToNanoseconds() <= 5e9


def test_a_client_that_never_reads_is_no_longer_read_from(serve):
    server = serve(CART)
    rows, messages = 1000, 2000  # The replies would take 280 MB.
    request = v1.EvaluateStepRequest(
        model="cart",
        sessions=map(str, range(rows)),
        inputs=[v1.Tensor(values=np.zeros(2 * rows))],
        return_states=True,
    )

    def answered():
        return server.metric('reflexd_steps_total{model="cart"}') / rows

    def has_stopped():
        before = answered()
        time.sleep(0.5)
        return answered() == before > 0

    with server.inference() as stub:
        first = v1.EvaluateStepRequest(resets=[True] * rows)
        first.MergeFrom(request)
        replies = stub.StreamSteps(iter([first] + [request] * (messages - 1)))
        wait_for("the server to stop reading", has_stopped)
        others_are_served(server)
        assert answered() < messages / 4
        assert [next(replies).steps[0] for _ in range(3)] == [0, 1, 2]


def test_a_client_with_many_streams_does_not_keep_the_event_loop(serve):
    server = serve(CART, "--max-queue-time=0")
    count = 200

    def step(number):
        inputs = [v1.Tensor(values=[0, 0.05])]
        steps = None if number is None else [number]
        return v1.EvaluateStepRequest(
            model="cart", sessions=["s"], steps=steps, inputs=inputs
        )

    def open_stream(channel):
        """Gives its replies, and a function that returns once it has sent a step."""
        requests, sent = queue.Queue(), queue.Queue()

        def produce():
            for request in iter(requests.get, None):
                yield request
                sent.put(None)

        def send(number):
            requests.put(step(number))
            sent.get(timeout=PATIENCE)

        stack.callback(requests.put, None)
        replies = v1.InferenceStub(channel).StreamSteps(produce(), timeout=PATIENCE)
        send(0)
        assert next(replies).outputs
        return replies, send

    alone = [("grpc.use_local_subchannel_pool", 1)]
    with (
        grpc.insecure_channel(server.address, alone) as crowded,
        grpc.insecure_channel(server.address, alone) as quiet,
        contextlib.ExitStack() as stack,
    ):
        other, send_other = open_stream(quiet)
        flood = [open_stream(crowded) for _ in range(count)]
        server.process.send_signal(signal.SIGSTOP)
        os.waitpid(server.process.pid, os.WUNTRACED)
        for _, send in flood:
            send(None)  # Streams are served in any order, and each takes a number.
        send_other(2 * count)
        server.process.send_signal(signal.SIGCONT)
        # The refusal tells how many of the flood's steps ran before it.
        assert next(other).error.expected_step < count * 3 / 4
        assert sorted(next(replies).steps[0] for replies, _ in flood) == [
            *range(1, count + 1)
        ]


def test_uploads_of_a_byte_a_second_stall_nobody(serve):
    server = serve(CART)
    done = threading.Event()

    def trickle(number):
        yield v1.UploadCheckpointRequest(model=f"slow-{number}", size=2**31)
        while not done.wait(1):
            yield v1.UploadCheckpointRequest(data=b"{")

    series = (
        'reflexd_streams_open{service="reflex.v1.Models",method="UploadCheckpoint"}'
    )
    with (
        grpc.insecure_channel(server.address) as channel,
        contextlib.ExitStack() as end,
    ):
        end.callback(done.set)
        upload = v1.ModelsStub(channel).UploadCheckpoint
        calls = [upload.future(trickle(number)) for number in range(50)]
        wait_for("the uploads to begin", lambda: server.metric(series) == 50)
        others_are_served(server)
        assert is_ready(channel)
        assert not any(call.done() for call in calls)


def test_a_client_that_only_pings_stays_connected(serve):
    """gRPC's own defaults hang up at the fourth ping in two hours."""
    server = serve(CART)
    with contextlib.closing(Pinger(server.address)) as pinger:
        for _ in range(6):
            assert pinger.ping()
            time.sleep(0.7)
    flood = contextlib.closing(Pinger(server.address))
    with flood as pinger, contextlib.suppress(ConnectionError):
        assert not all(pinger.ping() for _ in range(100))
