"""Steps through shared memory, from the shipped clients and from broken ones."""

import asyncio
import contextlib
import json
import mmap
import os
import shutil
import signal
import socket
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import reflexd
from any_robot import KINDS, episode_on, play, robot_on
from client_support import observations
from harness import PATIENCE, QUADROTOR, run, wait_for
from reflexd import v1

X = observations(40, 22)
SHARED_BYTES = 'reflexd_message_bytes{kind="shared"}'
GREETING, CAPACITY = b"RFLXSHM\x01", 8192
LABEL, MESSAGE, MAILBOX = 64, 80, 128 + CAPACITY  # Offsets, as in layout.h.


@pytest.fixture
def local(serve, unix_socket):
    """local(*flags) starts a server that listens only on a Unix socket."""
    usual = f"--model=m={QUADROTOR}", "--listen=off", "--drain=0s"
    return lambda *flags: serve(*usual, f"--unix-socket={unix_socket}", *flags)


@pytest.mark.parametrize("spin", ["0", "250us"])
@pytest.mark.parametrize("kind", KINDS)
def test_steps_have_the_same_bits_and_metrics_through_restarts(local, kind, spin):
    server = local(f"--spin={spin}")
    with robot_on(kind, server.address) as robot:
        actions = [play(robot, X[:13])]
        assert robot.uses_shared_memory and server.metric(SHARED_BYTES) > 0
        assert robot.step(X[0, :3]) == "INVALID_ARGUMENT"
        labels = 'service="reflex.v1.Inference",method="StreamSteps",code="OK"'
        assert server.metric(f"reflexd_requests_total{{{labels}}}") == 13
        actions.append(play(robot, X[13:20]))
        server.kill()
        assert robot.step(X[0], timeout=0.05) == "DEADLINE_EXCEEDED"
        server.start()
        actions.append(play(robot, X[20:30]))
        assert server.metric('reflexd_steps_total{model="m"}') == 10
        server.restart()
        actions.append(play(robot, X[30:]))
        assert robot.uses_shared_memory
    assert_array_equal(np.concatenate(actions), episode_on(server, X))
    wait_for("the memory to be freed", lambda: server.metric(SHARED_BYTES) == 0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_frozen_server_costs_only_the_missed_steps(local, kind):
    server = local()
    with robot_on(kind, server.address) as robot:
        before = play(robot, X[:7])
        server.process.send_signal(signal.SIGSTOP)
        os.waitpid(server.process.pid, os.WUNTRACED)
        assert [robot.step(-x, timeout=0.02) for x in X[:3]] == [
            "DEADLINE_EXCEEDED"
        ] * 3
        server.process.send_signal(signal.SIGCONT)
        actions = np.concatenate([before, play(robot, X[7:])])
    assert_array_equal(actions, episode_on(server, X))


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_hold_for_every_step(local, kind, tmp_path):
    (tokens := tmp_path / "tokens").write_text("arm robot arm-0123456789abcdef\n")
    server = local(f"--tokens={tokens}")
    with robot_on(kind, server.address, token="not-0123456789abcdef") as stranger:
        assert stranger.step(X[0]) == "UNAUTHENTICATED"
    with robot_on(kind, server.address, token="arm-0123456789abcdef") as robot:
        assert play(robot, X[:2]).shape == (2, 4) and robot.uses_shared_memory
        tokens.write_text("leg robot leg-0123456789abcdef\n")
        wait_for("the new tokens", lambda: server.events("reloaded"))
        assert robot.step(X[2]) == "UNAUTHENTICATED"


@pytest.mark.parametrize("kind", KINDS)
def test_a_server_that_does_not_offer_it_is_reached_by_grpc(serve, unix_socket, kind):
    server = serve(f"--model=m={QUADROTOR}")
    with grpc.insecure_channel(server.address) as channel:
        # gRPC's own listener, as the last release had.
        class Forwarder(grpc.GenericRpcHandler):
            def service(self, details):
                call = channel.stream_stream(details.method)
                return grpc.stream_stream_rpc_method_handler(lambda r, _: call(r))

        older = grpc.server(ThreadPoolExecutor(4), handlers=[Forwarder()])
        older.add_insecure_port(f"unix:{unix_socket}")
        older.start()
        with robot_on(kind, f"unix:{unix_socket}") as robot:
            assert_array_equal(play(robot, X), episode_on(server, X))
            assert not robot.uses_shared_memory
        older.stop(None).wait()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("inputs, outputs", [(40_000, 1), (1, 40_000), (1, 4_200_000)])
def test_large_messages_get_more_memory_or_else_grpc(
    local, kind, inputs, outputs, tmp_path
):
    layers = [{"type": "dense", "out": outputs}]
    description = {"inputs": [{"name": "x", "shape": [inputs]}], "layers": layers}
    (path := tmp_path / "wide.json").write_text(json.dumps(description | {"seed": 1}))
    server, rows = local(f"--model=wide={path}"), observations(1, inputs)
    with robot_on(kind, server.address, "wide") as robot:
        assert_array_equal(play(robot, rows), episode_on(server, rows, "wide"))
        assert robot.uses_shared_memory == (outputs < 4_000_000)
    assert server.metric('reflexd_steps_total{model="wide"}') == 1


def test_many_robots_at_once_and_more_than_a_process_may_map(local):
    server = local("--max-queue-time=0")  # Or else a stall would shed some steps.
    expected = episode_on(server, X[:6])

    async def run_robot(client):
        session = client.session("m", timeout=PATIENCE)
        return session, [await session.step(x) for x in X[:6]]

    async def main():
        async with reflexd.AsyncClient(server.address) as client:
            return await asyncio.gather(*(run_robot(client) for _ in range(270)))

    sessions, actions = zip(*asyncio.run(main()), strict=True)
    assert_array_equal(actions, [expected] * 270)
    assert 0 < sum(session.uses_shared_memory for session in sessions) <= 256


def test_closing_ends_a_step_that_another_thread_waits_in(local):
    server = local()
    with reflexd.Client(server.address) as client, ThreadPoolExecutor() as pool:
        session = client.session("m", timeout=PATIENCE)
        session.step(X[0])
        server.process.send_signal(signal.SIGSTOP)
        os.waitpid(server.process.pid, os.WUNTRACED)
        step = pool.submit(session.step, X[1])
        time.sleep(0.1)
        client.close()
        with pytest.raises(ValueError, match="closed"):
            step.result()


def test_the_client_works_without_its_extension(local, tmp_path):
    server = local()
    package = Path(reflexd.__file__).parent
    shutil.copytree(
        package, tmp_path / "reflexd", ignore=shutil.ignore_patterns("*.so")
    )
    code = (
        "import reflexd; session = reflexd.Client().session('m', timeout=60); "
        "print(session.step([0] * 22).shape, session.uses_shared_memory)"
    )
    env = {"PYTHONPATH": str(tmp_path), "REFLEXD_SERVER": server.address}
    assert run(sys.executable, "-c", code, env=env).stdout == "(4,) False\n"


@pytest.mark.parametrize(
    "flags, transport", [([], "shared memory"), (["--transport=grpc"], "grpc")]
)
@pytest.mark.parametrize("pace", [[], ["--rate=100"]])
def test_reflexctl_bench_uses_it_unless_told_otherwise(local, flags, transport, pace):
    times = "--duration=200ms", "--warmup=0", "--streams=3"
    server = local()

    def messages():
        text = server.ctl("--json", "bench", "m", *times, *flags, *pace).stdout
        report = json.loads(text)
        assert (report["transport"], report["errors"]) == (transport, {})
        return report["messages"]

    wait_for("a run in which the machine does not stall", messages)


@pytest.mark.parametrize("server_flag, files", [("16", 1024), ("0", 128)])
def test_sessions_leave_connections_and_files_for_grpc(local, server_flag, files):
    code = (
        "import reflexd, resource; "
        f"resource.setrlimit(resource.RLIMIT_NOFILE, ({files}, {files})); "
        "client = reflexd.Client(); "
        "sessions = [client.session('m', timeout=60) for _ in range(130)]; "
        "[session.step([0] * 22) for session in sessions]; client.models.list(); "
        "print(sum(session.uses_shared_memory for session in sessions))"
    )
    env = {"REFLEXD_SERVER": local(f"--max-connections={server_flag}").address}
    assert 0 < int(run(sys.executable, "-c", code, env=env).stdout) <= 32


def test_a_step_that_is_interrupted_at_the_last_moment_does_not_count(local):
    class InterruptedOnRelease:
        def __init__(self, lock):
            pass

        def __enter__(self):
            pass

        def __exit__(self, *exception):
            raise KeyboardInterrupt

    server = local()
    with (
        reflexd.Client(server.address) as client,
        client.session("m", timeout=PATIENCE) as session,
    ):
        play(session, X[:3])
        session.reset()
        actions = []
        for x in X[:8]:
            with (
                pytest.MonkeyPatch.context() as patch,
                pytest.raises(KeyboardInterrupt),
            ):
                patch.setattr("reflexd._blocking.unless_stepping", InterruptedOnRelease)
                session.step(-x)
            actions.append(session.step(x))
    assert_array_equal(actions, episode_on(server, X[:8]))


def test_an_idle_server_stops_polling(local):
    server = local()

    def find_door():
        """It names itself once it runs, and gRPC's threads come and go."""
        with contextlib.suppress(OSError):
            threads = Path(f"/proc/{server.process.pid}/task").iterdir()
            return [
                t for t in threads if (t / "comm").read_text() == "reflexd-shared\n"
            ]

    (door,) = wait_for("the door's thread", find_door)

    def has_slept_for_a_while():
        before = (door / "status").read_text()  # It counts each time that it sleeps.
        time.sleep(0.2)
        return (door / "status").read_text() == before and "S (sleeping)" in before

    with (
        reflexd.Client(server.address) as client,
        client.session("m", timeout=PATIENCE) as session,
    ):
        for x in X:
            session.step(x)
            time.sleep(0.002)
        wait_for("the door to sleep", has_slept_for_a_while)


def hello(greeting=GREETING, capacity=CAPACITY, authorization_bytes=0):
    return greeting + struct.pack("<IIQ", capacity, authorization_bytes, 0)


@contextlib.contextmanager
def raw_client(server, first_bytes):
    """Gives the socket, and the files that the server sent."""
    with socket.socket(socket.AF_UNIX) as link:
        link.settimeout(PATIENCE)
        link.connect(server.address.removeprefix("unix:"))
        link.sendall(first_bytes)
        files = socket.recv_fds(link, 1, 1)[1]
        try:
            yield link, files
        finally:
            for file in files:
                os.close(file)


def test_other_layouts_and_sizes_are_declined(local):
    server = local()
    for first_bytes in (
        hello(b"RFLXSHM\x02"),
        *(hello(capacity=capacity) for capacity in (0, 4097, 1 << 30)),
        hello(authorization_bytes=1 << 20),
    ):
        with raw_client(server, first_bytes) as (_, files):
            assert files == []


def test_a_client_that_scribbles_or_truncates_harms_only_itself(local):
    server = local()
    request = v1.EvaluateStepRequest(
        model="m", sessions=["vandal"], resets=[True], inputs=[v1.Tensor(values=X[0])]
    ).SerializeToString()
    stop, dice = threading.Event(), np.random.default_rng(0)

    def scribble(link, memory):
        number = 0
        while not stop.is_set():
            number += 1
            memory[MESSAGE : MESSAGE + len(request)] = request
            struct.pack_into("<II", memory, LABEL, number, len(request))
            link.send(b"!")
            for at in dice.integers(len(request), size=4):
                memory[MESSAGE + at] = memory[MAILBOX + at] = dice.integers(256)
        # The size goes first, or the server could take the number with a harmless one.
        struct.pack_into("<I", memory, LABEL + 4, CAPACITY + 1)
        struct.pack_into("<I", memory, LABEL, number + 1)
        with contextlib.suppress(ConnectionError):
            link.send(b"!")
            while link.recv(4096):  # Until the server has ended the call.
                pass

    with (
        raw_client(server, hello()) as (link, (file,)),
        mmap.mmap(file, 2 * MAILBOX) as memory,
        ThreadPoolExecutor() as pool,
        robot_on("cpp", server.address) as robot,
    ):
        assert not any(memory[MAILBOX + MESSAGE :]), "it starts out blank"
        for size in 0, 1 << 30:
            with pytest.raises(PermissionError):
                os.ftruncate(file, size)
        vandal = pool.submit(scribble, link, memory)
        try:
            rows = observations(2000, 22)
            assert_array_equal(play(robot, rows), episode_on(server, rows))
        finally:
            stop.set()
        vandal.result()
    wait_for("the memory to be freed", lambda: server.metric(SHARED_BYTES) == 0)
