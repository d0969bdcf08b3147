"""What earlier releases stored must open, whole. stored_samples.py made it."""

import json
import lzma

import numpy as np
import pytest

import reflexd
from frame_support import pixels
from harness import ROOT, run, wait_for
from learning_support import Aiming, is_over
from reflexd import v1
from stored_samples import (
    BATCH,
    EPISODE,
    joint_targets,
    learning_facts,
    postdate,
    rollout_facts,
    step,
)

STORED = ROOT / "tests/data/stored"


@pytest.fixture(params=sorted(STORED.iterdir()), ids=lambda path: path.name)
def samples(request):
    return request.param


@pytest.fixture
def expected(samples):
    return json.loads((samples / "expected.json").read_text())


def near(values):
    return pytest.approx(values, abs=1e-5)


def beside(path, name):
    return json.loads(path.with_name(name).read_text())


@pytest.fixture
def unpack(request, tmp_path):
    """Restores a dump or a data directory, and gives the flags that serve it."""

    def unpack(path):
        if ".sql" not in path.suffixes:
            run("tar", "-xf", path, "--no-same-owner", "-C", tmp_path)
            return "--data-dir", tmp_path
        database = request.getfixturevalue("database")
        dump = path.read_bytes()
        uri = database.create()
        database.sql(
            uri, (lzma.decompress(dump) if path.suffix == ".xz" else dump).decode()
        )
        return "--store", uri

    return unpack


def check_store(server, expected):
    first = expected["actions"][0]
    with reflexd.Client(server.address) as client, server.inference() as stub:
        for number, marks in enumerate(expected.get("marks", [None, None]), 1):
            action = step(stub, number, marks=marks).outputs[0].values
            assert action == near([first[number]])  # Step 1 is a retry.
        for version, actions in enumerate(expected["actions"], 1):
            assert client.evaluate("m", EPISODE, version=version).ravel() == near(
                actions
            )

        models, training = client.models, client.training
        model = models.get("m")
        assert (model.active_version, model.settings.keep_versions) == (1, 5)
        assert models.get_normalization("m", revision=0).mean == [0, 0]
        again = models.update_normalization(
            "m", EPISODE, prior_count=4, request_id="once"
        )
        assert (again.revision, again.count) == (1, 8)

        done, cancelled = training.list()
        assert done.state == v1.JOB_STATE_SUCCEEDED
        training.resume(cancelled)
        losses = [training.feed(cancelled, BATCH).loss for _ in range(2)]
        assert losses == near(expected["losses"][1:])
        (dataset,) = training.list_datasets()
        job = training.wait(training.start("m", dataset, epochs=1))
        assert job.progress.loss == near(expected["losses"][0])


def test_a_data_directory(serve, samples, expected, tmp_path):
    contents = lzma.decompress((samples / "reflexd.db.xz").read_bytes())
    (tmp_path / "reflexd.db").write_bytes(contents)
    model = f"--model=m={samples / 'model.json'}"
    check_store(serve("--data-dir", tmp_path, model), expected)


def test_a_postgresql_database(serve, unpack, samples, expected):
    check_store(serve(*unpack(samples / "postgresql.sql"), "--session-ttl=0"), expected)


@pytest.mark.parametrize("carrier", ["token", "sessions"])
def test_a_native_file_and_a_session(serve, samples, expected, carrier):
    server = serve(f"--model=m={samples / 'model.safetensors'}")
    states = [(samples / "token").read_bytes()] if carrier == "token" else None
    if carrier == "sessions":
        server.ctl("import", "m", samples / "sessions")
    with server.inference() as stub:
        action = step(stub, 2, states=states).outputs[0].values
    assert action == near(expected["actions"][0][2:3])


def test_a_description_with_a_seed(serve, samples, expected):
    with reflexd.Client(serve(f"--model=m={samples / 'model.json'}").address) as client:
        client.models.update_normalization("m", EPISODE, prior_count=4)
        assert client.evaluate("m", EPISODE).ravel() == near(expected["actions"][0])


@pytest.mark.parametrize("path", sorted(STORED.glob("*/logged_state")))
def test_a_state_with_a_log(serve, path):
    expected = beside(path, "expected.json")
    server = serve(f"--model=m={path.with_name('model.json')}")
    with reflexd.Client(server.address) as client:
        client.models.update_normalization("m", EPISODE, prior_count=4)
        session = client.session("m", "robot", state=path.read_bytes())
        assert session.step(EPISODE[2, 0]) == near(expected["actions"][0][2:3])


@pytest.mark.parametrize("path", sorted(STORED.glob("*/guarded_token")))
def test_a_token_with_its_action(serve, path):
    expected = beside(path, "expected.json")
    server = serve(f"--model=m={path.with_name('model.json')}")
    with reflexd.Client(server.address) as client:
        client.models.update_normalization("m", EPISODE, prior_count=4)
        client.models.update("m", max_action_change=0)
        session = client.session("m", "robot", state=path.read_bytes())
        assert session.step(EPISODE[1, 0]) == near(expected["actions"][0][:1])
        assert session.last.clamped == [["max-action-change"]]


@pytest.mark.parametrize("path", sorted(STORED.glob("*/experience.*")))
def test_an_experience_log(serve, unpack, path):
    actions = beside(path, "expected.json")["actions"][0]
    with reflexd.Client(serve(*unpack(path)).address) as client:
        whole = client.training.download_recording("m")
        arrays = whole.arrays
        assert (whole.session_names, whole.notices) == (["robot"], [])
        assert (arrays["x"] == EPISODE[:3]).all()
        assert arrays["output"].ravel() == near(actions[:3])
        assert arrays["reward"].ravel().tolist() == [0, 1, 2]
        assert (arrays["terminated"][2], arrays["executed"][2]) == (True, 7)
        assert (arrays["final_x"] == EPISODE[3]).all()
        part = client.training.download_recording("m", since=arrays["time"][1, 0])
        assert client.training.compute_gradients("m", part.arrays).loss < 1e-12


@pytest.mark.parametrize("path", sorted(STORED.glob("*/frames.tar.xz")))
def test_a_log_with_frames(serve, unpack, path, tmp_path):
    server = serve(*unpack(path))
    top, wrist = (pixels((tmp_path / f).read_bytes()) for f in ("top.jpg", "wrist.png"))
    with reflexd.Client(server.address) as client:
        arrays = client.training.download_recording("m").arrays
    assert np.array_equal(arrays["joints"], EPISODE[:2])
    assert (arrays["top"] == top).all()
    assert (arrays["wrist"] == np.float32(wrist).transpose(2, 0, 1)[::-1] / 255).all()


@pytest.mark.parametrize("path", sorted(STORED.glob("*/bytes.tar.xz")))
def test_a_log_with_raw_pixels(serve, unpack, path, tmp_path):
    with reflexd.Client(serve(*unpack(path)).address) as client:
        arrays = client.training.download_recording("m").arrays
    assert np.array_equal(arrays["top"], np.load(tmp_path / "top.npy"))


@pytest.mark.parametrize("path", sorted(STORED.glob("*/recording.npz")))
def test_a_recordings_file_but_not_a_newer_one(serve, path, tmp_path):
    server = serve(f"--model=m={path.with_name('model.json')}")
    with reflexd.Client(server.address) as client:
        client.models.update_normalization("m", EPISODE, prior_count=4)
        replay = client.models.replay("m", path, tolerance=1e-5)
    assert replay.identical and replay.summary.steps == 3
    server.ctl("replay", "m", path, "--tolerance=1e-5")
    assert (reflexd.Recording.load(path).arrays["final_x"] == EPISODE[3]).all()

    with np.load(path) as arrays:
        np.savez(newer := tmp_path / "newer.npz", reflexd_recording=2, **arrays)
    with pytest.raises(ValueError, match="format version 2.*upgrade"):
        reflexd.Recording.load(newer)
    for command in ("replay", "m"), ("train", "m", "--data"):
        assert "format version 2" in server.ctl(*command, newer, check=False).stderr


@pytest.mark.parametrize("path", sorted(STORED.glob("*/rollout.tar.xz")))
def test_guards_a_canary_a_shadow_and_their_outcomes(serve, unpack, path):
    with reflexd.Client(serve(*unpack(path)).address) as client:
        found = rollout_facts(client)
        for key, stored in beside(path, "rollout.json").items():
            # A later release may have more to say.
            is_map = isinstance(stored, dict)
            assert found[key] | stored == found[key] if is_map else found[key] == stored
        assert client.session("aim", "new").step([1]) == 2
        assert client.session("aim", "old").step([9]) == 4


def test_newer_outcomes_and_shadows_are_refused(serve, unpack, tmp_path):
    flags = unpack(STORED / "v2/rollout.tar.xz")
    for segment in list(tmp_path.glob("experience/*/*")):
        postdate(segment, record_format=99)
    with reflexd.Client(serve(*flags).address) as client:
        for read in client.models.compare, client.models.get_shadow:
            with pytest.raises(reflexd.FailedPreconditionError, match="99.*upgrade"):
                read("aim")


def check_job(client, path):
    found, stored = learning_facts(client), beside(path, "jobs.json")[path.name]
    assert found["counts"] == stored["counts"]
    assert found["values"] == near(stored["values"])


@pytest.mark.parametrize("path", sorted(STORED.glob("*/job_*")), ids=lambda p: p.name)
def test_a_learning_job_goes_on_to_its_end(serve, unpack, path):
    server = serve(*unpack(path))
    wait_for("the job", lambda: server.events("job_started"))
    with reflexd.Client(server.address) as client:
        check_job(client, path)
        (job,) = client.training.list()
        if "sac" in path.name:  # These come from the stream `exploration`.
            assert any("with 1024 steps in its buffer" in text for text in job.notices)
        with Aiming(client) as robots:
            robots.play_until("the end", lambda: is_over(client, job))
        ended = client.training.get(job)
    assert ended.state == v1.JOB_STATE_SUCCEEDED, ended.error
    assert ended.progress.updates > job.progress.updates and ended.published


@pytest.mark.parametrize("path", sorted(STORED.glob("*/job_*.sql.xz")))
def test_the_weights_that_another_replicas_job_shares(serve, unpack, database, path):
    flags = unpack(path)
    database.sql(
        flags[1],
        "DELETE FROM reflexd.leases; INSERT INTO reflexd.leases SELECT "
        "kind || '/' || id, 'another', now() + '1 day' FROM reflexd.objects "
        "WHERE kind = 'job'",
    )
    server = serve(*flags)
    wait_for("the weights", lambda: server.events("weights_followed"))
    with reflexd.Client(server.address) as client:
        check_job(client, path)
    assert not server.events("job_started")


@pytest.mark.parametrize("path", sorted(STORED.glob("*/robot.yaml")))
def test_a_robots_description_and_the_files_made_from_it(client, path):
    files = {
        "again": reflexd.convert(path.with_name("robot_policy.onnx"), robot=path),
        "converted": path.with_name("robot.onnx"),
        "stored": path.with_name("robot.safetensors"),
    }
    for name, file in files.items():
        client.models.upload(name, file)
        assert joint_targets(client, name) == near(beside(path, "robot.json"))
        model = client.models.get(name)
        assert model.noise.explores and model.control_period == pytest.approx(0.02)
        assert model.outputs[0].element_names == ["hip", "thigh", "calf", "tail"]
