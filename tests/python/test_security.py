"""TLS, tokens, roles, listeners and the log of changes, on the real server."""

import json
import queue
import shutil

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from authority import Authority
from harness import CARTPOLE, PATIENCE, free_port, program, run, tool, wait_for
from reflexd import v1

Code = grpc.StatusCode
MODEL = ("--model", f"cart={CARTPOLE}")
SECRETS = {name: f"{name}-0123456789abcdef" for name in ("arm", "leg", "ops")}
TOKENS = (
    f"arm robot {SECRETS['arm']}\n"
    f"leg robot {SECRETS['leg']}\n"
    f"ops operator {SECRETS['ops']}\n"
)
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"


def bearer(name):
    return [("authorization", f"Bearer {SECRETS.get(name, name)}")] if name else []


def step_request(number, **options):
    return v1.EvaluateStepRequest(
        model="cart",
        sessions=["s"],
        steps=[number],
        inputs=[v1.Tensor(values=[0, 0.05])],
        **options,
    )


def code_of(call):
    try:
        call()
    except grpc.RpcError as error:
        return error.code()
    return Code.OK


def code_of_method(channel, path, metadata=()):
    """Sends one empty message to a method of any kind."""
    replies = channel.stream_stream(path)(
        iter([b""]), metadata=metadata, timeout=PATIENCE
    )
    code = code_of(lambda: next(replies, None))
    replies.cancel()
    return code


def health(address):
    with grpc.insecure_channel(address) as channel:
        return channel.unary_unary("/grpc.health.v1.Health/Check")(b"")


def refusal(*flags, env=None):
    """The log of a server that does not start."""
    result = run(
        *(program("reflexd"), "--listen=127.0.0.1:0", "--metrics-listen=off"),
        *("--data-dir=none", *flags),
        check=False,
        env=env,
    )
    assert result.returncode != 0
    return result.stderr


@pytest.fixture
def tokens(tmp_path):
    path = tmp_path / "tokens"
    path.write_text(TOKENS)
    return path


@pytest.fixture
def guarded(serve, tokens):
    server = serve(*MODEL, "--tokens", tokens, "--log-level=debug")
    with grpc.insecure_channel(server.address) as server.channel:
        yield server
    assert not any(secret in server.log for secret in SECRETS.values())


def test_every_method_is_refused_without_its_role(guarded, tmp_path):
    run(
        *(tool("grpcurl"), "-plaintext", "-H", ": ".join(bearer("arm")[0])),
        *("-protoset-out", tmp_path / "set", guarded.address, "describe"),
    )
    files = FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    paths = [
        f"/{file.package}.{service.name}/{method.name}"
        for file in files
        for service in file.service
        for method in service.method
    ]
    # The metrics name every method that the server routes.
    assert len(paths) == guarded.metrics().count('code="OK"')

    refused = (Code.UNAUTHENTICATED, Code.PERMISSION_DENIED)
    for path in paths:
        found = [
            code if code in refused else None
            for who in (None, "not-a-token-of-this-server", "arm", "ops")
            for code in [code_of_method(guarded.channel, path, bearer(who))]
        ]
        changes = path.startswith(("/reflex.v1.Models/", "/reflex.v1.Training/"))
        changes |= path.endswith(("ModelLoad", "ModelUnload"))
        stranger = None if path.startswith("/grpc.health.") else Code.UNAUTHENTICATED
        robot = Code.PERMISSION_DENIED if changes else None
        assert found == [stranger, stranger, robot, None], path


def test_each_token_has_its_own_sessions_also_after_a_restart(guarded):
    inference = v1.InferenceStub(guarded.channel)

    def step(who, number, **options):
        return inference.EvaluateStep(
            step_request(number, **options), metadata=bearer(who), wait_for_ready=True
        )

    first = [step("arm", number).outputs for number in range(3)]
    for other in ("leg", "ops"):
        assert code_of(lambda who=other: step(who, 2)) == Code.NOT_FOUND
        assert code_of(lambda who=other: step(who, 3)) == Code.NOT_FOUND
        close = v1.CloseSessionsRequest(model="cart", sessions=["s"])
        assert inference.CloseSessions(close, metadata=bearer(other)).closed == 0
    assert step("leg", 0).outputs == first[0]
    step("ops", 50, resets=[True])

    guarded.restart()
    listed = v1.ModelsStub(guarded.channel).ListSessions(
        v1.ListSessionsRequest(model="cart"),
        metadata=bearer("ops"),
        wait_for_ready=True,
    )
    found = {(session.owner, session.step) for session in listed.sessions}
    assert found == {("arm", 2), ("leg", 0), ("ops", 50)}
    assert [step("leg", number).outputs for number in (1, 2)] == first[1:]
    assert step("arm", 3).outputs == step("leg", 3).outputs


def test_an_operator_can_import_sessions_for_a_name(guarded, serve, tmp_path):
    unguarded = serve(*MODEL)
    with grpc.insecure_channel(unguarded.address) as channel:
        v1.InferenceStub(channel).EvaluateStep(step_request(0))
    unguarded.ctl("export", "cart", "-o", tmp_path / "saved")
    as_operator = {"env": {"REFLEXD_TOKEN": SECRETS["ops"]}}
    guarded.ctl("import", "cart", tmp_path / "saved", "--owner=arm", **as_operator)
    assert guarded.ctl("sessions", "cart", **as_operator).stdout.split()[-1] == "arm"
    inference = v1.InferenceStub(guarded.channel)
    assert inference.EvaluateStep(step_request(1), metadata=bearer("arm")).steps == [1]


def test_tokens_are_reloaded_and_a_withdrawn_one_ends_its_stream(guarded, tokens):
    inference = v1.InferenceStub(guarded.channel)
    requests = queue.SimpleQueue()
    replies = inference.StreamSteps(iter(requests.get, None), metadata=bearer("arm"))

    def on_stream(number):
        requests.put(step_request(number))
        return next(replies).steps

    assert on_stream(0) == [0]
    tokens.write_text(TOKENS + "half a-line-that-is-being-written\n")
    assert (
        "line 4"
        in wait_for("an error", lambda: guarded.events("reload_failed"))[-1]["error"]
    )
    assert on_stream(1) == [1]

    successor = "another-token-for-the-arm"
    tokens.write_text(f"arm robot {successor}\n")
    wait_for("the new tokens", lambda: guarded.events("reloaded"))
    assert code_of(lambda: on_stream(2)) == Code.UNAUTHENTICATED
    requests.put(None)
    reply = inference.EvaluateStep(step_request(2), metadata=bearer(successor))
    assert reply.steps == [2]
    assert "being-written" not in guarded.log

    tokens.write_text(f"# arm robot {successor}\n")
    wait_for("no tokens", lambda: len(guarded.events("reloaded")) == 2)
    code = code_of(
        lambda: inference.EvaluateStep(step_request(3), metadata=bearer(successor))
    )
    assert code == Code.UNAUTHENTICATED


def test_a_caller_without_a_token_cannot_leave_a_large_request(guarded):
    watch = guarded.channel.unary_stream("/grpc.health.v1.Health/Watch")
    request = v1.GetModelRequest(model="x" * 5000).SerializeToString()
    assert code_of(lambda: next(watch(request))) == Code.RESOURCE_EXHAUSTED


def test_a_caller_without_a_token_cannot_open_watches_without_end(guarded):
    watch = guarded.channel.unary_stream("/grpc.health.v1.Health/Watch")
    series = 'reflexd_streams_open{service="grpc.health.v1.Health",method="Watch"}'
    calls = [watch(b"") for _ in range(10_000)]
    wait_for("the watches", lambda: guarded.metric(series) == len(calls))
    assert code_of(lambda: next(watch(b""))) == Code.RESOURCE_EXHAUSTED
    calls.pop().cancel()
    wait_for("room for one", lambda: guarded.metric(series) == len(calls))
    assert next(watch(b"")) == b"\x08\x01"


def test_a_token_file_may_be_typed_on_any_system(serve, tokens):
    text = f"\ufeff# The fleet\r\n\r\n  arm\tRobot  {SECRETS['arm']}  # left\r\n"
    tokens.write_bytes(text.encode())
    with grpc.insecure_channel(serve(*MODEL, "--tokens", tokens).address) as channel:
        v1.InferenceStub(channel).EvaluateStep(step_request(0), metadata=bearer("arm"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"", "no token"),
        (b"SECRETSECRETSECRET\n", "1 words"),
        (b"arm SECRETSECRETSECRET robot\n", "robot or operator"),
        (b"arm robot SECRET\n", "16 to"),
        (b'arm robot "SECRETSECRETSECRET"\n', "quotes"),
        (b"a robot SECRETSECRETSECRET\nb operator SECRETSECRETSECRET", "line 2"),
        ("arm robot SECRETSECRETSECRET".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_token_file_is_explained_but_not_quoted(tokens, text, cause):
    tokens.write_bytes(text)
    log = refusal("--tokens", tokens)
    assert cause in log
    assert "SECRET" not in log


def test_every_change_is_logged_with_its_author(guarded):
    models, training = v1.ModelsStub(guarded.channel), v1.TrainingStub(guarded.channel)
    ops = {"metadata": bearer("ops")}
    upload = v1.UploadCheckpointRequest(model="cart", data=CARTPOLE.read_bytes())
    models.UploadCheckpoint(iter([upload]), **ops)
    for _ in range(2):  # The second is a retry, and no change.
        request = v1.ActivateVersionRequest(model="cart", version=1, request_id="r")
        models.ActivateVersion(request, **ops)
    settings = v1.TrainingSettings(window=2, publish=v1.PublishPolicy())
    job = training.StartJob(v1.StartJobRequest(model="cart", settings=settings), **ops)
    training.PublishJob(v1.PublishJobRequest(job=job.id), **ops)
    ports = models.GetModel(v1.GetModelRequest(model="cart"), **ops).model
    arrays = [
        v1.Tensor(name=ports.inputs[0].name, shape=[2, 1, 2], values=[0, 1, 1, 0]),
        v1.Tensor(name=ports.outputs[0].name, shape=[2, 1, 1], values=[0, 1]),
    ]
    list(training.FeedJob(iter([v1.FeedJobRequest(job=job.id, arrays=arrays)]), **ops))
    training.FinishJob(v1.FinishJobRequest(job=job.id), **ops)
    models.DeleteModel(v1.DeleteModelRequest(model="cart"), **ops)

    changes = guarded.events("model_changed")
    assert [(change["by"], change["action"]) for change in changes] == [
        ("reflexd", "--model"),
        ("ops", "UploadCheckpoint"),
        ("ops", "ActivateVersion"),
        ("ops", "PublishJob"),
        ("ops", job.id),
        ("ops", "DeleteModel"),
    ]
    assert "127.0.0.1" in changes[1]["peer"]
    assert changes[2]["result"] == "active version 1"
    actions = [change["action"] for change in guarded.events("training_changed")]
    assert actions == ["StartJob", "PublishJob", "FeedJob", "FinishJob"]


def test_changes_are_logged_at_every_level():
    # The second model ends the server.
    log = refusal(*MODEL, "--model=late=/dev/null", "--log-level=error")
    events = [json.loads(line)["event"] for line in log.splitlines()]
    assert events == ["model_changed", "failed"]


def test_listening_beyond_loopback_needs_a_decision():
    flags = ("--listen=0.0.0.0:0", "--model=late=/dev/null")
    assert "--allow-anonymous" in refusal(*flags)
    assert "--allow-anonymous" in refusal(*flags, "--allow-anonymous=false")
    # These get as far as the model, which ends them before they listen.
    assert "'late'" in refusal(*flags, "--allow-anonymous")
    assert "'late'" in refusal(*flags, env={"REFLEXD_ALLOW_ANONYMOUS": "true"})


def upload_by_tls(server, authority, client=None):
    cert, key = [path.read_bytes() for path in client] if client else (None, None)
    credentials = grpc.ssl_channel_credentials(authority.cert.read_bytes(), key, cert)
    alone = [("grpc.use_local_subchannel_pool", 1)]
    upload = v1.UploadCheckpointRequest(model="cart", data=CARTPOLE.read_bytes())
    with grpc.secure_channel(server.address, credentials, alone) as channel:
        return code_of(lambda: v1.ModelsStub(channel).UploadCheckpoint(iter([upload])))


def test_certificates_are_replaced_without_a_gap(serve, tmp_path):
    old, new = Authority(tmp_path, "old"), Authority(tmp_path, "new")
    cert, key = old.issue("server")
    server = serve("--tls-cert", cert, "--tls-key", key, "--health-listen=127.0.0.1:0")
    assert code_of(lambda: health(server.address)) == Code.UNAVAILABLE
    assert health(server.ready["health_listen"]) == SERVING
    assert upload_by_tls(server, old) == Code.OK
    assert upload_by_tls(server, new) == Code.UNAVAILABLE

    next_cert, next_key = new.issue("next")
    shutil.copy(next_cert, cert)
    wait_for("the mismatch to be seen", lambda: server.events("reload_failed"))
    assert upload_by_tls(server, old) == Code.OK
    shutil.copy(next_key, key)
    wait_for("the new certificate", lambda: server.events("reloaded"))
    assert upload_by_tls(server, new) == Code.OK
    assert upload_by_tls(server, old) == Code.UNAVAILABLE


def test_mutual_tls_admits_the_clients_of_one_authority(serve, tmp_path):
    ours, theirs = Authority(tmp_path, "ours"), Authority(tmp_path, "theirs")
    cert, key = ours.issue("server")
    trusted = shutil.copy(ours.cert, tmp_path / "trusted")
    server = serve("--tls-cert", cert, "--tls-key", key, "--tls-client-ca", trusted)
    insider, outsider = ours.issue("in", "DNS:desk.test"), theirs.issue("out")

    def admitted():
        clients = (None, insider, outsider)
        return [upload_by_tls(server, ours, client) == Code.OK for client in clients]

    assert admitted() == [False, True, False]
    assert server.events("model_changed")[0]["by"] == "desk.test"
    trusted.write_text("")
    wait_for("the empty file to be seen", lambda: server.events("reload_failed"))
    assert admitted() == [False, True, False]
    shutil.copy(theirs.cert, trusted)
    wait_for("the new authority", lambda: server.events("reloaded"))
    assert admitted() == [False, False, True]


def test_wrong_tls_files_are_named(tmp_path):
    authority = Authority(tmp_path, "ca")
    cert, key = authority.issue("server")
    pair = ("--tls-cert", cert, "--tls-key", key)
    assert "go together" in refusal("--tls-cert", cert)
    assert "needs --tls-cert" in refusal("--tls-client-ca", cert)
    assert "not the key" in refusal("--tls-cert", cert, "--tls-key", authority.key)
    assert "--tls-cert must hold" in refusal("--tls-cert", key, "--tls-key", cert)
    assert "--tls-key must hold" in refusal("--tls-cert", cert, "--tls-key", cert)
    assert "--tls-client-ca must hold" in refusal(*pair, "--tls-client-ca", key)
    cert.write_text(cert.read_text() + authority.cert.read_text()[:200])
    assert "whole certificates" in refusal(*pair)


def test_the_probe_port_has_health_alone_and_tells_of_a_drain(serve):
    probe = f"127.0.0.1:{free_port()}"
    server = serve(*MODEL, "--health-listen", probe, "--drain=1h")
    with grpc.insecure_channel(probe) as channel:
        code = code_of_method(channel, "/reflex.v1.Models/ListModels")
    assert code == Code.UNIMPLEMENTED
    assert health(probe) == SERVING
    server.process.terminate()
    wait_for("the drain", lambda: health(probe) == NOT_SERVING)


def test_a_unix_socket_serves_the_same_sessions_and_is_not_taken_over(serve, tmp_path):
    path = tmp_path / "s"
    server = serve(*MODEL, "--unix-socket", path)
    assert "in use" in refusal("--unix-socket", path)
    assert "no socket" in refusal("--unix-socket", server.log_path)
    for number, target in enumerate([server.address, f"unix:{path}"]):
        with grpc.insecure_channel(target) as channel:
            v1.InferenceStub(channel).EvaluateStep(step_request(number))
    server.kill()
    server.start()
    assert health(f"unix:{path}") == SERVING


def test_require_steps_holds_for_every_model(serve):
    request = step_request(0)
    request.ClearField("steps")
    with grpc.insecure_channel(serve(*MODEL, "--require-steps").address) as channel:
        step = v1.InferenceStub(channel).EvaluateStep
        assert code_of(lambda: step(request)) == Code.INVALID_ARGUMENT
        assert step(step_request(0)).steps == [0]
