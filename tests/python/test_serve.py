"""reflexd.serve: a private server that leaves nothing behind."""

import functools
import os
import signal
import stat
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

import reflexd
from harness import CARTPOLE, QUADROTOR, program, run, wait_for

# It starts the server from a thread that ends, and forks a worker that outlives it.
PARENT = """
import os, sys, threading, reflexd
block, clients = reflexd.serve({"cart": sys.argv[2]}, program=sys.argv[1]), []
thread = threading.Thread(target=lambda: clients.append(block.__enter__()))
thread.start()
thread.join()
while os.path.exists(f"/proc/self/task/{thread.native_id}"):
    pass
print(clients[0].session("cart", timeout=60).step([0, 0.05]).shape, flush=True)
os.fork()
sys.stdin.read()
os._exit(0)
"""


@pytest.fixture
def folder(monkeypatch, tmp_path_factory):
    """The working and the temporary directory, with a path that fits a socket."""
    tmp_path_factory.getbasetemp()  # Or pytest might put its own files there.
    with tempfile.TemporaryDirectory(dir="/tmp") as path:
        monkeypatch.setenv("TMPDIR", path)
        monkeypatch.setattr(tempfile, "tempdir", path)
        monkeypatch.chdir(path)
        yield Path(path)


@pytest.fixture
def private(folder):
    return functools.partial(reflexd.serve, program=program("reflexd"))


def processes(folder):
    """The first word of each process whose socket is in the folder, by its id."""
    found = {}
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            command = file.read_text(errors="replace")
        except OSError:
            continue
        if f"--unix-socket={folder}/" in command:
            found[int(file.parent.name)] = Path(command.partition("\0")[0]).name
    return found


def server_id(folder):
    (pid,) = (pid for pid, name in processes(folder).items() if name == "reflexd")
    return pid


def leftovers(folder):
    return [*folder.iterdir(), *processes(folder)]


def test_it_serves_privately_and_keeps_nothing(private, folder, monkeypatch, serve):
    with reflexd.Client(serve("--model", f"cart={CARTPOLE}").address) as ordinary:
        expected = ordinary.session("cart", timeout=60).step([0, 0.05])
    # Settings that are meant for another server.
    monkeypatch.setenv("REFLEXD_HEALTH_LISTEN", "127.0.0.1:0")
    monkeypatch.setenv("REFLEXD_TOKENS", "missing")
    monkeypatch.setenv("REFLEXD_DATA_DIR", "elsewhere")
    with private(models={"cart": CARTPOLE}) as client, private() as second:
        assert client.session("cart", timeout=60).step([0, 0.05]) == expected
        assert not second.models.list()
        modes = [stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()]
        assert modes == [0o700, 0o700]
        listening = run("ss", "--listening", "--tcp", "--udp", "--processes").stdout
        assert len(processes(folder)) == 4
        assert not [pid for pid in processes(folder) if f"pid={pid}," in listening]
    assert not leftovers(folder)


def test_a_directory_keeps_models_and_sessions(private, folder):
    # To the server's own flag, this name means no directory.
    with private(data_dir="none") as client:
        client.models.upload("hover", QUADROTOR)
        robot = client.session("hover", "robot", timeout=60)
        robot.step([0.1] * 22)
    with private(data_dir="none") as client:
        assert [model.sessions for model in client.models.list()] == [1]
    assert leftovers(folder) == [folder / "none"]


def test_a_bad_model_raises_the_servers_message(private, folder, tmp_path):
    bad = tmp_path / "walk.onnx"
    bad.write_text("not a model")
    with pytest.raises(reflexd.ServerError) as raised, private({"walk": bad}):
        pass
    flags = ("--listen=127.0.0.1:0", "--metrics-listen=off", "--data-dir=none")
    direct = run(program("reflexd"), *flags, f"--model=walk={bad}", check=False)
    assert str(bad) in str(raised.value)
    assert f'"error":"{raised.value}"' in direct.stderr
    assert not leftovers(folder)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"flags": ["--threads=many"]}, "^--threads: 'many' is not a whole number"),
        ({"flags": ["--version"]}, r"^reflexd \d"),
        ({"models": {"walk": "missing.onnx"}}, "missing.onnx"),
        ({"program": "/missing/reflexd"}, "^cannot run /missing/reflexd: No such file"),
    ],
)
def test_other_failures_to_start(private, folder, arguments, message):
    with pytest.raises(reflexd.ServerError, match=message), private(**arguments):
        pass
    assert not leftovers(folder)


def test_without_the_wheel_it_names_the_pip_command(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "reflexd_server", None)
    with pytest.raises(ImportError, match="pip install reflexd-server"):
        reflexd.serve().__enter__()
    assert not leftovers(folder)


def test_an_exception_in_the_block_ends_the_server(private, folder):
    with pytest.raises(KeyboardInterrupt), private(flags=["--log-level=error"]):
        raise KeyboardInterrupt
    assert not leftovers(folder)
    assert "reflexd-log" not in [thread.name for thread in threading.enumerate()]


def test_a_crash_of_the_server_is_reported(private, folder):
    with pytest.raises(reflexd.ServerError, match="status 137"), private():
        os.kill(server_id(folder), signal.SIGKILL)
    assert not leftovers(folder)


def test_a_temporary_directory_too_deep_for_a_socket(private, folder, monkeypatch):
    deep = folder / ("deep" * 30)
    deep.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    with private() as client:
        assert not client.models.list()


def test_a_program_may_end_without_leaving_the_block(folder):
    script = (
        "import sys, reflexd; block = reflexd.serve(program=sys.argv[1]); "
        "print(len(block.__enter__().models.list()))"
    )
    result = run(sys.executable, "-c", script, program("reflexd"))
    assert (result.stdout, result.stderr) == ("0\n", "")
    assert not leftovers(folder)


@pytest.mark.parametrize("keeper_too", [False, True])
def test_the_server_ends_with_a_killed_parent(folder, keeper_too):
    with subprocess.Popen(
        [sys.executable, "-c", PARENT, program("reflexd"), CARTPOLE],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as parent:
        assert parent.stdout.readline() == "(1,)\n"
        if keeper_too:
            (keeper,) = processes(folder).keys() - {server_id(folder)}
            os.kill(keeper, signal.SIGKILL)
        parent.kill()
        wait_for("the server to end", lambda: not processes(folder))
        assert keeper_too or not leftovers(folder)
