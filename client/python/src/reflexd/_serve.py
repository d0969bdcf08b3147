"""A private server that lives as long as a `with` block."""

import atexit
import collections
import contextlib
import importlib
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from reflexd._blocking import Client
from reflexd._endpoint import FilePath
from reflexd._errors import ServerError
from reflexd._model_files import converted

_LOGGER = logging.getLogger("reflexd.server")
_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "error": logging.ERROR}


class _Log:
    """Reads the server's output on a thread, and passes it on to `logging`."""

    def __init__(self, lines: IO[str]) -> None:
        self._ready = False
        self._settled = threading.Event()
        self._complaints: collections.deque[str] = collections.deque(maxlen=20)
        self._thread = threading.Thread(
            target=self._read, args=(lines,), name="reflexd-log", daemon=True
        )
        self._thread.start()

    def _read(self, lines: IO[str]) -> None:
        try:
            for line in lines:
                self._take(line.rstrip())
        finally:
            lines.close()
            self._settled.set()

    def _take(self, line: str) -> None:
        try:
            entry = dict(json.loads(line))
        except (TypeError, ValueError):
            # A wrong flag is reported in plain text, as is a crash.
            entry = {"event": "failed", "error": line.removeprefix("reflexd: ")}
        if entry.get("event") == "failed":
            self._complaints.append(entry["error"])
            if not self._ready:
                return  # The exception will say it.
        _LOGGER.log(_LEVELS.get(entry.get("level", ""), logging.WARNING), "%s", line)
        if entry.get("event") == "ready":
            self._ready = True
            self._settled.set()

    def await_ready(self) -> bool:
        """Returns False if the server ends instead."""
        self._settled.wait()
        return self._ready

    def await_end(self) -> str:
        """Returns what the server said of its failure, if anything."""
        self._thread.join()
        return "\n".join(self._complaints)


def _installed_server() -> Path:
    try:
        return Path(importlib.import_module("reflexd_server").BIN, "reflexd")
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            "reflexd.serve needs the server's wheel: run `pip install reflexd-server "
            "--no-index --find-links build` where `./dev package` has made it, or "
            "name a reflexd of your own with program=",
            name="reflexd_server",
        ) from None


def _private_folder() -> str:
    # A socket's path has at most 107 bytes, and gRPC reads it as a URI.
    usable = re.fullmatch(r"[\w./-]{1,70}", tempfile.gettempdir(), re.ASCII)
    return tempfile.mkdtemp(prefix="reflexd-", dir=None if usable else "/tmp")


def _environment() -> dict[str, str]:
    """Leaves out the settings of another server, such as its store and its ports."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("REFLEXD_") or name == "REFLEXD_CUDA_MODULE"
    }


class _Server:
    """A reflexd on a socket in a private folder, run by the script _keeper.py."""

    def __init__(self, command: Sequence[str]) -> None:
        self._owner = os.getpid()
        self._folder = _private_folder()
        self.socket = f"{self._folder}/socket"
        script = Path(__file__).with_name("_keeper.py")
        keeper = [sys.executable, "-I", "-S", str(script), str(self._owner)]
        # The log must tell when the server is ready, so `logging` does the filtering.
        flags = [f"--unix-socket={self.socket}", "--log-level=info"]
        try:
            self._keeper = subprocess.Popen(
                [*keeper, self._folder, *command, *flags],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                env=_environment(),
                # Ctrl-C is for the program, which may catch it and go on.
                start_new_session=True,
            )
        except BaseException:
            os.rmdir(self._folder)
            raise
        assert self._keeper.stdout is not None
        self.log = _Log(self._keeper.stdout)

    def stop(self) -> bool:
        """Returns whether the server ended cleanly."""
        if os.getpid() != self._owner:
            return True  # A forked copy of the program leaves it to the original.
        self._keeper.terminate()
        self._keeper.wait()
        self.log.await_end()
        shutil.rmtree(self._folder, ignore_errors=True)  # The keeper may be killed.
        return self._keeper.returncode == 0

    def failure(self) -> ServerError:
        status = self._keeper.wait()
        return ServerError(
            self.log.await_end() or f"reflexd ended with status {status}"
        )


def _model_flags(models: Mapping[str, FilePath | bytes], folder: str) -> list[str]:
    """Writes the models that are not yet files that the server reads into `folder`."""
    flags = []
    for number, (name, model) in enumerate(models.items()):
        if "=" in name:
            raise ValueError(f"the model name {name!r} may not contain '='")
        file = model if isinstance(model, bytes) else converted(Path(model)) or model
        if isinstance(file, bytes):
            data, file = file, Path(folder, str(number))
            file.write_bytes(data)
        flags.append(f"--model={name}={os.fspath(file)}")
    return flags


@contextlib.contextmanager
def serve(
    models: Mapping[str, FilePath | bytes] | None = None,
    *,
    data_dir: FilePath | None = None,
    flags: Sequence[str] = (),
    program: FilePath | None = None,
) -> Iterator[Client]:
    """Starts a server that only this user can reach, and yields a client of it.

    The server ends with the `with` block, or with this process however that ends.
    Its log goes to the logger "reflexd.server".

    Args:
        models: The file to serve under each name, or its bytes. A PyTorch policy or
            checkpoint is converted first, as by `reflexd.convert`.
        data_dir: Where models and sessions outlive the server. Default: nowhere.
        flags: More of reflexd's flags, such as ["--device=cpu"].
        program: The reflexd to run. Default: that of the wheel reflexd-server.

    Raises:
        ConversionError: A file could not be converted.
        ServerError: The server could not start, or could not stop cleanly.
    """
    if isinstance(flags, str):
        raise TypeError(f"flags must be a list of words, such as {flags.split()}")
    command = [
        os.fspath(program or _installed_server()),
        "--listen=off",
        "--metrics-listen=off",
        f"--data-dir={'none' if data_dir is None else os.path.abspath(data_dir)}",
    ]
    # The server has read its files by the time that it is ready.
    files = tempfile.TemporaryDirectory(prefix="reflexd-")
    try:
        server = _Server([*command, *_model_flags(models or {}, files.name), *flags])
    except BaseException:
        files.cleanup()
        raise
    # Once the interpreter is shutting down, the log's thread could not be joined.
    atexit.register(server.stop)
    try:
        with files:
            is_ready = server.log.await_ready()
        if is_ready:
            with Client(f"unix:{server.socket}") as client:
                yield client
        else:
            raise server.failure()
    finally:
        atexit.unregister(server.stop)
        clean = server.stop()
    if not clean:
        raise server.failure()
