"""Where a server keeps its data by default, where it listens, and how it stops."""

import queue
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from database import Database
from harness import CARTPOLE, PATIENCE, Server, program, run, wait_for
from reflexd import v1

Serve = Callable[..., Server]
Code = grpc.StatusCode
CART = f"--model=cart={CARTPOLE}"
OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1)]
STEP = v1.EvaluateStepRequest(
    model="cart", sessions=["s"], steps=[0], inputs=[v1.Tensor(values=[0, 0.05])]
)


class PlainServer(Server):
    """Runs in its folder, and gets no --data-dir from the harness."""

    def command(self) -> list[str]:
        words = [w for w in super().command() if w != f"--data-dir={self.data_dir}"]
        return ["env", "-C", str(self.data_dir.parent), *words]


@pytest.mark.parametrize(
    ("flags", "kept"),
    [([], True), (["--data-dir="], True), (["--data-dir=none"], False)],
)
def test_an_upload_outlives_a_crash_unless_told_otherwise(
    tmp_path: Path, flags: list[str], kept: bool
) -> None:
    server = PlainServer(tmp_path, flags).start()
    try:
        server.ctl("upload", "cart", CARTPOLE)
        server.kill()
        assert ("cart" in server.start().ctl("models").stdout) == kept
    finally:
        server.kill()
    made = {path.name for path in tmp_path.iterdir()} - {"log"}
    assert made == ({"reflexd-data"} if kept else set())


def test_a_second_server_in_one_folder_is_told_of_the_flag(
    serve: Serve, tmp_path: Path
) -> None:
    serve(f"--data-dir={tmp_path / 'reflexd-data'}")
    flags = ("--listen=127.0.0.1:0", "--metrics-listen=off", "--model=late=/dev/null")
    second = run(program("reflexd"), *flags, cwd=tmp_path, check=False)
    assert second.returncode == 1
    assert "--data-dir none" in second.stderr


def test_a_shared_store_requires_numbered_steps_and_makes_no_directory(
    database: Database, tmp_path: Path
) -> None:
    flags = [CART, "--store", database.create(), "--require-steps=false"]
    server = PlainServer(tmp_path, flags).start()
    unnumbered = v1.EvaluateStepRequest(
        model="cart", sessions=["s"], inputs=STEP.inputs
    )
    try:
        with server.inference() as stub:
            stub.EvaluateStep(STEP)
            with pytest.raises(grpc.RpcError, match="numbered"):
                stub.EvaluateStep(unnumbered)
    finally:
        server.kill()
    assert [path.name for path in tmp_path.iterdir()] == ["log"]


def test_listen_off_serves_on_the_unix_socket_alone(
    serve: Serve, tmp_path: Path
) -> None:
    path = tmp_path / "s"
    server = serve(
        CART, "--listen=off", "--metrics-listen=off", f"--unix-socket={path}"
    )
    with server.inference() as stub:
        assert stub.EvaluateStep(STEP).outputs
    process = Path(f"/proc/{server.process.pid}")
    files = {file.resolve().name for file in (process / "fd").iterdir()}
    for table in (process / "net").glob("tcp*"):
        inodes = [line.split()[9] for line in table.read_text().splitlines()[1:]]
        assert not files & {f"socket:[{inode}]" for inode in inodes}
    server.stop(signal.SIGINT)
    assert not path.exists()

    alone = run(program("reflexd"), "--listen=off", cwd=tmp_path, check=False)
    assert alone.returncode == 2
    assert "--unix-socket" in alone.stderr


def test_calls_across_the_end_of_a_drain_are_answered_or_unavailable(
    serve: Serve,
) -> None:
    server = serve(CART, "--drain=20ms")
    series = 'reflexd_step_retries_total{model="cart"}'

    def call_until_it_is_gone() -> set[grpc.StatusCode]:
        codes = set()
        with grpc.insecure_channel(server.address, OWN_CONNECTION) as channel:
            step = v1.InferenceStub(channel).EvaluateStep
            while server.process is not None:
                calls = [step.future(STEP, timeout=PATIENCE) for _ in range(50)]
                codes |= {call.code() for call in calls}
        return codes

    for _ in range(5):
        with ThreadPoolExecutor(4) as pool:
            callers = [pool.submit(call_until_it_is_gone) for _ in range(4)]
            try:
                wait_for("some calls", lambda: server.metric(series) > 200)
            finally:
                server.stop()
        codes = set().union(*(caller.result() for caller in callers))
        assert codes <= {Code.OK, Code.UNAVAILABLE}
        server.start()


def test_an_idle_stream_is_told_that_the_server_stops(serve: Serve) -> None:
    server = serve(CART)
    requests: queue.Queue[v1.EvaluateStepRequest | None] = queue.Queue()
    requests.put(STEP)
    with server.inference() as stub:
        replies = stub.StreamSteps(iter(requests.get, None))
        assert next(replies).outputs
        server.stop(signal.SIGINT)
        requests.put(None)
        assert replies.code() == Code.UNAVAILABLE
        assert "stopping" in replies.details()
