"""The Python client's calls to the services Models and Training."""

import hashlib
import inspect
import json
import os
import pickle
import threading
import uuid
from pathlib import Path

import grpc
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import reflexd
from client_support import Relay, observations
from harness import CARTPOLE, PATIENCE, QUADROTOR, free_port
from reflexd import v1


def linear(inputs, outputs, **layer):
    return json.dumps(
        {
            "inputs": [{"name": "x", "shape": [inputs]}],
            "layers": [{"name": "fit", "type": "combination", "out": outputs, **layer}],
            "outputs": [{"name": "y", "value": "fit"}],
            "seed": 1,
        }
    )


WEIGHTS = np.array([[1, -2, 0.5]], np.float32)
KNOWN = linear(3, 1, parameters={"weights": WEIGHTS.tolist(), "bias": 0}).encode()
# Its native file has over 4 MiB, which is more than gRPC accepts by default.
LARGE = linear(1100, 1000).encode()


@pytest.fixture
def client(connect, server):
    return connect(server.address)


@pytest.fixture
def name():
    return uuid.uuid4().hex


def test_every_rpc_has_a_method_in_both_clients():
    files = Path(reflexd.__file__).parent.glob("*.py")
    source = "".join(file.read_text() for file in files)
    for service, twins in [
        ("Models", (reflexd.Models, reflexd.AsyncModels)),
        ("Training", (reflexd.Training, reflexd.AsyncTraining)),
    ]:
        pool = v1.Tensor.DESCRIPTOR.file.pool
        for rpc in pool.FindServiceByName(f"reflex.v1.{service}").methods:
            assert f'{rpc.name}"' in source
        blocking, awaited = (
            {k: inspect.signature(f) for k, f in vars(twin).items() if k[0] != "_"}
            for twin in twins
        )
        assert blocking == awaited


def test_evaluate_matches_numpy_at_any_size(client, name):
    client.models.upload(name, KNOWN)
    for rows in (1, 63, 64, 1_100_000):
        x = observations(rows, 3)
        assert_allclose(client.evaluate(name, x), x @ WEIGHTS.T, atol=1e-5)
    for dtype in ("u1", "i2", "i4", "i8", "u8", "f2", "f8", "?"):
        assert client.evaluate(name, np.array([[1, 1, 0]], dtype)).tolist() == [[-1]]


def test_versions(client, name):
    models = client.models
    assert models.upload(name, str(CARTPOLE)).active
    assert not models.upload(name, CARTPOLE, hold=True).active
    models.set_canary(name, 2, 0.25)
    assert models.get(name).canary_share == 0.25
    assert models.activate(name, 2).previous_version == 1
    models.revoke(name, 1)
    assert [v.revoked for v in models.get(name).versions] == [True, False]
    models.revoke(name, 1, undo=True)
    assert models.upload(name, QUADROTOR, allow_port_change=True).active
    assert models.get(name, version=1).inputs[0].shape == [2]
    assert models.update(name, require_steps=True).require_steps
    with pytest.raises(TypeError, match="keep_versions"):
        models.update(name, keep=1)
    assert name in [model.name for model in models.list()]
    models.delete(name)
    with pytest.raises(reflexd.NotFoundError):
        models.get(name)


def test_large_files_go_both_ways(client, name, tmp_path):
    client.models.upload(name, LARGE)
    path = tmp_path / "large"
    info = client.models.download_to(name, path)
    assert (info.version, info.size) == (1, path.stat().st_size)
    assert info.size > 4 << 20
    uploaded = client.models.upload(name, path)
    assert uploaded.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
    assert client.models.download(name).data == path.read_bytes()
    with pytest.raises(reflexd.NotFoundError):
        client.models.download_to(name, path, version=9)
    assert [file.stat().st_size for file in tmp_path.iterdir()] == [info.size]


def test_pipes_serve_as_files(client, name, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[KNOWN]).start()
    client.models.upload(name, pipe)
    read = []
    reader = threading.Thread(target=lambda: read.append(pipe.read_bytes()))
    reader.start()
    client.models.download_to(name, pipe)
    reader.join()
    assert read == [client.models.download(name).data]


def test_exports_and_analysis(client, name):
    client.models.upload(name, KNOWN)
    x, y = observations(8, 3), observations(8, 1, seed=1)
    for format in ("rltools", "onnx"):
        client.models.upload(
            name + format, client.models.download(name, format=format).data
        )
        assert_allclose(client.evaluate(name + format, x), x @ WEIGHTS.T, atol=1e-5)
    header = client.models.download(name, format="cpp", cpp_namespace="robot::walk")
    assert b"namespace robot::walk" in header.data
    with pytest.raises(ValueError, match="native, rltools, onnx, cpp"):
        client.models.download(name, format="pickle")

    analysis = client.models.analyze(name, x, targets=y, layers="fit")
    assert analysis.loss == pytest.approx(np.mean((x @ WEIGHTS.T - y) ** 2), 1e-5)
    assert analysis.layers[0].parameters[0].summary.min == -2


def test_a_refused_upload_says_why(client, name, tmp_path):
    # The server refuses this name while megabytes are still being sent.
    for _ in range(5):
        with pytest.raises(reflexd.InvalidArgumentError, match="name"):
            client.models.upload("no spaces", bytes(16 << 20))
    for content in (b"", b"junk"):
        with pytest.raises(reflexd.InvalidArgumentError):
            client.models.upload(name, content)
    with pytest.raises(FileNotFoundError):
        client.models.upload(name, tmp_path / "absent")


def test_a_file_that_cannot_be_read_is_not_uploaded(client, name, monkeypatch):
    def fail(*arguments):
        raise OSError("the disk is gone")

    monkeypatch.setattr("reflexd._transfers.open", fail, raising=False)
    with pytest.raises(OSError, match="the disk is gone"):
        client.models.upload(name, CARTPOLE)
    with pytest.raises(reflexd.NotFoundError):
        client.models.get(name)


def test_normalization(client, name):
    models = client.models
    models.upload(name, CARTPOLE)
    samples = observations(100, 2) * 3 + 1
    learned = models.update_normalization(name, samples, prior_count=0)
    assert_allclose(learned.mean, samples.mean(0), rtol=1e-5)
    assert_allclose(learned.stddev, samples.std(0, ddof=1), rtol=1e-5)
    moments = v1.Moments(count=100, mean=-samples.mean(0), variance=[1, 1])
    assert_allclose(
        models.update_normalization(name, moments=moments).mean, 0, atol=1e-6
    )
    assert models.rollback_normalization(name, 1).revision == 3
    assert models.get_normalization(name).mean == learned.mean
    assert models.get_normalization(name, revision=0).mean == [0, 0]
    models.freeze_normalization(name)
    with pytest.raises(reflexd.FailedPreconditionError):
        models.update_normalization(name, samples, rule="batch_average")
    with pytest.raises(ValueError, match="exactly one"):
        models.update_normalization(name, samples, gathered=True)


def test_a_lost_reply_does_not_repeat_a_change(connect, server, name, tmp_path):
    relay = Relay(server.address)
    relay.lose_replies_to += ["UploadCheckpoint", "UpdateNormalization"]
    models = connect(relay.address, retry_for=PATIENCE).models
    assert models.upload(name, CARTPOLE).version == 1
    assert (
        models.update_normalization(name, observations(9, 2), prior_count=0).count == 9
    )
    models.upload(name, LARGE, allow_port_change=True, request_id=name)
    with pytest.raises(reflexd.AlreadyExistsError):
        models.delete(name, request_id=name)
    relay.lose_replies_to += ["DownloadCheckpoint"]
    info = models.download_to(name, tmp_path / "file")
    assert (tmp_path / "file").stat().st_size == info.size
    assert not relay.lose_replies_to
    assert len({headers["reflex-session"] for headers in relay.headers}) == 1
    relay.close()


def test_sessions_move_between_models(client, name):
    count = 10_050  # More than a page, and more than a piece of an import.
    x = observations(2, count, 22)
    for model in (name, name + "2"):
        client.models.upload(model, QUADROTOR)
    robots = client.vector_session(name, count, timeout=PATIENCE)
    robots.step(x[0])
    listed = client.models.list_sessions(name)
    assert sorted(s.session for s in listed) == sorted(robots.ids)
    saved = client.models.export_sessions(name)
    assert client.models.import_sessions(name + "2", saved).imported == count
    with pytest.raises(reflexd.FailedPreconditionError):
        client.models.delete(name)
    client.models.delete(name, force=True)


def test_training_finds_the_weights(client, name):
    x = observations(512, 3)
    reports = []
    job = client.training.train(
        name,
        {"x": x, "y": x @ WEIGHTS.T},
        validation={"x": -x[:8], "y": -x[:8] @ WEIGHTS.T},
        description=linear(3, 1),
        optimizer="sgd",
        learning_rate=0.1,
        epochs=8,
        publish=True,
        on_progress=reports.append,
    )
    assert reports[-1] == job and job.progress.validation_loss < 1e-6
    assert_allclose(client.evaluate(name, np.eye(3)), WEIGHTS.T, atol=1e-3)
    assert [j.id for j in client.training.list(name)] == [job.id]
    client.training.delete(job)
    with pytest.raises(reflexd.NotFoundError):
        client.training.get(job.id)


def test_a_job_that_cannot_start_leaves_no_dataset(client, name):
    client.models.upload(name, KNOWN)
    before = client.training.list_datasets()
    with pytest.raises(reflexd.InvalidArgumentError):
        client.training.train(name, {"x": observations(4, 3)})
    with pytest.raises(ValueError, match="mse, huber"):
        client.training.train(name, {}, loss="msa")
    assert client.training.list_datasets() == before


def test_a_dataset_is_the_same_in_any_layout(client):
    x = np.arange(600_000, dtype=np.float32).reshape(-1, 3)  # Several pieces.
    forms = (x, np.asfortranarray(x), x.astype(np.int64), x.astype(">f8"))
    datasets = [client.training.upload_dataset({"x": form}) for form in forms]
    assert len({dataset.sha256 for dataset in datasets}) == 1
    assert datasets[0].arrays[0].shape == list(x.shape)
    for id in {dataset.id for dataset in datasets}:
        client.training.delete_dataset(id)


def test_a_live_job(client, name):
    training = client.training
    client.models.upload(name, KNOWN)
    x = observations(8, 3)
    batch = {"x": x, "y": x @ WEIGHTS.T + 2}
    assert training.compute_gradients(name, batch).loss == pytest.approx(4, 1e-5)
    job = training.start(name, batch_size=8, request_id=name)
    assert training.start(name, batch_size=8, request_id=name).id == job.id
    assert training.feed(job, batch).loss == pytest.approx(4, 1e-5)
    with pytest.raises(reflexd.InvalidArgumentError):
        training.feed(job, {"x": x})
    with pytest.raises(reflexd.DeadlineExceededError):
        training.wait(job, timeout=0.05)
    training.cancel(job)
    with pytest.raises(reflexd.JobError, match="was cancelled$") as stopped:
        training.wait(job)
    training.resume(stopped.value.job)
    assert training.feed(job, batch).step == 2
    assert not training.publish(job, hold=True).publication.active
    training.finish(job)
    assert training.wait(job).progress.step == 2


def test_waiting_outlives_a_restart(connect, serve):
    server = serve()
    training = connect(server.address, retry_for=PATIENCE).training
    job = training.start("live", description=linear(3, 1))
    watching = threading.Event()

    def restart_and_finish():
        watching.wait(PATIENCE)
        server.restart()
        server.ctl("job", "finish", job.id)

    other = threading.Thread(target=restart_and_finish)
    other.start()
    done = training.wait(job, on_progress=lambda _: watching.set())
    other.join()
    assert done.state == v1.JOB_STATE_SUCCEEDED


def test_a_recording_has_what_was_served(client, name):
    client.models.upload(name, linear(300, 1).encode())
    client.models.update(name, record_rows=2000)
    x = observations(2000, 300)  # Several pieces.
    robots = client.vector_session(name, 2000, timeout=PATIENCE)
    y = robots.step(x)
    recording = client.training.download_recording(name)
    row_of = {id: row for row, id in enumerate(robots.ids)}
    rows = [row_of[recording.session_names[i]] for i in recording.arrays["session"]]
    assert sorted(rows) == list(range(2000))
    assert_array_equal(recording.arrays["x"], x[rows])
    assert_array_equal(recording.arrays["y"], y[rows])


def test_an_absent_server_is_named(connect):
    address = f"127.0.0.1:{free_port()}"
    client = connect(address, retry_for=0.1)
    for call in (client.models.list, lambda: client.models.upload("m", KNOWN)):
        with pytest.raises(reflexd.UnavailableError, match=address) as failure:
            call()
    copy = pickle.loads(pickle.dumps(failure.value))
    assert (copy.code, str(copy)) == (grpc.StatusCode.UNAVAILABLE, str(failure.value))
