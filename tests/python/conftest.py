"""Fixtures for the tests that drive the real programs."""

import contextlib
import os
import signal
import tempfile
import threading

import pytest

import reflexd
from client_support import clients
from database import running_database
from harness import Server


def pytest_configure():
    # A developer's own settings must not reach the servers and clients under test.
    kept = ("REFLEXD_BIN", "REFLEXD_CORPUS")
    for name in list(os.environ):
        if name.startswith(("REFLEXD_", "REFLEXCTL_")) and name not in kept:
            del os.environ[name]


def _starter(tmp_path_factory):
    def finish(server):
        # The exit status tells of a crash, or of what a sanitizer found.
        if server.process is not None:
            server.stop(signal.SIGINT)

    with contextlib.ExitStack() as stack:
        preparing = threading.Lock()  # Tests start several at once.

        def start(*flags, env=None):
            with preparing:
                server = Server(tmp_path_factory.mktemp("reflexd"), flags, env)
            stack.callback(finish, server)
            return server.start()

        yield start


@pytest.fixture
def serve(tmp_path_factory):
    """serve(*flags, env=None) starts a harness.Server that ends with the test."""
    yield from _starter(tmp_path_factory)


@pytest.fixture(scope="module")
def serve_module(tmp_path_factory):
    """The same, for a server that a module's tests share."""
    yield from _starter(tmp_path_factory)


@pytest.fixture(scope="module")
def server(serve_module):
    """One without models. A module that needs another overrides this."""
    return serve_module()


@pytest.fixture
def client(server):
    with reflexd.Client(server.address) as client:
        yield client


@pytest.fixture(scope="module")
def unix_socket():
    """A path for one, since those of tmp_path can be too long."""
    with tempfile.TemporaryDirectory() as folder:
        yield f"{folder}/socket"


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request):
    """reflexd.Client, and then reflexd.AsyncClient behind the same interface."""
    with clients(request.param) as make:
        yield make


@pytest.fixture(scope="session")
def database():
    """A database.Database. Tests make databases of their own in it."""
    with running_database() as server:
        yield server
