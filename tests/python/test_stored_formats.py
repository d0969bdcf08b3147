"""What earlier releases stored must open, whole. stored_samples.py made it."""

import json
import lzma

import numpy as np
import pytest

import reflexd
from frame_support import pixels
from harness import ROOT, run
from reflexd import v1
from stored_samples import BATCH, EPISODE, step

STORED = ROOT / "tests/data/stored"


@pytest.fixture(params=sorted(STORED.iterdir()), ids=lambda path: path.name)
def samples(request):
    return request.param


@pytest.fixture
def expected(samples):
    return json.loads((samples / "expected.json").read_text())


def near(values):
    return pytest.approx(values, abs=1e-5)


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


def test_a_postgresql_database(serve, samples, expected, database):
    uri = database.create()
    database.sql(uri, (samples / "postgresql.sql").read_text())
    check_store(serve("--store", uri, "--session-ttl=0"), expected)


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
    expected = json.loads(path.with_name("expected.json").read_text())
    server = serve(f"--model=m={path.with_name('model.json')}")
    with reflexd.Client(server.address) as client:
        client.models.update_normalization("m", EPISODE, prior_count=4)
        session = client.session("m", "robot", state=path.read_bytes())
        assert session.step(EPISODE[2, 0]) == near(expected["actions"][0][2:3])


@pytest.mark.parametrize("path", sorted(STORED.glob("*/guarded_token")))
def test_a_token_with_its_action(serve, path):
    expected = json.loads(path.with_name("expected.json").read_text())
    server = serve(f"--model=m={path.with_name('model.json')}")
    with reflexd.Client(server.address) as client:
        client.models.update_normalization("m", EPISODE, prior_count=4)
        client.models.update("m", max_action_change=0)
        session = client.session("m", "robot", state=path.read_bytes())
        assert session.step(EPISODE[1, 0]) == near(expected["actions"][0][:1])
        assert session.last.clamped == [["max-action-change"]]


@pytest.mark.parametrize("path", sorted(STORED.glob("*/experience.*")))
def test_an_experience_log(serve, request, path, tmp_path):
    actions = json.loads(path.with_name("expected.json").read_text())["actions"][0]
    if path.suffix == ".sql":
        database = request.getfixturevalue("database")
        flags = "--store", database.create()
        database.sql(flags[1], path.read_text())
    else:
        run("tar", "-xf", path, "--no-same-owner", "-C", tmp_path)
        flags = "--data-dir", tmp_path
    with reflexd.Client(serve(*flags).address) as client:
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
def test_a_log_with_frames(serve, path, tmp_path):
    run("tar", "-xf", path, "--no-same-owner", "-C", tmp_path)
    top, wrist = (pixels((tmp_path / f).read_bytes()) for f in ("top.jpg", "wrist.png"))
    with reflexd.Client(serve("--data-dir", tmp_path).address) as client:
        arrays = client.training.download_recording("m").arrays
    assert np.array_equal(arrays["joints"], EPISODE[:2])
    assert (arrays["top"] == top).all()
    assert (arrays["wrist"] == np.float32(wrist).transpose(2, 0, 1)[::-1] / 255).all()


@pytest.mark.parametrize("path", sorted(STORED.glob("*/bytes.tar.xz")))
def test_a_log_with_raw_pixels(serve, path, tmp_path):
    run("tar", "-xf", path, "--no-same-owner", "-C", tmp_path)
    with reflexd.Client(serve("--data-dir", tmp_path).address) as client:
        arrays = client.training.download_recording("m").arrays
    assert np.array_equal(arrays["top"], np.load(tmp_path / "top.npy"))
