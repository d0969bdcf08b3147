"""Nothing automatic undoes what an operator did: no job, flag or resent command."""

import contextlib
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import reflexd
from client_support import Relay
from harness import PATIENCE, reflexctl, wait_for
from reflexd import v1

X = np.linspace(-1, 1, 16, dtype=np.float32).reshape(8, 2)
DATA = {"x": X, "y": 3 * X.sum(axis=1, keepdims=True)}
# A step of this size overshoots the best weight by more than it was away.
OVERSHOOT = {"optimizer": "sgd", "learning_rate": 2}


def policy(weight=1.0):
    """y = weight * (x[0] + x[1]), where DATA wants a weight of 3."""
    scale = {"mean": [0, 0], "precision": [1, 1]}
    fit = {"weights": [[weight, weight]], "bias": 0}
    layers = [
        {"type": "standardize", "parameters": scale},
        {"type": "dense", "name": "fit", "out": 1, "parameters": fit},
    ]
    ports = {
        "inputs": [{"name": "x", "shape": [2]}],
        "outputs": [{"name": "y", "value": "fit"}],
    }
    return json.dumps({**ports, "layers": layers}).encode()


def served(client, name):
    model = client.models.get(name)
    return model.active_version, model.canary_version


def served_loss(client, name, version):
    return np.mean((client.evaluate(name, X, version=version) - DATA["y"]) ** 2)


@pytest.fixture
def name(request):
    return "m" + request.node.name.translate(str.maketrans("[] ", "..-"))[-100:]


@pytest.fixture(scope="module")
def server(serve_module):
    return serve_module("--session-ttl=1ms")


@pytest.fixture(scope="module")
def client(server):
    with reflexd.Client(server.address) as client:
        yield client


@pytest.fixture(scope="module")
def store(database):
    return database.create()


@pytest.fixture(scope="module")
def replicas(serve_module, store):
    """The clients of two replicas."""
    a, b = (serve_module("--store", store).address for _ in range(2))
    with reflexd.Client(a) as first, reflexd.Client(b) as second:
        yield first, second


@pytest.fixture(params=["sqlite", "replicas"])
def pair(request, client):
    """A client for the job, and one for the operator."""
    if request.param == "sqlite":
        return client, client
    return request.getfixturevalue("replicas")


def publishing_job(client, name):
    """Publishes each batch. Version 3, its first, is active and 2 is held."""
    client.models.upload(name, policy())
    client.models.upload(name, policy(2), hold=True)
    job = client.training.start(name, publish=v1.PublishPolicy(every_steps=1))
    client.training.feed(job, DATA)
    assert served(client, name) == (3, 0)
    return job


# What the operator does, by the words with which the job must explain itself.
CHANGES = {
    "uploaded version 4": lambda m, name: m.upload(name, policy(5)),
    "uploaded": lambda m, name: m.upload(name, policy(5), hold=True),
    "canary": lambda m, name: m.set_canary(name, 2, 0.5),
    "revoked version 2": lambda m, name: m.revoke(name, 2),
    "activated version 3": lambda m, name: m.activate(name, 3),
    "changed the statistics": lambda m, name: m.update_normalization(
        name, X, prior_count=100
    ),
    "frozen the statistics": lambda m, name: m.freeze_normalization(name),
    "statistics of version 3": lambda m, name: m.rollback_normalization(name, 0),
}


@pytest.mark.parametrize("words", CHANGES)
def test_a_job_holds_its_versions_after_an_operators_change(pair, name, words):
    trainer, operator = pair
    job = publishing_job(trainer, name)
    CHANGES[words](operator.models, name)
    chosen = served(operator, name)
    for _ in range(2):
        trainer.training.feed(job, DATA)
    job = trainer.training.finish(job)
    assert served(trainer, name) == chosen
    assert [made.active for made in job.published] == [True, False, False]
    assert words in job.published[-1].held_because
    assert words in job.notices[-1]


def test_a_job_does_not_end_a_canary_that_is_older_than_it(client, name):
    client.models.upload(name, policy())
    client.models.upload(name, policy(2), hold=True)
    client.models.set_canary(name, 2, 0.5)
    job = client.training.train(name, DATA, publish=True)
    assert served(client, name) == (1, 2)
    assert "version 2 is on trial as a canary" in job.published[-1].held_because


def test_a_job_remembers_an_operators_change_through_a_crash(serve):
    server = serve()
    with reflexd.Client(server.address, retry_for=PATIENCE) as client:
        overruled, free = publishing_job(client, "a"), publishing_job(client, "b")
        client.models.upload("a", policy(5))
        server.kill()
        server.start()
        for job in overruled, free:
            client.training.get(job)
            client.training.feed(job, DATA)
        assert served(client, "a") == (4, 0)  # The upload.
        assert served(client, "b") == (4, 0)  # The job's second version.


def test_settings_and_automatic_statistics_hold_no_job_back(client, name):
    job = publishing_job(client, name)
    client.models.update(
        name, gather_statistics=True, apply_every_rows=64, gather_prior_count=1e6
    )
    rows = np.random.default_rng(0).normal(size=(64, 2))
    with client.vector_session(name, len(rows), timeout=PATIENCE) as robots:

        def is_revised():
            robots.step(rows)
            return client.models.get_normalization(name).revision

        wait_for("an automatic update", is_revised)
    client.training.feed(job, DATA)
    assert served(client, name) == (4, 0)


def test_publishing_by_hand_holds_back_other_jobs_but_not_its_own(client, name):
    client.models.upload(name, policy())
    own, other = (client.training.start(name, publish=True) for _ in range(2))
    client.training.publish(own)
    for job in own, other:
        client.training.feed(job, DATA)
    assert client.training.finish(own).published[-1].active
    assert not client.training.finish(other).published[-1].active


def test_a_jobs_version_keeps_its_parents_statistics_frozen(client, name):
    client.models.upload(name, policy())
    client.models.freeze_normalization(name)
    client.training.train(name, DATA, publish=True)
    statistics = client.models.get_normalization(name)
    assert (statistics.version, statistics.frozen) == (2, True)


def test_a_jobs_versions_do_not_push_out_an_upload_that_is_held(client, name):
    job = publishing_job(client, name)
    client.models.update(name, keep_versions=1)
    client.training.feed(job, DATA)

    def kept():
        return [version.version for version in client.models.get(name).versions]

    wait_for("retention", lambda: 3 not in kept())
    assert kept() == [2, 4]


class ModelLock:
    """Holds a model's lock in PostgreSQL, as a slow change on a replica would."""

    def __init__(self, database, store, name):
        self._count = lambda granted: int(
            database.sql(
                store,
                "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND "
                f"granted = {granted} AND objid::bigint = "
                f"hashtextextended('reflexd:{name}', 0) & 4294967295",
            )
        )
        lock = f"SELECT pg_advisory_lock(hashtextextended('reflexd:{name}', 0));\n"
        self._psql = database.psql(store, stdin=subprocess.PIPE)
        self._psql.stdin.write(lock.encode())
        self._psql.stdin.flush()
        wait_for("the lock", lambda: self._count(True))

    def await_waiters(self, count):
        wait_for("changes to wait", lambda: self._count(False) == count)

    def close(self):
        self._psql.communicate()


@pytest.mark.parametrize("change", ["activate", "delete"])
def test_a_change_just_before_a_publication_is_not_undone(
    replicas, database, store, name, change
):
    trainer, operator = replicas
    job = publishing_job(trainer, name)
    with (
        ThreadPoolExecutor() as pool,
        contextlib.closing(ModelLock(database, store, name)) as lock,
    ):
        if change == "activate":
            changed = pool.submit(operator.models.activate, name, 1)
        else:
            changed = pool.submit(operator.models.delete, name, force=True)
        lock.await_waiters(1)
        fed = pool.submit(trainer.training.feed, job, DATA)
        lock.await_waiters(2)
    changed.result()
    if change == "activate":
        fed.result()
        assert served(trainer, name) == (1, 0)
        trainer.training.cancel(job)
    else:
        assert name not in [model.name for model in trainer.models.list()]
        assert "deleted" in trainer.training.get(job).error


def test_a_model_that_waits_holds_up_no_other(replicas, database, store):
    here, there = replicas
    for name in "slow", "quick":
        here.models.upload(name, policy())
    with (
        ThreadPoolExecutor(24) as pool,
        contextlib.closing(ModelLock(database, store, "slow")) as lock,
    ):
        waiting = [pool.submit(here.models.activate, "slow", 1) for _ in range(20)]
        waiting += [pool.submit(here.models.upload, "slow", policy()) for _ in range(3)]
        lock.await_waiters(1)
        here.models.upload("quick", policy(2))
        here.models.activate("quick", 1)
        there.models.upload("quick", policy(3))
        wait_for("the other replica's change", lambda: served(here, "quick")[0] == 3)
        assert not any(change.done() for change in waiting)
    for change in waiting:
        change.result()


@pytest.mark.parametrize("data", ["dataset", "validation", "live", "description"])
def test_a_result_that_is_worse_is_held(client, name, data):
    training = client.training
    client.models.upload(name, policy(2.9))
    settings = {"publish": True, **OVERSHOOT}
    if data == "live":
        job = training.start(name, **settings)
        training.feed(job, DATA)
        job = training.finish(job)
    elif data == "description":  # It improves on its own start.
        job = training.train(name, DATA, description=policy().decode(), publish=True)
    else:
        validation = DATA if data == "validation" else None
        job = training.train(name, DATA, validation=validation, **settings)
    assert served(client, name) == (1, 0)
    worse, better = (served_loss(client, name, version) for version in (2, 1))
    words = job.published[0].held_because.replace(",", "").split()
    told = [float(words[words.index("against") + i]) for i in (-1, 1)]
    assert told == pytest.approx([worse, better], rel=1e-3)


def test_a_live_job_is_judged_after_a_restart_too(serve):
    server = serve()
    with reflexd.Client(server.address, retry_for=PATIENCE) as client:
        client.models.upload("m", policy())
        job = client.training.start("m", publish=True, **OVERSHOOT)
        client.training.feed(job, DATA)
        server.restart()
        client.training.get(job)
        assert not client.training.finish(job).published[0].active


def test_reflexctl_activates_a_worse_result_only_if_asked(
    server, client, name, tmp_path
):
    client.models.upload(name, policy())
    np.savez(tmp_path / "data.npz", **DATA)
    train = ("train", name, "--data", tmp_path / "data.npz", "--publish")
    train += ("--optimizer=sgd", "--learning-rate=2")
    held = server.ctl(*train, check=False)
    assert held.returncode == 1
    assert "worse than its parent" in held.stderr
    assert f"reflexctl activate {name} 2" in held.stderr
    server.ctl(*train, "--allow-worse")
    assert served(client, name) == (3, 0)


@pytest.mark.parametrize("kind", ["sqlite", "replicas"])
def test_unchanged_flags_override_nothing(serve, request, tmp_path, kind):
    file = tmp_path / "policy.json"
    file.write_bytes(policy())
    flags = [f"--model=m={file}", "--model-option=m:record-rows=5,keep-versions=5"]
    if kind == "replicas":
        flags += ["--store", request.getfixturevalue("database").create()]
    server = serve(*flags)
    with reflexd.Client(server.address, retry_for=PATIENCE) as client:
        client.models.delete("m")
        server.restart()
        assert not client.models.list()
        assert server.events("model_stays_deleted")

        client.models.upload("m", policy(2))
        client.models.update("m", keep_versions=9)
        server.restart()
        model = client.models.get("m")
        assert model.active_version == 2
        assert (model.settings.record_rows, model.settings.keep_versions) == (0, 9)

        job = client.training.start("m", publish=True)
        client.training.feed(job, DATA)
        file.write_bytes(policy(3))
        server.flags[1] = "--model-option=m:record-rows=6,keep-versions=5"
        server.restart()
        model = client.models.get("m")
        assert (model.settings.record_rows, model.settings.keep_versions) == (6, 9)
        assert not client.training.finish(job).published[0].active
        assert served(client, "m") == (3, 0)


def test_commands_on_jobs_and_datasets_apply_once_when_a_reply_is_lost(
    server, client, name, tmp_path
):
    training = client.training
    client.models.upload(name, policy())
    np.savez(tmp_path / "data.npz", **DATA)
    datasets = len(training.list_datasets())
    with (
        contextlib.closing(Relay(server.address)) as relay,
        reflexd.Client(relay.address, retry_for=PATIENCE) as unlucky,
    ):

        def ctl(lost, *words):
            relay.lose_replies_to.append(lost)
            reflexctl("--server", relay.address, *words)
            assert not relay.lose_replies_to

        ctl("UploadDataset", "train", name, "--data", tmp_path / "data.npz")
        assert len(training.list_datasets()) == datasets
        ctl("DeleteJob", "job", "delete", training.list(name)[0].id)
        ctl("DeleteDataset", "dataset", "delete", training.upload_dataset(DATA).id)

        relay.lose_replies_to += ["UploadDataset", "DeleteDataset"]
        unlucky.training.delete_dataset(unlucky.training.upload_dataset(DATA))
        assert len(training.list_datasets()) == datasets


def test_a_late_copy_of_a_command_undoes_no_later_one(pair, name):
    first, second = (client.training for client in pair)
    pair[0].models.upload(name, policy())
    job = first.start(name)
    first.cancel(job, request_id=f"{name}/cancel")
    first.resume(job, request_id=f"{name}/resume")
    made = first.publish(job, request_id=f"{name}/publish")
    first.feed(job, DATA)
    assert second.publish(job, request_id=f"{name}/publish") == made
    assert second.cancel(job, request_id=f"{name}/cancel").state == v1.JOB_STATE_RUNNING
    first.cancel(job)
    resumed = second.resume(job, request_id=f"{name}/resume")
    assert resumed.state == v1.JOB_STATE_CANCELLED
    with pytest.raises(reflexd.AlreadyExistsError):
        second.finish(job, request_id=f"{name}/cancel")
