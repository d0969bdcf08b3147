"""A recording, run again through its own version or through another."""

import contextlib
import json
import sqlite3

import grpc
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import reflexd
from client_support import Relay, miss_a_step, observations, play
from harness import PATIENCE, emulated_gpu, wait_for
from reflexd import v1
from small_policies import JOINTS, policy, standardize

# Whole numbers, so that the sums that `policy` keeps are exact in any order.
X = np.round(observations(300, 3) * 8)


def network(seed=1, recurrent=True):
    layers = [
        standardize([0, 0, 0], [8, 8, 8]),
        {"type": "gru", "hidden": 8} if recurrent else {"type": "dense", "out": 8},
        {"type": "dense", "out": 3},
    ]
    inputs = [{"name": "joint_position", "shape": [3]}]
    return json.dumps({"inputs": inputs, "seed": seed, "layers": layers}).encode()


@pytest.fixture
def client(server):
    # A late copy of a step could reach the next test's model of the same name.
    with reflexd.Client(server.address, resend=False) as client:
        yield client
        client.models.delete("m", force=True)


def deploy(client, model, *others, **settings):
    """Returns the numbers of the model's version, and of others that are held."""
    first = client.models.upload("m", model).version
    client.models.update("m", record=True, **settings)
    return first, *(client.models.upload("m", m, hold=True).version for m in others)


def download(client, **selection):
    return client.training.download_recording("m", **selection)


def from_row(client, row):
    """The recording of one session, from that row of it on."""
    times = download(client).arrays["time"].reshape(-1)
    return download(client, since=times[row])


def revise(client, mean):
    samples = observations(50, 3) * 8 + mean
    return client.models.update_normalization("m", samples, prior_count=10).revision


@pytest.mark.parametrize("recurrent", [True, False])
def test_after_a_crash_a_robot_replays_bit_for_bit(serve, tmp_path, recurrent):
    server = serve()
    actions, revisions = [], []
    with (
        reflexd.Client(server.address) as client,
        contextlib.closing(Relay(server.address)) as relay,
        reflexd.Client(relay.address, resend=False) as unlucky,
    ):
        guards = {"action_max": 0.2, "max_action_change": 0.25}
        deploy(client, network(recurrent=recurrent), max_input_deviation=2, **guards)
        other = client.session("m", "other", timeout=PATIENCE)
        robot = unlucky.session("m", "007", timeout=PATIENCE)
        for i, x in enumerate(X):
            if i % 70 == 30:
                revise(client, i / 50)
            if i in (40, 100, 280):
                fault = "late request" if i == 100 else "late reply"
                miss_a_step(robot, relay, fault, -x)
                relay.release()
            if i % 50 == 20:
                relay.faults.append("lose reply")
            actions.append(robot.step(x))
            revisions.append(robot.last.revisions[0])
            robot.report(i, terminated=i == 9)
            other.step(-x)
        robot.close()
        assert server.metric('reflexd_step_retries_total{model="m"}') > 0
        download(client)  # Then nothing is left that a crash may lose.
        server.kill()
    server.start()

    path = tmp_path / "fall.npz"
    server.ctl("recording", "m", "--session", "007", "-o", path)
    printed = server.ctl("replay", "m", path)
    assert printed.stdout.endswith("the same in 300 steps, bit for bit\n")
    assert printed.stderr == ""
    with reflexd.Client(server.address) as client:
        replay = client.models.replay("m", path)
    assert replay.identical and replay.summary.approximate_steps == 0
    assert replay.outputs["output"].tobytes() == np.array(actions).tobytes()
    arrays = reflexd.Recording.load(path).arrays
    assert arrays["reward"].reshape(-1).tolist() == list(range(300))
    assert arrays["revision"].reshape(-1).tolist() == revisions
    assert len(set(revisions)) == 5
    assert np.bitwise_or.reduce(arrays["clamped"], axis=None) == 2 + 4 + 8


def test_another_version_shows_where_and_by_how_much(server, client, connect, tmp_path):
    bent = json.loads(policy(names=JOINTS))
    bent["layers"][0]["parameters"]["weights"][1][1] = 1.5
    _, second = deploy(client, policy(names=JOINTS), json.dumps(bent).encode())
    play(client, [[1, 0, 1], [1, 0, 1]], "same")
    play(client, [[1, 0, 1], [1, 2, 1], [1, -8, 1], [1, 4, 1]], "007")
    client.models.revoke("m", second)
    held = client.session("m", "open", timeout=PATIENCE)
    held.step([0, 0, 0])
    recording = download(client, sessions=["same", "007"])
    steps = server.metric('reflexd_steps_total{model="m"}')

    replay = connect(server.address).models.replay("m", recording, version=second)
    assert replay.differences.tolist() == [0, 0, 0, 1, 4, 2]
    assert replay.outputs["output"][:, 1].tolist() == [0, 0, 0, 3, -12, 6]
    assert [(s.session, s.different_steps) for s in replay.sessions] == [
        ("007", 3),
        ("same", 0),
    ]
    assert not replay.identical and replay.notices == []
    assert replay.summary.root_mean_square == pytest.approx(np.sqrt(21 / 18))
    assert server.metric('reflexd_steps_total{model="m"}') == steps
    assert [(s.session, s.step) for s in client.models.list_sessions("m")] == [
        ("open", 0)
    ]

    path = tmp_path / "fall.npz"
    recording.save(path)
    command = ("replay", "m", path, "--version", second)
    result = json.loads(server.ctl(*command, "--json").stdout)
    assert result["versions"] == [second]
    assert result["summary"]["first"]["step"] == 1
    assert result["summary"]["largest"] == {
        "session": "007",
        "step": 2,
        "time": recording.arrays["time"][4],
        "output": "output",
        "element": 1,
        "element_name": "knee",
        "recorded": -8,
        "replayed": -12,
        "difference": 4,
    }
    assert max(point["difference"] for point in result["plot"]) == 4
    lines = server.ctl(*command).stdout.splitlines()
    assert lines[-1].endswith("differ in 3 of 6 steps, by up to 4 in output[knee]")
    assert lines[5].split()[:6] == ["output[knee]", "1.871", "4", "-8", "-12", "007"]
    assert lines[7].split() == ["4", "|", "*"]
    tolerant = json.loads(server.ctl(*command, "--tolerance=2", "--json").stdout)
    assert tolerant["summary"]["different_steps"] == 1


@pytest.mark.parametrize("recurrent", [True, False])
def test_another_version_gives_what_its_session_would_have_got(client, recurrent):
    settings = {"max_action_change": 0.1, "action_min": -0.3, "reset_every": 7}
    _, second = deploy(client, network(recurrent=recurrent), network(2), **settings)
    play(client, X[:30] / 20)
    replay = client.models.replay("m", download(client), version=second)
    served = play(client, X[:30] / 20, "again", version=second)
    assert_array_equal(replay.outputs["output"].reshape(-1, 3), served)
    assert replay.notices == []
    # Each session now has steps where `reset_every` restarted it, on two versions.
    assert client.models.replay("m", download(client)).identical


def test_in_mid_episode_only_the_recorded_version_is_exact(client):
    _, second = deploy(client, policy(recurrent=True), policy(recurrent=True, gain=2))
    with client.session("m", "r", timeout=PATIENCE) as robot:
        for i, x in enumerate(X[:20]):
            robot.step(x)
            robot.report(0, truncated=i == 14)
    recording = from_row(client, 10)
    own = client.models.replay("m", recording)
    assert own.identical and own.notices == [] and not own.approximate.any()

    other = client.models.replay("m", recording, version=second)
    assert other.approximate[:, 0].tolist() == [True] * 5 + [False] * 5
    sums = np.concatenate([X[10:15].cumsum(0), X[15:20].cumsum(0)])
    assert_array_equal(other.outputs["output"][:, 0], 2 * sums)
    (notice,) = other.notices
    assert notice.startswith("5 steps are approximate") and "mid-episode" in notice


def test_an_action_that_was_bounded_from_one_before_the_recording(client):
    deploy(client, policy(), max_action_change=1)
    play(client, [[0, 0, 0], *[[9, 0, 0]] * 4])
    replay = client.models.replay("m", from_row(client, 2))
    assert_array_equal(replay.outputs["output"][:, 0], [np.nan, 3, 4])
    assert replay.identical and replay.summary.skipped_steps == 1
    assert "max-action-change" in replay.notices[0]


def test_a_recording_that_starts_where_a_guarded_robot_was_moved(client):
    models = [policy(recurrent=True)] * 2
    _, second = deploy(client, *models, max_action_change=1)
    with client.session("m", "r", timeout=PATIENCE) as robot:
        robot.step([9, 0, 0])
        client.models.activate("m", second, now=True)
        assert [robot.step([0, 0, 0])[0] for _ in range(3)] == [8, 7, 6]
    replay = client.models.replay("m", from_row(client, 1))
    assert_array_equal(replay.differences.ravel(), [np.nan, 0, 0])


def test_guards_that_were_set_later(server, client):
    deploy(client, policy())
    play(client, [[1, 0, 0], [5, 0, 0], [2, 0, 0]])
    recording = download(client)
    client.models.update("m", action_max=3)
    replay = client.models.replay("m", recording)
    assert replay.differences.tolist() == [0, 2, 0]
    assert "guards that are in force now" in replay.notices[0]
    assert client.models.replay("m", recording, unguarded=True).identical

    client.models.update("m", on_violation="refuse")
    replay = client.models.replay("m", recording)
    assert_array_equal(replay.differences, [0, np.nan, 0])
    assert not replay.identical and "step 1 of session 'r'" in replay.notices[0]
    series = 'reflexd_guard_violations_total{model="m",guard="action-max",verdict="%s"}'
    assert server.metric(series % "clamped") == server.metric(series % "refused") == 0


def test_statistics_that_are_gone(serve):
    server = serve("--drain=0s")
    with reflexd.Client(server.address, retry_for=PATIENCE) as client:
        deploy(client, network(recurrent=False))
        for mean in (1, 2, 3):
            play(client, X[:4], f"r{mean}")
            revise(client, mean)
        recording = download(client)
        server.stop()
        # As the store does to all but the last 10,000.
        with contextlib.closing(sqlite3.connect(server.data_dir / "reflexd.db")) as db:
            db.execute("DELETE FROM revisions WHERE revision = 1")
            db.commit()
        server.start()
        replay = client.models.replay("m", recording)
    assert replay.approximate.tolist() == [False] * 4 + [True] * 4 + [False] * 4
    assert_array_equal(replay.differences > 0, replay.approximate)
    (notice,) = replay.notices
    assert notice.startswith("4 steps are approximate") and "statistics" in notice


def test_a_version_that_is_gone(server, client, tmp_path):
    (first,) = deploy(client, policy())
    play(client, X[:3])
    recording = download(client)
    client.models.delete("m")
    (second,) = deploy(client, policy())
    with pytest.raises(reflexd.NotFoundError, match=f"from version {first}, which"):
        client.models.replay("m", recording)
    assert client.models.replay("m", recording, version=second).identical
    recording.arrays["version"][2] = second
    replay = client.models.replay("m", recording)
    assert (replay.summary.steps, replay.summary.skipped_steps) == (1, 2)
    assert f"no longer has version {first}" in replay.notices[0]


def test_a_recording_of_the_first_release(client):
    deploy(client, policy(recurrent=True))
    play(client, X[:6])
    old = ("input", "output", "resets", "mask", "started", "session", "step", "version")
    arrays = {name: download(client).arrays[name] for name in old}
    assert client.models.replay("m", reflexd.Recording(arrays, ["r"])).identical
    late = reflexd.Recording({k: v[2:] for k, v in arrays.items()}, ["r"])
    replay = client.models.replay("m", late)
    assert replay.approximate.all() and "has no state there" in replay.notices[0]


@pytest.mark.parametrize("port", ["step", "time", "session_names", "../arm/joints"])
def test_a_port_with_an_awkward_name(server, client, tmp_path, port):
    deploy(client, policy(recurrent=True, port=port))
    play(client, X[:5], "ünï/côde")
    server.ctl("recording", "m", "-o", tmp_path / "cli.npz")
    download(client).save(tmp_path / "python.npz")
    with np.load(tmp_path / "cli.npz") as a, np.load(tmp_path / "python.npz") as b:
        assert sorted(a) == sorted(b)
    for path in tmp_path.iterdir():
        assert client.models.replay("m", path).identical
        printed = server.ctl("replay", "m", path).stdout
        assert "ünï/côde" in printed and printed.endswith("bit for bit\n")


def test_arrays_that_were_saved_in_other_types(server, client, tmp_path):
    deploy(client, policy(recurrent=True))
    play(client, X[:5])
    types = {"input": ">f8", "step": "u2", "session": "f4", "started": "i1"}
    arrays = {
        k: v.astype(types.get(k, v.dtype)) for k, v in download(client).arrays.items()
    }
    path = tmp_path / "edited.npz"
    np.savez_compressed(path, session_names=["r"], **arrays)
    assert client.models.replay("m", path).identical
    assert server.ctl("replay", "m", path).stdout.endswith("bit for bit\n")


@pytest.mark.parametrize(
    ("name", "edit", "cause"),
    [
        ("session", None, "no array 'session'"),
        ("input", None, "no array for its input 'input'"),
        ("output", None, "the recording has none of them"),
        ("states", None, "'states' has no such row"),
        ("session", lambda a: a + 1, "1 'session_names'"),
        ("version", lambda a: a * 0, "versions count from 1"),
        ("step", lambda a: a[1:], "array 'step' has the shape"),
        ("time", lambda a: a * np.inf, "no time"),
        ("mask", lambda a: ~a, "has no steps"),
        ("input", lambda a: a[..., :2], r"its port needs \[4, 1, 3\]"),
        ("input", lambda a: a * np.nan, "step 2 of session 'r': value 0 of input"),
        ("output", lambda a: a * np.nan, "output 'output' is not finite"),
        ("states", lambda a: a[:, :2], "its state has 2 values"),
        ("states", lambda a: a * np.nan, "its state is not finite"),
        ("state_index", lambda a: a + 2**40, "no such row"),
    ],
)
def test_a_damaged_recording_is_refused(client, name, edit, cause):
    deploy(client, policy(recurrent=True))
    play(client, X[:6])
    recording = from_row(client, 2)
    array = recording.arrays.pop(name)
    if edit:
        recording.arrays[name] = edit(array)
    with pytest.raises(reflexd.InvalidArgumentError, match=cause):
        client.models.replay("m", recording)


def test_bad_requests_are_refused(server, client, tmp_path):
    _, swapped = deploy(client, policy(names=JOINTS), policy(names=JOINTS[::-1]))
    play(client, X[:2])
    path = tmp_path / "fall.npz"
    download(client).save(path)
    (tmp_path / "cut.npz").write_bytes(path.read_bytes()[:-100])
    np.savez(tmp_path / "data.npz", input=X, output=X)
    for arguments, cause in [
        (("m", path, "--version", swapped), "another order"),
        (("m", path, "--version", 10**6), "has no version 1000000"),
        (("m", path, "--version", 0), "count from 1"),
        (("m", path, "--output", "value"), "not 'value'"),
        (("m", path, "--tolerance", -1), "0 or more"),
        (("other", path), "no model"),
        (("m", tmp_path / "cut.npz"), "cut short"),
        (("m", tmp_path / "data.npz"), "no recording"),
        (("m", tmp_path / "fall.mcap"), "as an .npz"),
    ]:
        result = server.ctl("replay", *arguments, check=False)
        assert result.returncode != 0 and cause in result.stderr, result.stderr
    for name, cause in ("cut.npz", "cut short"), ("data.npz", "no recording"):
        with pytest.raises(ValueError, match=cause):
            client.models.replay("m", tmp_path / name)

    with grpc.insecure_channel(server.address) as channel:
        for pieces, cause in [
            ([{"shape": [2**36]}], "select fewer sessions"),
            ([{"shape": [2**40, 2**40]}], "too large"),
            ([{"shape": [-1]}], "too large"),
            ([{"shape": [1], "values": [1, 2]}], "more values"),
            ([{"shape": [2], "raw": b"12345"}], "too few values"),
            ([{"shape": [2]}, {"shape": [2]}], "given twice"),
            ([{"shape": [2]}, {"dtype": v1.DATA_TYPE_BOOL}], "several types"),
            ([{"shape": [2], "dtype": 99}], "does not know dtype"),
        ]:
            arrays = [v1.Tensor(name="input", **piece) for piece in pieces]
            request = v1.ReplayRecordingRequest(model="m", arrays=arrays)
            with pytest.raises(grpc.RpcError) as refusal:
                v1.ModelsStub(channel).ReplayRecording(iter([request]))
            assert cause in refusal.value.details()


def test_a_robots_token_cannot_replay(serve, tmp_path):
    secrets = {role: f"the-long-secret-of-an-{role}" for role in ("robot", "operator")}
    tokens = tmp_path / "tokens"
    tokens.write_text("".join(f"{k} {k} {v}\n" for k, v in secrets.items()))
    server = serve("--tokens", tokens)
    with (
        reflexd.Client(server.address, token=secrets["operator"]) as operator,
        reflexd.Client(server.address, token=secrets["robot"]) as robot,
    ):
        deploy(operator, policy())
        play(robot, X[:2])
        recording = download(operator)
        assert operator.models.replay("m", recording).identical
        with pytest.raises(reflexd.PermissionDeniedError):
            robot.models.replay("m", recording)


def test_on_the_emulated_gpu(serve):
    server = serve("--device=cuda", env=emulated_gpu())
    with reflexd.Client(server.address) as client:
        deploy(client, network(), action_max=0.2)
        robots = client.vector_session("m", 3, timeout=PATIENCE)
        for i in range(6):
            if i == 3:
                revise(client, 1)
            robots.step(X[3 * i : 3 * i + 3])
        replay = client.models.replay("m", download(client))
    assert replay.identical and replay.summary.steps == 18


def test_on_another_replica(serve, database):
    first, second = (
        serve("--store", url, "--drain=0s") for url in [database.create()] * 2
    )
    with reflexd.Client(first.address) as here, reflexd.Client(second.address) as there:
        deploy(here, network())
        with here.session("m", "r", timeout=PATIENCE) as robot:
            for i, x in enumerate(X[:9]):
                robot.step(x)
                if i % 3 == 2:
                    revise(here, i)
        wait_for("the other replica to have the model", there.models.list)
        replay = there.models.replay("m", download(here))
    assert replay.identical and replay.summary.steps == 9
