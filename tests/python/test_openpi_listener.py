"""Who may use --websocket-listen, and how it starts and stops."""

import shutil
import signal
import socket
import ssl

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from authority import Authority
from harness import PATIENCE, http_status, program, run, wait_for
from openpi_support import Policy, ask, raw, url
from small_policies import policy

ONES = {"input": np.ones(3)}
TOKEN = "the-token-of-a-robot"
QUIET = ("--metrics-listen=off", "--data-dir=none", "--listen=127.0.0.1:0")


@pytest.fixture
def start(serve, tmp_path):
    (tmp_path / "sum.json").write_bytes(policy(recurrent=True))
    return lambda *flags: serve(
        "--websocket-listen=127.0.0.1:0", f"--model=sum={tmp_path}/sum.json", *flags
    )


def status_of(address, **options):
    try:
        raw(address, **options).close()
    except InvalidStatus as error:
        return error.response.status_code
    return 101


def test_tokens_admit_and_can_be_withdrawn(start, tmp_path):
    tokens = tmp_path / "tokens"
    tokens.write_text(f"arm robot {TOKEN}\n")
    server = start(f"--tokens={tokens}")
    for header in None, "Api-Key ", f"Api-Key {TOKEN}x", TOKEN:
        headers = {"Authorization": header} if header else {}
        assert status_of(url(server), additional_headers=headers) == 401
    bearer = {"Authorization": f"Bearer {TOKEN}"}
    assert status_of(url(server), additional_headers=bearer) == 101
    assert http_status(url(server, "healthz", "http")) == (200, "OK\n")

    robot = Policy(url(server), api_key=TOKEN)
    assert robot.infer(ONES)["actions"][0, 0] == 1
    tokens.write_text("# Nobody.\n")
    wait_for("the new tokens", lambda: server.events("reloaded"))
    with pytest.raises(RuntimeError, match="UNAUTHENTICATED"):
        robot.infer(ONES)
    sessions = 'reflexd_sessions_open{model="sum"}'
    wait_for("its session to close", lambda: server.metric(sessions) == 0)
    assert TOKEN not in server.log


def test_it_does_not_listen_beyond_loopback_for_anyone():
    done = run(program("reflexd"), *QUIET, "--websocket-listen=0.0.0.0:0", check=False)
    assert done.returncode == 1 and "--websocket-listen is beyond" in done.stderr


def test_web_pages_are_refused(start):
    server = start()
    address = server.ready["websocket_listen"]
    host, port = address.split(":")
    for origin in "https://pages.example", "null", f"http://{host}:1":
        assert status_of(url(server), origin=origin) == 403
    assert status_of(url(server), origin=f"http://{address}") == 101
    # A page whose own name has been pointed at the server.
    with socket.create_connection((host, port)) as link:
        name = f"pages.example:{port}"
        assert status_of(f"ws://{name}", origin=f"http://{name}", sock=link) == 403


def test_other_http_gets_an_answer(start):
    server = start()
    assert http_status(url(server, "sum", "http"))[0] == 426
    for request in b"\x16\x03\x01\r\n\r\n", b"GET /" + b"a" * (16 * 1024 - 5):
        address = tuple(server.ready["websocket_listen"].split(":"))
        with socket.create_connection(address, PATIENCE) as link:
            link.sendall(request)
            assert link.makefile("rb").readline() == b"HTTP/1.1 400 Bad Request\r\n"


def test_tls_with_certificates_that_are_renewed(start, tmp_path, monkeypatch):
    first, second = Authority(tmp_path, "first"), Authority(tmp_path, "second")
    cert, key = first.issue("server")
    server = start(f"--tls-cert={cert}", f"--tls-key={key}")
    address = url(server, scheme="wss")
    monkeypatch.setenv("SSL_CERT_FILE", str(first.cert))
    robot = Policy(address)
    large = ONES | {"unused": np.zeros(1 << 20, np.uint8)}
    assert robot.infer(large)["actions"][0, 0] == 1
    with pytest.raises((WebSocketException, OSError, EOFError)):
        raw(url(server))

    second.issue("server")
    wait_for("the new certificate", lambda: server.events("reloaded"))
    with pytest.raises(ssl.SSLCertVerificationError):
        Policy(address)
    monkeypatch.setenv("SSL_CERT_FILE", str(second.cert))
    assert Policy(address).infer(ONES)["actions"][0, 0] == 1
    assert robot.infer(ONES)["actions"][0, 0] == 2


def test_client_certificates(start, tmp_path):
    ours, theirs = Authority(tmp_path, "ours"), Authority(tmp_path, "theirs")
    cert, key = ours.issue("server")
    server = start(
        f"--tls-cert={cert}", f"--tls-key={key}", f"--tls-client-ca={ours.cert}"
    )

    def connect(files):
        context = ssl.create_default_context(cafile=ours.cert)
        if files:
            context.load_cert_chain(*files)
        return raw(url(server, scheme="wss"), ssl=context)

    for files in None, theirs.issue("stranger"):
        with pytest.raises((WebSocketException, OSError, EOFError)):
            connect(files)
    with connect(ours.issue("robot")) as robot:
        assert ask(robot, ONES)["actions"][0, 0] == 1


def test_the_limit_on_connections_holds(start):
    server = start("--max-connections=2")
    with raw(url(server)) as first, raw(url(server)):
        assert status_of(url(server)) == 503
        assert ask(first, ONES)["actions"][0, 0] == 1
    wait_for("room", lambda: status_of(url(server)) == 101)


def test_it_drains_and_then_tells_its_robots(start):
    server = start("--drain=10m")
    address = tuple(server.ready["websocket_listen"].split(":"))
    with raw(url(server)) as robot, socket.create_connection(address) as stuck:
        stuck.sendall(b"GET / HT")
        server.process.send_signal(signal.SIGTERM)
        health = url(server, "healthz", "http")
        wait_for("the drain", lambda: http_status(health)[0] == 503)
        assert ask(robot, ONES)["actions"][0, 0] == 1
        server.stop()
        # A server that is starved of time may close before it has said why.
        with pytest.raises(ConnectionClosed):
            assert robot.recv(PATIENCE).startswith("UNAVAILABLE")
            robot.recv(PATIENCE)
    assert server.events("sessions_saved")[0]["sessions"] == 0


def test_a_missing_module_is_named(tmp_path):
    (tmp_path / "bin").mkdir()
    alone = shutil.copy(program("reflexd"), tmp_path / "bin")
    done = run(alone, *QUIET, "--websocket-listen=127.0.0.1:0", check=False)
    assert done.returncode == 1
    assert f"{tmp_path}/lib/libreflexd_websocket.so'; ./dev build" in done.stderr
