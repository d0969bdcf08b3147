"""More connections than a server has room for, on each of its listeners."""

import contextlib
import queue
import resource
import select
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

import grpc
import pytest

from authority import Authority
from harness import CARTPOLE, PATIENCE, Server, wait_for
from reflexd import v1

Serve = Callable[..., Server]
Code = grpc.StatusCode
CART = f"--model=cart={CARTPOLE}"
OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1)]
FILE_LIMIT = 128
HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes(
    [0, 0, 0, 4, 0, 0, 0, 0, 0]
)


@pytest.fixture
def stack() -> Iterator[contextlib.ExitStack]:
    with contextlib.ExitStack() as opened:
        yield opened


@pytest.fixture
def tokens(tmp_path: Path) -> Path:
    path = tmp_path / "tokens"
    path.write_text(
        "".join(f"{n} robot {n}-0123456789abcdef\n" for n in ("arm", "leg"))
    )
    return path


class Robot:
    """Steps on one stream of a connection of its own."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        address: str,
        name: str = "arm",
        authority: Authority | None = None,
    ) -> None:
        if authority is None:
            self.channel = grpc.insecure_channel(address, OWN_CONNECTION)
        else:
            trust = grpc.ssl_channel_credentials(authority.cert.read_bytes())
            self.channel = grpc.secure_channel(address, trust, OWN_CONNECTION)
        self._requests: queue.Queue[v1.EvaluateStepRequest | None] = queue.Queue()
        stack.enter_context(self.channel)
        stack.callback(self.end_stream)
        self.replies = v1.InferenceStub(self.channel).StreamSteps(
            iter(self._requests.get, None),
            metadata=[("authorization", f"Bearer {name}-0123456789abcdef")],
            timeout=PATIENCE,
        )

    def step(self) -> grpc.StatusCode:
        inputs = [v1.Tensor(values=[0, 0.05])]
        self._requests.put(
            v1.EvaluateStepRequest(
                model="cart", sessions=["s"], steps=[0], inputs=inputs
            )
        )
        try:
            assert next(self.replies).outputs
        except grpc.RpcError as error:
            return error.code()
        return Code.OK

    def end_stream(self) -> None:
        self._requests.put(None)


def connect_raw(
    stack: contextlib.ExitStack, address: str, sent: bytes
) -> socket.socket:
    if address.startswith("unix:"):
        raw = stack.enter_context(socket.socket(socket.AF_UNIX))
        raw.connect(address.removeprefix("unix:"))
    else:
        host, _, port = address.rpartition(":")
        raw = stack.enter_context(socket.create_connection((host, int(port)), PATIENCE))
    with contextlib.suppress(ConnectionError):
        raw.sendall(sent)
    return raw


def was_closed(raw: socket.socket) -> bool:
    poll = select.poll()
    poll.register(raw, select.POLLRDHUP)
    return bool(poll.poll(0))


def is_healthy(address: str) -> bool:
    with grpc.insecure_channel(address, OWN_CONNECTION) as channel:
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        return check(b"", timeout=PATIENCE) == b"\x08\x01"


def lower_file_limit(server: Server) -> None:
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (FILE_LIMIT,) * 2)


def test_it_accepts_again_after_running_out_of_files(
    serve: Serve, stack: contextlib.ExitStack
) -> None:
    server = serve(CART)
    lower_file_limit(server)
    with contextlib.ExitStack() as crowd:
        for _ in range(2 * FILE_LIMIT):
            connect_raw(crowd, server.address, HTTP2_GREETING)
    assert Robot(stack, server.address).step() == Code.OK


@pytest.mark.parametrize("speaks", [False, True], ids=["silent", "speaking"])
@pytest.mark.parametrize("listener", ["tcp", "tls", "unix", "health", "metrics"])
def test_strangers_keep_nobody_out_and_displace_no_robot(
    serve: Serve,
    stack: contextlib.ExitStack,
    tmp_path: Path,
    tokens: Path,
    listener: str,
    speaks: bool,
) -> None:
    local = f"unix:{tmp_path / 's'}"
    flags = [CART, f"--tokens={tokens}", f"--unix-socket={tmp_path / 's'}"]
    authority = Authority(tmp_path, "ca") if listener == "tls" else None
    if authority:
        cert, key = authority.issue("server")
        flags += [f"--tls-cert={cert}", f"--tls-key={key}"]
    server = serve(*flags, "--health-listen=127.0.0.1:0")
    target, greeting = {
        "tcp": (server.address, HTTP2_GREETING),
        "tls": (server.address, b"\x16\x03\x01"),
        "unix": (local, HTTP2_GREETING),
        "health": (server.ready["health_listen"], HTTP2_GREETING),
        "metrics": (server.ready["metrics_listen"], b"GET /met"),
    }[listener]

    def new_robots() -> list[Robot]:
        return [Robot(stack, server.address, authority=authority), Robot(stack, local)]

    early = new_robots()
    assert [robot.step() for robot in early] == [Code.OK] * 2
    lower_file_limit(server)
    crowd = [
        connect_raw(stack, target, greeting if speaks else b"")
        for _ in range(2 * FILE_LIMIT)
    ]
    wait_for("room to be made", lambda: sum(map(was_closed, crowd)) > FILE_LIMIT, 20)

    assert [robot.step() for robot in early + new_robots()] == [Code.OK] * 4
    assert is_healthy(server.ready["health_listen"])
    assert server.metric('reflexd_connections_open{stage="admitted"}') == 4


def test_connections_that_never_spoke_go_first(
    serve: Serve, stack: contextlib.ExitStack
) -> None:
    server = serve(CART, "--max-connections=8")
    speaker = connect_raw(stack, server.address, HTTP2_GREETING)
    assert speaker.recv(1)
    crowd = [connect_raw(stack, server.address, b"") for _ in range(40)]
    wait_for("room to be made", lambda: sum(map(was_closed, crowd)) >= 24)
    assert not was_closed(speaker)


def test_one_name_may_use_every_connection_until_another_needs_its_share(
    serve: Serve, stack: contextlib.ExitStack, tokens: Path
) -> None:
    flags = ("--max-connections=6", "--health-listen=127.0.0.1:0")
    server = serve(CART, f"--tokens={tokens}", *flags)
    arms = [Robot(stack, server.address, "arm") for _ in range(6)]
    assert [robot.step() for robot in arms] == [Code.OK] * 6
    extra = Robot(stack, server.address, "arm")
    assert extra.step() == Code.RESOURCE_EXHAUSTED
    assert "--max-connections" in extra.replies.details()
    assert is_healthy(server.ready["health_listen"])

    legs = [Robot(stack, server.address, "leg").step() for _ in range(4)]
    assert legs == [Code.OK] * 3 + [Code.RESOURCE_EXHAUSTED]
    assert [robot.step() for robot in arms].count(Code.OK) == 3


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "idle"])
def test_an_unused_connection_gives_its_place_up(
    serve: Serve, stack: contextlib.ExitStack, closed: bool
) -> None:
    server = serve(CART, "--max-connections=2")
    busy, unused = Robot(stack, server.address), Robot(stack, server.address)
    assert busy.step() == unused.step() == Code.OK
    unused.end_stream()
    if closed:
        unused.channel.close()

    def gets_in() -> bool:
        with contextlib.ExitStack() as attempt:
            return Robot(attempt, server.address).step() == Code.OK

    wait_for("a place", gets_in)
    assert busy.step() == Code.OK


def test_health_checks_that_send_nothing_give_way_to_a_probe(
    serve: Serve, stack: contextlib.ExitStack
) -> None:
    server = serve(CART)
    channel = stack.enter_context(grpc.insecure_channel(server.address))
    never: queue.Queue[None] = queue.Queue()
    check = channel.stream_unary("/grpc.health.v1.Health/Check")
    calls = [check.future(iter(never.get, None)) for _ in range(1010)]
    for _ in calls:
        stack.callback(never.put, None)
    wait_for("the oldest to end", lambda: sum(call.done() for call in calls) == 10, 20)
    assert {call.code() for call in calls if call.done()} == {Code.RESOURCE_EXHAUSTED}
    assert is_healthy(server.address)


def frame(kind: int, flags: int, payload: bytes) -> bytes:
    """An HTTP/2 frame of the first stream."""
    return len(payload).to_bytes(3, "big") + bytes([kind, flags, 0, 0, 0, 1]) + payload


def test_a_request_without_end_costs_its_sender_the_connection(
    serve: Serve, stack: contextlib.ExitStack, tokens: Path
) -> None:
    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":path": "/grpc.health.v1.Health/Check",
        ":authority": "localhost",
        "content-type": "application/grpc",
        "te": "trailers",
    }
    block = b"".join(
        bytes([0, len(name), *name.encode(), len(value), *value.encode()])
        for name, value in headers.items()
    )
    server = serve(CART, f"--tokens={tokens}")
    robot = Robot(stack, server.address)
    assert robot.step() == Code.OK
    raw = connect_raw(stack, server.address, HTTP2_GREETING + frame(1, 4, block))
    raw.sendall(frame(0, 0, b"\0" + (1 << 30).to_bytes(4, "big")))
    received = stack.enter_context(raw.makefile("rb"))

    def await_window() -> int:
        while len(header := received.read(9)) == 9:
            payload = received.read(int.from_bytes(header[:3], "big"))
            if header[3] == 8 and header[8] == 1:
                return int.from_bytes(payload, "big")
            if b"larger than max" in payload:
                assert robot.step() == Code.OK
                pytest.skip("a current gRPC refuses this request by its length")
        raise ConnectionError

    sent, window = 0, 60_000
    with contextlib.suppress(ConnectionError):
        while sent < 80 << 20:
            window = window or await_window()
            size = min(window, 16_384)
            raw.sendall(frame(0, 0, bytes(size)))
            sent, window = sent + size, window - size
    wait_for("the connection to be closed", lambda: was_closed(raw), 20)
    assert sent > 60 << 20
    assert robot.step() == Code.OK
