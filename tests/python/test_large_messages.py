"""Large requests and replies: their memory, and the threads that work on them."""

import contextlib
import itertools
import json
import queue
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import grpc
import numpy as np
import pytest

from harness import CARTPOLE, PATIENCE, Server, wait_for
from reflexd import v1

Serve = Callable[..., Server]
Code = grpc.StatusCode
# Without probes the window stays small, so the client takes only what is read.
OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.http2.bdp_probe", 0)]
WIDTH = 8192


def bearer(name: str) -> list[tuple[str, str]]:
    return [("authorization", f"Bearer {name}-0123456789abcdef")]


@pytest.fixture
def wide(serve: Serve, tmp_path: Path) -> Server:
    """Serves a model that answers one value with 32 KiB, to two names."""
    layers = [{"type": "dense", "out": WIDTH}]
    model, tokens = tmp_path / "wide.json", tmp_path / "tokens"
    model.write_text(
        json.dumps({"inputs": [{"shape": [1]}], "seed": 1, "layers": layers})
    )
    tokens.write_text(
        "".join(f"{n} robot {n}-0123456789abcdef\n" for n in ("arm", "leg"))
    )
    return serve(f"--model=wide={model}", f"--tokens={tokens}", "--max-queue-time=0")


def wide_step(rows: int, first: str = "first") -> v1.EvaluateStepRequest:
    return v1.EvaluateStepRequest(
        model="wide",
        sessions=[first, *map(str, range(1, rows))],
        steps=[0] * rows,
        inputs=[v1.Tensor(values=np.ones(rows))],
    )


def answers(server: Server, code: str = "") -> int:
    """Counts those of Inference's methods, with that code or with any."""
    series = 'reflexd_requests_total{service="reflex.v1.Inference"'
    lines = [x for x in server.metrics().splitlines() if x.startswith(series)]
    return sum(int(float(line.split()[-1])) for line in lines if code in line)


def leave_unread(
    server: Server, send: Callable[[int], grpc.Future]
) -> list[grpc.Future]:
    """Makes calls whose replies have 32 MiB. The last is the first to be refused."""
    unread = []
    while not answers(server, "RESOURCE_EXHAUSTED"):
        assert 32 * len(unread) <= 512
        unread.append(send(len(unread)))
        wait_for("the answer", lambda: answers(server) == len(unread))
    assert len(unread) > 8
    return unread


def test_unread_steps_have_a_budget_that_leaves_room_for_others(wide: Server) -> None:
    def step(name: str, rows: int) -> grpc.StatusCode:
        request = wide_step(rows)
        call = stub.EvaluateStep.future(request, PATIENCE, metadata=bearer(name))
        return call.code()

    with grpc.insecure_channel(wide.address, OPTIONS) as channel:
        stub = v1.InferenceStub(channel)
        *unread, refused = leave_unread(
            wide,
            lambda number: stub.StreamSteps(
                iter([wide_step(1024, f"own-{number}")]), metadata=bearer("arm")
            ),
        )
        assert "read the earlier replies" in next(refused).error.message
        assert wide.metric('reflexd_sessions_open{model="wide"}') == 1023 + len(unread)
        assert step("leg", 1024) == step("arm", 1) == Code.OK
        # In the end, a reply that nobody reads gives way.
        wait_for("room", lambda: step("arm", 1024) == Code.OK)


def test_unread_evaluations_have_a_budget_and_give_it_back(wide: Server) -> None:
    request = v1.EvaluateRequest(model="wide", inputs=wide_step(1024).inputs)
    message = request.SerializeToString()
    with grpc.insecure_channel(wide.address, OPTIONS) as channel:
        send = channel.unary_stream("/reflex.v1.Inference/Evaluate")
        for call in leave_unread(wide, lambda _: send(message, metadata=bearer("arm"))):
            call.cancel()
        held = 'reflexd_message_bytes{kind="replies"}'
        wait_for("the memory", lambda: wide.metric(held) == 0)


def test_idle_streams_keep_only_so_many_buffers(wide: Server) -> None:
    step = wide_step(96)  # Its reply has 3 MiB.
    with grpc.insecure_channel(wide.address) as channel:
        stub = v1.InferenceStub(channel)
        waiting: queue.Queue[None] = queue.Queue()
        streams = []
        try:
            for _ in range(24):
                requests = itertools.chain([step, step], iter(waiting.get, None))
                streams.append(stub.StreamSteps(requests, metadata=bearer("arm")))
                assert next(streams[-1]).outputs == next(streams[-1]).outputs != []
            assert 0 < wide.metric('reflexd_message_bytes{kind="kept"}') <= 64 << 20
        finally:
            for _ in streams:
                waiting.put(None)


def work_by_thread_name(server: Server) -> Counter[str]:
    """Ticks of processor time, which other programs' load does not change."""
    ticks: Counter[str] = Counter()
    for path in Path(f"/proc/{server.process.pid}/task").glob("*/stat"):
        with contextlib.suppress(OSError):  # gRPC's threads come and go.
            name, _, rest = path.read_text().partition("(")[2].rpartition(")")
            ticks[name] += sum(map(int, rest.split()[11:13]))
    return ticks


def test_a_large_request_is_parsed_and_freed_off_the_event_loop(serve: Serve) -> None:
    server = serve(f"--model=cart={CARTPOLE}")
    # Short strings are far more work to parse than to receive.
    request = v1.EvaluateStepRequest(model="cart", sessions=["s"] * 900_000)
    before = work_by_thread_name(server)
    with server.inference() as stub:
        while (work := work_by_thread_name(server) - before).total() < 60:
            with pytest.raises(grpc.RpcError):
                stub.EvaluateStep(request)
    assert work["reflexd-rpc"] < work.total() / 2


def test_the_size_of_a_request_is_limited_by_a_flag(serve: Serve) -> None:
    def evaluate(server: Server, rows: int) -> v1.EvaluateResponse:
        inputs = [v1.Tensor(values=np.zeros(2 * rows))]
        with server.inference() as stub:
            return stub.Evaluate(v1.EvaluateRequest(model="cart", inputs=inputs))

    server = serve(f"--model=cart={CARTPOLE}", "--max-request-bytes=8KiB")
    assert len(evaluate(server, 1000).outputs[0].values) == 1000
    with pytest.raises(grpc.RpcError, match="raise --max-request-bytes") as refusal:
        evaluate(server, 1100)
    assert refusal.value.code() == Code.RESOURCE_EXHAUSTED

    # A request beyond the default gets as far as the model's name.
    request = v1.CloseSessionsRequest(model="absent", sessions=["s" * (65 << 20)])
    with (
        serve("--max-request-bytes=80MiB").inference() as stub,
        pytest.raises(grpc.RpcError, match="absent"),
    ):
        stub.CloseSessions(request)
