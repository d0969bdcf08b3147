"""Replicas that share a real PostgreSQL."""

import contextlib
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import reflexd
from database import PASSWORD
from harness import CARTPOLE, program, run, wait_for
from reflexd import v1
from silent_link import SilentLink

MODEL = f"--model=cart={CARTPOLE}"
OUTPUT = json.loads(CARTPOLE.read_text())["outputs"][0]["name"]
Code = grpc.StatusCode


@pytest.fixture
def store(database):
    return database.create()


@pytest.fixture
def replicas(serve, store):
    """replicas(n, *flags) starts them at once. Each has a client that never retries."""
    servers = []

    def start(count, *flags):
        flags = ("--store", store, MODEL, "--drain=0s", *flags)
        with ThreadPoolExecutor(count) as pool:
            started = list(pool.map(lambda _: serve(*flags), range(count)))
        for server in started:
            server.client = reflexd.Client(server.address, retry_for=0)
            server.models, server.training = (
                server.client.models,
                server.client.training,
            )
        servers.extend(started)
        return started

    yield start
    for server in servers:
        server.client.close()
        assert PASSWORD not in server.log


def step(server, number, session="s"):
    """One step without a token: the action, or the code of its refusal."""
    request = v1.EvaluateStepRequest(
        model="cart",
        sessions=[session],
        steps=None if number is None else [number],
        inputs=[v1.Tensor(values=[0, 0.05])],
    )
    with grpc.insecure_channel(server.address) as channel:
        try:
            return v1.InferenceStub(channel).EvaluateStep(request).outputs[0].values[0]
        except grpc.RpcError as error:
            return error.code()


def episode(server, steps):
    return list(server.client.evaluate("cart", [[[0, 0.05]]] * steps).ravel())


def other_weights(seed):
    model = json.loads(CARTPOLE.read_text())
    model["layers"][0]["parameters"]["mean"] = [seed, 0]
    return json.dumps(model).encode()


def versions(server, model="cart"):
    return [version.version for version in server.models.get(model).versions]


def test_changes_reach_every_replica_and_are_made_once(replicas):
    a, b, c = replicas(3)
    assert [versions(server) for server in (a, b, c)] == [[1]] * 3

    uploads = [
        server.models.upload("cart", other_weights(1), request_id="once")
        for server in (a, b)
    ]
    assert [upload.version for upload in uploads] == [2, 2]
    wait_for("version 2", lambda: c.models.get("cart").active_version == 2)
    assert c.models.download("cart") == a.models.download("cart")
    assert episode(c, 3) == episode(a, 3)

    c.models.activate("cart", 1)
    a.models.revoke("cart", 2)  # Which it refuses for the active one.
    wait_for("the revocation", lambda: b.models.get("cart").versions[1].revoked)

    step(b, 0)
    wait_for("b's report", lambda: a.models.revoke("cart", 1, undo=True).sessions == 1)
    with pytest.raises(reflexd.FailedPreconditionError, match="1 open sessions"):
        a.models.delete("cart")
    a.models.delete("cart", force=True)
    assert a.models.upload("cart", CARTPOLE).version == 3
    wait_for(
        "the new model", lambda: b.metric('reflexd_active_version{model="cart"}') == 3
    )
    assert step(b, 1) == Code.NOT_FOUND


def test_an_old_replica_that_restarts_undoes_no_rollout(
    replicas, serve, store, tmp_path
):
    (old,) = replicas(1)
    (tmp_path / "new.json").write_bytes(other_weights(1))
    serve("--store", store, f"--model=cart={tmp_path / 'new.json'}")
    old.restart()
    assert old.events("model_loaded")[-1]["version"] == 2
    assert old.events("model_file_superseded")


def test_concurrent_normalization_updates_all_count(replicas):
    servers = replicas(3)
    samples = np.random.default_rng(1).normal(3, 2, (60, 5, 2)).astype(np.float32)

    def update(i):
        models = servers[i % 3].models
        return models.update_normalization("cart", samples[i]).revision

    servers[0].models.update_normalization("cart", samples[0], prior_count=0)
    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(update, range(1, 60))) == list(range(2, 61))
    rows = samples.reshape(-1, 2).astype(np.float64)
    for server in servers:
        get = server.models.get_normalization
        wait_for("the last revision", lambda get=get: get("cart").revision == 60)
        assert get("cart").count == 300
        np.testing.assert_allclose(get("cart").mean, rows.mean(0), 1e-6)
        np.testing.assert_allclose(get("cart").stddev, rows.std(0, ddof=1), 1e-6)


def test_a_drained_session_goes_to_the_one_replica_that_is_asked(replicas):
    a, b, c = replicas(3)
    expected = episode(a, 5)
    assert step(b, 0, "stale") == expected[0]
    for session in ("s", "retried", "closed", "stale"):
        assert [step(a, n, session) for n in range(2)] == expected[:2]
    assert step(b, 2) == Code.NOT_FOUND
    a.stop()

    assert step(b, 2) == expected[2]
    assert step(c, 2) == Code.NOT_FOUND
    assert step(c, 1, "retried") == expected[1]
    assert c.metric('reflexd_step_retries_total{model="cart"}') == 1
    assert step(c, None, "retried") == Code.INVALID_ARGUMENT
    assert step(b, 2, "stale") == expected[2]
    with grpc.insecure_channel(c.address) as channel:
        request = v1.CloseSessionsRequest(model="cart", sessions=["closed", "\0"])
        assert v1.InferenceStub(channel).CloseSessions(request).closed == 1
    assert step(b, 2, "closed") == Code.NOT_FOUND

    # A crash must not bring back what was claimed.
    b.kill()
    assert step(a.start(), 2) == Code.NOT_FOUND


def test_retention_spares_a_version_that_another_replica_uses(replicas):
    # The session must outlast the uploads, during which it does not step.
    a, b = replicas(2, "--session-ttl=6s", "--model-option=cart:keep-versions=1")
    with b.client.session("cart") as robot:

        def running_until(condition):
            return lambda: robot.step([0, 0.05]) is not None and condition()

        wait_for(
            "b's report",
            running_until(lambda: a.models.revoke("cart", 1, undo=True).sessions),
        )
        a.models.upload("cart", other_weights(1), hold=True)
        a.models.upload("cart", other_weights(2))
        wait_for("retention", running_until(lambda: 2 not in versions(a)))
        assert versions(a) == [1, 3]


@pytest.mark.parametrize("outage", ["crashed", "frozen"])
def test_serving_outlasts_the_database(replicas, database, outage):
    a, b = replicas(2)
    expected = episode(a, 3)
    # gRPC shares its connection with the later channels, so they are one robot's.
    kept = grpc.insecure_channel(a.address)
    grpc.channel_ready_future(kept).result()
    assert step(a, 0) == expected[0]
    b.process.send_signal(signal.SIGSTOP)  # So that it misses the notification.
    database.stop()
    database.start()
    wait_for("a to reconnect", lambda: a.events("store_connected"))
    a.models.upload("second", CARTPOLE)

    database.stop() if outage == "crashed" else database.signal_all(signal.SIGSTOP)
    b.process.send_signal(signal.SIGCONT)
    try:
        assert step(a, 1) == expected[1]
        assert step(a, 0, "new") == expected[0]
        wait_for("a to notice", lambda: a.metric("reflexd_store_connected") == 0)
        stranger = a.ctl("step", "cart", "0,0.05", "-s", "s", "--step=2", check=False)
        assert "stepped on another replica" in stranger.stderr
        with pytest.raises(reflexd.UnavailableError, match="database is out of reach"):
            a.models.upload("cart", other_weights(1))
        assert versions(a) == [1]
        assert len(b.models.list()) == 1
    finally:
        database.start() if outage == "crashed" else database.signal_all(signal.SIGCONT)
    wait_for("b to catch up", lambda: len(b.models.list()) == 2)
    wait_for("a to reconnect", lambda: a.metric("reflexd_store_connected") == 1)
    assert a.models.upload("cart", other_weights(1)).version == 2
    assert step(a, 2) == expected[2]
    kept.close()


def batch(seed, sequences=2):
    observations = np.random.default_rng(seed).normal(size=(4, sequences, 2))
    return {"observation": observations, OUTPUT: observations[..., :1]}


def running_on(servers):
    """The servers whose log says that they are running a job."""
    stops = ("job_stopped", "job_paused", "job_interrupted")

    def is_running(server):
        events = [e["event"] for e in server.events() if e["event"].startswith("job_")]
        return server.process is not None and events and events[-1] not in stops

    return [server for server in servers if is_running(server)]


def test_a_job_follows_its_commands_and_trains_as_on_one_server(replicas, serve):
    servers = a, b, c = replicas(3)
    settings = {"window": 4, "publish": True, "request_id": "once"}
    job = a.training.start("cart", **settings)
    assert b.training.start("cart", **settings).id == job.id
    assert running_on(servers) == [a]
    for seed, server in enumerate((a, b, b, c)):
        assert server.training.feed(job, batch(seed)).step == seed + 1
        assert running_on(servers) == [server]
    assert a.training.cancel(job).state == v1.JOB_STATE_CANCELLED
    assert [listed.state for listed in b.training.list()] == [v1.JOB_STATE_CANCELLED]
    b.training.resume(job)
    with ThreadPoolExecutor() as pool:
        watching = pool.submit(c.training.wait, job)
        a.training.finish(job)
        assert [made.version for made in watching.result().published] == [2]

    with reflexd.Client(serve(MODEL).address) as alone:
        reference = alone.training.start("cart", **settings)
        for seed in range(4):
            alone.training.feed(reference, batch(seed))
        alone.training.finish(reference)
        assert a.models.download("cart") == alone.models.download("cart")
    c.training.delete(job)
    assert not b.training.list()


def test_a_job_outlives_its_replica_and_a_late_one_cannot_write(replicas, database):
    servers = a, b, c = replicas(3)
    dataset = b.training.upload_dataset(batch(0, sequences=8))
    job = a.training.start("cart", dataset, epochs=10**9, checkpoint_every=20)
    with pytest.raises(reflexd.FailedPreconditionError, match="is using it"):
        c.training.delete_dataset(dataset)

    def goes_on(server):
        before = server.training.get(job).checkpoint_step
        wait_for("progress", lambda: server.training.get(job).checkpoint_step > before)

    goes_on(b)
    a.process.send_signal(signal.SIGSTOP)
    (heir,) = wait_for("another to take it", lambda: running_on([b, c]))
    a.process.send_signal(signal.SIGCONT)
    wait_for("a to let go", lambda: running_on(servers) == [heir])
    assert heir.events("job_started")[0]["step"] > 0
    goes_on(a)

    heir.stop()
    wait_for("another to take it", lambda: running_on(servers))
    database.stop()
    wait_for("the job to pause", lambda: not running_on(servers))
    database.start()
    # Until then it reports what it last knew, and catching up would pass for progress.
    wait_for("a to reconnect", lambda: a.events("store_connected"))
    goes_on(a)
    assert len(running_on(servers)) == 1
    assert a.training.cancel(job).state == v1.JOB_STATE_CANCELLED


@pytest.fixture
def linked(serve, store, database):
    """A replica, and the link through which it reaches the database."""
    with contextlib.closing(SilentLink(database.port)) as link:
        through = store.replace(f":{database.port}/", f":{link.port}/")
        server = serve("--store", through)
        yield server, link
        if server.process is not None:
            server.kill()


def test_a_replica_lost_in_mid_statement_keeps_no_lock(replicas, linked):
    (survivor,) = replicas(1)
    lost, link = linked
    dataset = survivor.training.upload_dataset(batch(0, sequences=8))

    def uploaded():
        with contextlib.suppress(reflexd.UnavailableError):
            return survivor.models.upload("cart", other_weights(2))

    with (
        reflexd.Client(lost.address, retry_for=0) as client,
        ThreadPoolExecutor() as pool,
    ):
        client.training.start("cart", dataset, epochs=10**9, checkpoint_every=20)
        link.marks = [b"INSERT INTO object_chunks", b"INSERT INTO chunks"]
        pool.submit(client.models.upload, "cart", other_weights(1))
        wait_for("both writes", lambda: link.silenced == set(link.marks))
        lost.kill()

    assert wait_for("the model's lock", uploaded).version == 2
    wait_for("the job", lambda: running_on([survivor]))
    wait_for("the log", lambda: survivor.events("stalled_connection_ended"))


def test_a_change_that_is_cut_off_is_logged_as_unconfirmed(linked):
    server, link = linked
    link.marks = [b"INSERT INTO chunks"]
    with ThreadPoolExecutor() as pool:
        upload = pool.submit(server.ctl, "upload", "cart", CARTPOLE, check=False)
        wait_for("the write", lambda: link.silenced)
        link.close()
    assert server.events("model_changed")[-1]["result"].startswith("unconfirmed")
    assert "database" in upload.result().stderr
    assert "check that reflexd is running" not in upload.result().stderr


def refusal(*flags):
    command = (program("reflexd"), "--listen=127.0.0.1:0", "--metrics-listen=off")
    result = run(*command, *flags, check=False)
    assert result.returncode != 0
    assert "s3cret" not in result.stderr
    return result.stderr


def test_a_store_that_cannot_be_used_is_explained(replicas, store, database):
    assert "password authentication" in refusal("--store", store.replace("@", "x@"))
    assert "does not exist" in refusal("--store", store + "x")
    for typo in ("%zz", "@s3cret", "/s3cret"):
        assert "percent-encode" in refusal("--store", store.replace("@", typo + "@"))
    assert "postgresql://" in refusal("--store", store.replace("postgresql", "mysql"))
    assert "--stor" in refusal(f"--stor={store}")
    assert "give one" in refusal("--store", store, "--data-dir=unused")
    (server,) = replicas(1)
    with pytest.raises(reflexd.NotFoundError):
        server.training.delete_dataset("'\0")
    database.sql(store, "INSERT INTO reflexd.schema_versions VALUES (99)")
    assert "a newer reflexd wrote it" in refusal("--store", store)
