"""reflexctl's connection flags, and so those of the C++ client under it."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import reflexd
from authority import Authority
from client_support import Relay
from harness import CARTPOLE, reflexctl
from reflexd.v1 import models_pb2

OPERATOR, ROBOT, WRONG = (
    "operator-secret-0123",
    "robot-secret-0123456",
    "wrong-secret-0123456",
)
BENCH = ("bench", "m", "--warmup=0", "--duration=0.1", "--streams=2", "--timeout=1m")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Tokens, and NAME.crt with NAME.key from the authority NAME-ca.crt."""
    folder = tmp_path_factory.mktemp("credentials")
    for name in "server", "client", "stranger":
        Authority(folder, f"{name}-ca").issue(name, "IP:127.0.0.1")
    (folder / "tokens").write_text(f"ops operator {OPERATOR}\nr2 robot {ROBOT}\n")
    (folder / "operator").write_text(f"\ufeff{OPERATOR}\r\n")
    (folder / "empty").touch()
    return folder


@pytest.fixture(autouse=True)
def _among_the_files(files, monkeypatch):
    monkeypatch.chdir(files)


def refusal(*arguments, env=None):
    result = reflexctl(*arguments, env=env, check=False)
    assert result.returncode in (1, 2)
    assert "secret" not in result.stdout + result.stderr
    (line,) = result.stderr.splitlines()
    return line


def test_tokens(serve):
    server = serve("--tokens=tokens", f"--model=m={CARTPOLE}")
    at = f"--server={server.address}"
    reflexctl(*BENCH, "--token-file=operator", at, env={"REFLEXD_TOKEN": WRONG})
    reflexctl(*BENCH, "--unary", at, env={"REFLEXD_TOKEN_FILE": "operator"})
    robot = {"REFLEXD_TOKEN": ROBOT, "REFLEXD_SERVER": server.address}
    reflexctl("step", "m", "--reset", "0,0", env=robot)
    assert "PERMISSION_DENIED" in refusal("upload", "m", CARTPOLE, env=robot)
    assert "needs a token; give --token-file" in refusal(at, "models")
    assert "not accept the token" in refusal(at, "models", env={"REFLEXD_TOKEN": WRONG})
    for file in "tokens", "empty":
        assert "give the token alone" in refusal(at, "models", "--token-file", file)
    assert "No such file" in refusal(at, "models", "--token-file=missing")
    assert "--token-file" in refusal(at, "models", "--token", OPERATOR)


def test_tls(serve):
    tls = ("--tls-cert=server.crt", "--tls-key=server.key", f"--model=m={CARTPOLE}")
    plain, secure, mutual = (
        f"--server={serve(*flags).address}"
        for flags in ((), tls, (*tls, "--tls-client-ca=client-ca.crt"))
    )
    trust = "--tls-ca=server-ca.crt"
    reflexctl(*BENCH, secure, trust)
    env = {"CA": "server-ca.crt", "CERT": "client.crt", "KEY": "client.key"}
    reflexctl(
        *BENCH, mutual, env={f"REFLEXD_CLIENT_TLS_{k}": v for k, v in env.items()}
    )

    for flags, words in [
        ((secure,), "if it uses TLS, give --tls-ca"),
        ((plain, trust), "does not speak TLS"),
        ((secure, "--tls"), "authority"),
        ((secure, "--tls-ca=stranger-ca.crt"), "authority"),
        ((secure.replace("127.0.0.1", "localhost"), trust), "for another name"),
        ((mutual, trust), "give --tls-cert and --tls-key"),
        (
            (mutual, trust, "--tls-cert=stranger.crt", "--tls-key=stranger.key"),
            "trusts",
        ),
        ((mutual, trust, "--tls-cert=client.crt", "--tls-key=stranger.key"), "belong"),
        ((mutual, trust, "--tls-cert=client.crt"), "needs both"),
        ((secure, "--tls-ca=server.key"), "has no CERTIFICATE"),
    ]:
        assert words in refusal("models", "--timeout=1m", *flags), flags


def test_a_job_is_not_published_again_when_the_reply_is_lost(serve):
    server = serve(f"--model=m={CARTPOLE}")
    with (
        reflexd.Client(server.address) as client,
        contextlib.closing(Relay(server.address)) as relay,
    ):
        job = client.training.start("m", window=4)
        relay.lose_replies_to.append("PublishJob")
        at = f"--server={relay.address}"
        assert "version 2" in reflexctl(at, "job", "publish", job.id).stdout
        assert not relay.lose_replies_to
        assert len(client.training.get(job).published) == 1


def test_calls_about_sessions_carry_a_routing_key():
    seen = []

    class Recorder(grpc.GenericRpcHandler):
        def service(self, call):
            method = call.method.rpartition("/")[2]
            seen.append((method, dict(call.invocation_metadata).get("reflex-session")))
            model = models_pb2.GetModelResponse(model={"inputs": [{"shape": [1]}]})
            reply = model.SerializeToString() if method == "GetModel" else b""
            return grpc.stream_stream_rpc_method_handler(
                lambda requests, _: (reply for _ in requests)
            )

    def calls(*arguments):
        seen.clear()
        reflexctl(f"--server=127.0.0.1:{port}", "--json", *arguments)
        return seen

    server = grpc.server(ThreadPoolExecutor(4), [Recorder()])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        assert calls("step", "m", "-s", "é/ %", "-s", "b", "0,0") == [
            ("EvaluateStep", "%C3%A9%2F%20%25")
        ]
        assert [key for _, key in calls("close", "m", "a", "b")] == ["a", "b"]
        assert calls("close", "m", "b", "--routing-key=a") == [("CloseSessions", "a")]
        assert calls("sessions", "m", "--routing-key=a") == [("ListSessions", "a")]
        bench = calls(*BENCH)
        stepped, closed = (
            {key for method, key in bench if method == name}
            for name in ("StreamSteps", "CloseSessions")
        )
        assert len(stepped) == 2 and stepped == closed
    finally:
        server.stop(None)
