"""How the Python client connects and proves who it is."""

import contextlib
import os

import numpy as np
import pytest

import reflexd
from harness import CARTPOLE, PATIENCE, run, tool, wait_for

FLAGS = ("--model", f"cart={CARTPOLE}")
ROBOT, OPERATOR, RENEWED = (letter * 20 for letter in "ron")


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """Self-signed certificates for 127.0.0.1, as NAME.crt and NAME.key."""
    folder = tmp_path_factory.mktemp("keys")
    for name in ("server", "robot", "stranger"):
        run(
            tool("openssl"),
            *("req", "-x509", "-nodes", "-newkey", "ec"),
            *("-pkeyopt", "ec_paramgen_curve:P-256"),
            *f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1".split(),
            *("-keyout", folder / f"{name}.key", "-out", folder / f"{name}.crt"),
        )
    return folder


def tls_flags(keys):
    return ("--tls-cert", keys / "server.crt", "--tls-key", keys / "server.key")


def step(client):
    session = client.session("cart", timeout=PATIENCE)
    session.wait_ready()
    assert session.step([0, 0.05]).shape == (1,)


def test_tls(connect, serve, keys, monkeypatch):
    address = serve(*FLAGS, *tls_flags(keys)).address
    step(connect(address, tls_ca=keys / "server.crt"))
    for wrong in ({}, {"tls": True}, {"tls_ca": keys / "stranger.crt"}):
        with pytest.raises(reflexd.UnavailableError):
            connect(address, retry_for=0, **wrong).models.list()
    monkeypatch.setenv("SSL_CERT_FILE", str(keys / "server.crt"))
    step(connect(address, tls=True))


def test_mutual_tls_from_the_environment(
    connect, serve, keys, tmp_path_factory, monkeypatch
):
    socket = tmp_path_factory.mktemp("s") / "s"
    mutual = ("--tls-client-ca", keys / "robot.crt", "--unix-socket", socket)
    server = serve(*FLAGS, *tls_flags(keys), *mutual)
    monkeypatch.setenv("REFLEXD_SERVER", server.address)
    monkeypatch.setenv("REFLEXD_CLIENT_TLS_CA", str(keys / "server.crt"))
    with pytest.raises(reflexd.UnavailableError):
        connect(retry_for=0).evaluate("cart", [[0, 0]])
    monkeypatch.setenv("REFLEXD_CLIENT_TLS_CERT", str(keys / "robot.crt"))
    monkeypatch.setenv("REFLEXD_CLIENT_TLS_KEY", str(keys / "robot.key"))
    step(connect())
    step(connect(f"unix:{socket}"))


@pytest.fixture
def tokens(tmp_path):
    path = tmp_path / "tokens"
    path.write_text(f"arm robot {ROBOT}\nops operator {OPERATOR}\n")
    return path


def test_tokens(connect, serve, tokens, monkeypatch):
    address = serve(*FLAGS, "--tokens", tokens).address
    for token in (None, RENEWED):
        client = connect(address, token=token)
        session = client.session("cart", timeout=PATIENCE)
        for _ in range(20):  # The refusal races with sending the step.
            with pytest.raises(reflexd.UnauthenticatedError):
                session.step([0, 0])
    monkeypatch.setenv("REFLEXD_TOKEN", ROBOT)
    step(robot := connect(address))
    for _ in range(5):
        with pytest.raises(reflexd.PermissionDeniedError):
            robot.models.upload("cart", bytes(4 << 20))
    for _ in range(30):
        with pytest.raises(reflexd.PermissionDeniedError):
            robot.training.upload_dataset({"x": np.zeros(1 << 20, np.float32)})
    assert connect(address, token=OPERATOR).models.upload("cart", CARTPOLE).version == 2


def test_a_session_outlives_its_token(connect, serve, tokens, tmp_path):
    server = serve(*FLAGS, "--tokens", tokens)
    own = tmp_path / "token"
    own.write_text(f"\ufeff{ROBOT}\r\n")
    session = connect(server.address, token_file=own).session("cart", timeout=PATIENCE)
    session.step([0, 0.05])

    own.write_text(RENEWED)
    (tmp_path / "next").write_text(f"arm robot {RENEWED}\n")
    os.replace(tmp_path / "next", tokens)
    renewed = connect(server.address, token=RENEWED)

    def evaluate():
        with contextlib.suppress(reflexd.UnauthenticatedError):
            return renewed.evaluate("cart", [[[0, 0.05]]] * 3).ravel().tolist()

    expected = wait_for("the new token to work", evaluate)
    assert session.step([0, 0.05]) == expected[1]
    own.unlink()  # The last one that was read still holds.
    server.restart()
    assert session.step([0, 0.05]) == expected[2]


def test_bad_settings_are_refused_without_showing_a_secret(keys, tokens):
    for settings, text in [
        ({"server": "localhost"}, "HOST:PORT"),
        ({"server": "http://localhost:50051"}, "HOST:PORT"),
        ({"token": f"Bearer {ROBOT}"}, "just the token"),
        ({"token": ""}, "just the token"),
        ({"token_file": tokens}, "just the token"),
        ({"token": ROBOT, "token_file": tokens}, "not both"),
        ({"tls_cert": keys / "robot.crt"}, "tls_key"),
        ({"tls_ca": keys / "robot.key"}, "no certificate"),
    ]:
        with pytest.raises(ValueError, match=text) as refusal:
            reflexd.Client(**settings)
        assert ROBOT not in str(refusal.value)
