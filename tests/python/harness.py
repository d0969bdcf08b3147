"""Runs the real programs for tests. conftest.py has the fixtures."""

import contextlib
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import grpc
import pytest

from reflexd import v1

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("REFLEXD_BIN", ROOT / "build/bin")).resolve()
CORPUS = Path(os.environ.get("REFLEXD_CORPUS", ROOT.parent / "shared/corpus")).resolve()

# Recurrent, with 22 inputs and 4 outputs, and with 2 inputs and 1 output.
QUADROTOR = ROOT / "tests/bench/policies/quadrotor.json"
CARTPOLE = ROOT / "examples/cartpole/policy.json"

# Seconds. Only a test that fails waits this long.
PATIENCE = 60


def wait_for(what, condition, timeout=PATIENCE):
    """Returns the first true value of condition()."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"waited {timeout} s for {what}")
        time.sleep(0.02)
    return value


_ports_given = set()


def free_port():
    """A port below the ephemeral range: no connection takes it during a restart."""
    while True:
        port = random.SystemRandom().randrange(15000, 32000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        if port not in _ports_given:
            _ports_given.add(port)
            return port


def program(name):
    """The path of one of the project's programs."""
    if not (BIN / name).exists():
        pytest.fail(f"there is no {BIN / name}: run ./dev build, or set REFLEXD_BIN")
    return BIN / name


def tool(name):
    """The path of an outside program, from .tools or PATH. Skips without it."""
    folders = [ROOT / ".tools/bin", *sorted(ROOT.glob(".tools/*/bin"))]
    path = os.pathsep.join([*map(str, folders), os.environ.get("PATH", "")])
    found = shutil.which(name, path=path)
    if found is None:
        pytest.skip(f"{name} is not installed", allow_module_level=True)
    return Path(found)


def corpus(relative=""):
    """A path in the corpus of real models. Skips without it."""
    if not (CORPUS / relative).exists():
        pytest.skip(f"there is no {CORPUS / relative}", allow_module_level=True)
    return CORPUS / relative


def emulated_gpu():
    """The environment in which --device=cuda finds it. Skips without it."""
    module = next(BIN.parent.rglob("*reflexd_cuda_emulated.so"), None)
    if module is None:
        pytest.skip("the emulated GPU is not built")
    return {"REFLEXD_CUDA_MODULE": str(module)}


def run(*command, check=True, env=None, timeout=PATIENCE * 3, **options):
    """Runs a command to its end, and keeps its output as text. `env` is added."""
    result = subprocess.run(
        [str(word) for word in command],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        timeout=timeout,
        **options,
    )
    if check and result.returncode != 0:
        pytest.fail(
            f"{result.args} ended with {result.returncode}:\n"
            f"{result.stdout}{result.stderr}"
        )
    return result


def http_status(url):
    try:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(url, timeout=PATIENCE) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, ""
    except OSError:
        return None, ""


@contextlib.contextmanager
def background(command, log_path, env=None, quiet=False):
    """Runs a program, and ends it with all that it started."""
    with log_path.open("wb") as log:
        process = subprocess.Popen(
            [str(word) for word in command],
            stdout=log,
            stderr=log,
            env=os.environ | (env or {}),
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        if not quiet:
            print(log_path.read_text(errors="replace")[-4000:])  # Shown on a failure.


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def resident_mebibytes(pid):
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def reflexctl(*arguments, **options):
    return run(program("reflexctl"), *arguments, **options)


class Server:
    """A reflexd that keeps its address, data and log from one start to the next.

    It gets --listen, --metrics-listen, --threads and, unless there is a --store,
    --data-dir, each only if `flags` lacks it.
    """

    def __init__(self, folder, flags, env=None):
        folder.mkdir(parents=True, exist_ok=True)
        self.flags = [str(flag) for flag in flags]
        self.env = env or {}
        self.data_dir = folder / "data"
        self.log_path = folder / "log"
        self.log_path.touch()
        self.address = f"127.0.0.1:{free_port()}"
        self.ready = {}  # The latest "ready" line of the log.
        self.process = None

    def command(self):
        given = {flag.partition("=")[0] for flag in self.flags}
        defaults = {
            "--listen": self.address,
            "--metrics-listen": "127.0.0.1:0",
            "--threads": "2",
        }
        if "--store" not in given:
            defaults["--data-dir"] = str(self.data_dir)
        added = [f"{k}={v}" for k, v in defaults.items() if k not in given]
        return [str(program("reflexd")), *added, *self.flags]

    def start(self):
        """Returns once the server is ready."""
        assert self.process is None, "it is running already"
        earlier = len(self.events("ready"))
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                self.command(), stdout=log, stderr=log, env=os.environ | self.env
            )

        def is_ready():
            if self.process.poll() is not None:
                pytest.fail(f"reflexd ended with {self.wait()}:\n{self.log}")
            return self.events("ready")[earlier:]

        self.ready = wait_for("reflexd to be ready", is_ready)[-1]
        self.address = self.ready["listen"]
        if self.address == "off":
            self.address = f"unix:{self.ready['unix_socket']}"
        return self

    def wait(self):
        """Waits for the server to end, and returns its exit status."""
        process, self.process = self.process, None
        try:
            return process.wait(PATIENCE)
        finally:
            process.kill()
            process.wait()

    def stop(self, how=signal.SIGTERM):
        """Ends it cleanly. SIGTERM waits out --drain, and SIGINT does not."""
        self.process.send_signal(signal.SIGCONT)
        self.process.send_signal(how)
        assert self.wait() == 0, self.log

    def kill(self):
        self.process.kill()
        self.wait()

    def restart(self):
        self.stop(signal.SIGINT)
        return self.start()

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def events(self, name=None):
        """The log's complete JSON lines, or those of one event."""
        lines = self.log.split("\n")[:-1]
        entries = [json.loads(line) for line in lines if line.startswith("{")]
        return [entry for entry in entries if name in (None, entry.get("event"))]

    def ctl(self, *arguments, **options):
        """Runs reflexctl against this server."""
        return reflexctl("--server", self.address, *arguments, **options)

    @contextlib.contextmanager
    def inference(self):
        """Gives a raw stub."""
        with grpc.insecure_channel(self.address) as channel:
            yield v1.InferenceStub(channel)

    def metrics(self):
        """The text of /metrics."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        url = f"http://{self.ready['metrics_listen']}/metrics"
        with direct.open(url, timeout=PATIENCE) as reply:
            return reply.read().decode()

    def metric(self, series):
        """The value of a series, such as 'name{label="x"}', or None."""
        for line in self.metrics().splitlines():
            if line.startswith(series + " "):
                return float(line[len(series) :])
        return None
