"""A recording has the steps that the robots used, with their outcomes and states."""

import contextlib
import glob
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import reflexd
from client_support import Relay, miss_a_step, observations
from harness import PATIENCE, emulated_gpu, wait_for
from reflexd import v1
from small_policies import policy, standardize

# Whole numbers, so that the sums that `policy` keeps are exact in any order.
X = np.round(observations(600, 3) * 8)


def network(cell="gru"):
    layers = [
        standardize([0, 0, 0], [1, 1, 1]),
        {"type": cell, "hidden": 8},
        {"type": "dense", "out": 2},
    ]
    inputs = [{"name": "input", "shape": [3]}]
    return json.dumps({"inputs": inputs, "seed": 1, "layers": layers}).encode()


@contextlib.contextmanager
def recorded(server, model=None, **settings):
    """Gives a client of a server whose model "m" records."""
    with reflexd.Client(server.address, retry_for=PATIENCE, resend=False) as client:
        client.models.upload("m", model or policy(recurrent=True))
        client.models.update("m", **(settings or {"record": True}))
        yield client


@pytest.fixture
def server(serve):
    return serve("--drain=0s")


@pytest.fixture
def client(server):
    with recorded(server) as client:
        yield client


def robot(client, name="r"):
    return client.session("m", name, timeout=PATIENCE)


def play(session, rows):
    return np.array([session.step(row) for row in rows])


def rows_of(recording, name="r"):
    """One session's rows of each array, and the state that each one is given."""
    arrays = recording.arrays
    own = arrays["session"] == recording.session_names.index(name)
    rows = {k: v[own] for k, v in arrays.items() if v.shape[: own.ndim] == own.shape}
    indices = rows.get("state_index", [])
    rows["state"] = [arrays["states"][i] if i >= 0 else None for i in indices]
    return rows


def download(client, name="r", **selection):
    return rows_of(client.training.download_recording("m", **selection), name)


def assert_exact(rows):
    """Each action of `policy` follows from the recording alone."""
    total = None
    for i, x in enumerate(rows["input"]):
        assert rows["resets"][i] == (rows["started"][i] or rows["state"][i] is not None)
        if rows["resets"][i]:
            total = 0 if rows["started"][i] else rows["state"][i]
        total = total + x
        assert_array_equal(rows["output"][i], total, f"row {i}")


def segments(server):
    # Unlike Path.glob, this allows for a folder that is removed meanwhile.
    found = glob.glob(f"{server.data_dir}/experience/steps.*/*.segment")
    return sorted(map(Path, found))


def steps_on_disk(server):
    """As the headers of the blocks that are whole count them."""
    count = 0
    for path in segments(server):
        data = path.read_bytes()
        while len(data) >= 56:
            records, keys, _, frames = np.frombuffer(data, "<u4", 4, 24).tolist()
            size = 56 + 4 * keys + frames
            count += records if size <= len(data) else 0
            data = data[size:]
    return count


def test_outcomes_and_guards_land_on_their_rows(server, client, connect):
    client.models.update("m", action_max=4)
    before = time.time()
    ones = np.ones((2, 3), np.float32)
    with client.vector_session("m", ["a", "b"], timeout=PATIENCE) as robots:
        robots.step(ones)
        robots.report([1, 10], executed=[[7, 7, 7], [8, 8, 8]])
        robots.step(ones)
        robots.step(ones * [[1], [3]])
        robots.report([3, 30], terminated=[False, True], final_observation=9 * ones)
        robots.step(ones)
        robots.report([4, 40], truncated=[True, False])
    recording = connect(server.address).training.download_recording("m")
    a, b = rows_of(recording, "a"), rows_of(recording, "b")
    assert (a["reward"].tolist(), b["reward"].tolist()) == (
        [1, 0, 3, 4],
        [10, 0, 30, 40],
    )
    assert a["reported"].tolist() == [True, False, True, True]
    assert a["truncated"].tolist() == [False, False, False, True]
    assert b["terminated"].tolist() == [False, False, True, False]
    assert b["started"].tolist() == [True, False, False, True]
    assert b["output"][:, 0].tolist() == [1, 2, 4, 1]
    assert b["executed"][:, 0].tolist() == [8, 2, 4, 1]
    assert b["clamped"].tolist() == [0, 0, v1.GUARD_ACTION_MAX, 0]
    assert (a["final_index"].tolist(), b["final_index"][2]) == ([-1] * 4, 0)
    assert recording.arrays["final_input"].tolist() == [[9, 9, 9]]
    assert before <= a["time"][0] <= a["time"][-1] <= time.time()
    assert recording.notices == []


@pytest.mark.parametrize("recurrent", [True, False])
def test_a_step_that_its_robot_gave_up_on_is_left_out(server, recurrent):
    with (
        recorded(server, policy(recurrent=recurrent)) as client,
        contextlib.closing(Relay(server.address)) as relay,
        reflexd.Client(relay.address, resend=False) as unlucky,
    ):

        def miss():
            miss_a_step(session, relay, "late reply", X[-1])
            relay.release()

        session = robot(unlucky)
        miss()
        actions = [session.step(X[0])]
        session.report(1)
        miss()
        miss()
        actions.append(session.step(X[1]))
        relay.faults.append("lose reply")
        actions.append(session.step(X[2]))
        miss()
        session.reset()
        actions.append(session.step(X[3]))
        session.report(4)
        miss()
        session.close()
        rows = download(client)
        assert_array_equal(rows["input"], X[:4])
        assert_array_equal(rows["output"], actions)
        assert rows["reward"].tolist() == [1, 0, 0, 4]
        assert not rows["gap"].any()
        if recurrent:
            assert rows["resets"].tolist() == [True, False, False, True]

        # What tells of a step may come after the selected time.
        early = download(client, until=rows["time"][1])
        assert (early["reward"].tolist(), early["input"].tolist()) == (
            [1],
            [X[0].tolist()],
        )


@pytest.mark.parametrize("recurrent", [True, False])
def test_a_missed_step_that_is_tried_again_with_its_input_is_one_row(server, recurrent):
    """Both tries have the same mark, as when a simulator waits for its action."""
    with (
        recorded(server, policy(recurrent=recurrent)) as client,
        contextlib.closing(Relay(server.address)) as relay,
        reflexd.Client(relay.address, resend=False) as unlucky,
    ):
        numbers = []
        with robot(unlucky) as session:
            for i, x in enumerate(X[:4]):
                miss_a_step(session, relay, "late reply", x)
                relay.release()
                session.step(x)
                numbers.append(session.last.step)
                if i == 1:
                    session.report(1)
        rows = download(client)
        assert (rows["step"].tolist(), rows["reward"].tolist()) == (
            numbers,
            [0, 1, 0, 0],
        )


@pytest.mark.parametrize("late", [0, 1], ids=["a copy", "a missed step"])
def test_a_step_that_arrives_after_the_close_is_left_out(server, client, late):
    with (
        contextlib.closing(Relay(server.address)) as relay,
        reflexd.Client(relay.address, resend=False) as unlucky,
        robot(unlucky) as session,
    ):
        session.step(X[0])
        session.report(1, terminated=True)
        miss_a_step(session, relay, "late reply", X[-1])
    request = relay.requests[-late]
    request.ClearField("timeout")  # A busy server would refuse the missed step's.
    with server.inference() as stub:
        stub.EvaluateStep(request)
    assert_array_equal(download(client)["input"], X[:1])
    robot(client).step(X[1])
    rows = download(client)
    assert_array_equal(rows["input"], X[:2])
    assert rows["reward"].tolist() == [1, 0]


def test_a_first_step_that_arrives_after_the_close_is_left_out(server, client):
    late = v1.EvaluateStepRequest(
        model="m", sessions=["r"], steps=[0], marks=[7], inputs=[{"values": X[-1]}]
    )
    with server.inference() as stub:
        stub.CloseSessions(
            v1.CloseSessionsRequest(model="m", sessions=["r"], marks=[7])
        )
        stub.EvaluateStep(late)
    robot(client).step(X[0])
    assert_array_equal(download(client)["input"], X[:1])


@pytest.mark.parametrize("earlier_steps", [2, 5])
def test_an_earlier_use_of_its_id_costs_a_robot_no_report(serve, server, earlier_steps):
    """The robot moves to a server that still has the earlier program's session."""
    other = serve("--drain=0s")
    with (
        recorded(server),
        recorded(other) as client,
        contextlib.closing(Relay(server.address)) as relay,
        reflexd.Client(relay.address, resend=False) as moving,
    ):
        earlier = robot(client)
        for x in X[:earlier_steps]:
            earlier.step(x)
            earlier.report(1)
        session = robot(moving)
        session.step(X[9])
        session.report(1, terminated=True)
        relay.backend = other.address
        relay.faults.append("lose request")
        session.step(X[10])
        ended = 'reflexd_episodes_total{model="m",version="1",end="terminated"}'
        assert other.metric(ended) == 1


def test_a_robot_without_marks_tells_by_its_token(server, client):
    def step(number, x, **fields):
        tensor = v1.Tensor(values=x)
        return stub.EvaluateStep(
            v1.EvaluateStepRequest(
                model="m",
                sessions=["r"],
                steps=[number],
                inputs=[tensor],
                return_states=True,
                **fields,
            )
        )

    with server.inference() as stub:
        for _ in range(2):  # The same program runs again.
            first = step(0, X[0])
            step(1, X[-1])
            step(2, X[1], states=first.states)
            step(3, X[2])
            client.close_sessions("m", ["r"])
    rows = download(client)
    assert rows["step"].tolist() == [0, 2, 3] * 2
    assert rows["resets"].tolist() == [True, False, False] * 2
    assert_exact(rows)


def test_any_cut_starts_from_the_exact_state(client):
    session = robot(client)
    play(session, X[:300])
    times = download(client)["time"]
    for first in 1, 255, 256, 299:
        rows = download(client, since=times[first], until=times[299] + 1e-6)
        assert rows["step"].tolist() == list(range(first, 300))
        assert_array_equal(rows["state"][0], X[:first].sum(0))
        assert rows["resets"].sum() == 1
        assert_exact(rows)


def test_a_cut_after_a_clamped_input_has_the_state_that_was_served(server):
    with recorded(server, network(), record=True, max_input_deviation=2) as client:
        session = robot(client)
        play(session, [[0, 1, 0], [50, 0, 0], [1, 0, 0], [0, 0, 1]])
        whole = download(client)
        assert whole["input"][1, 0] == 50
        assert whole["clamped"][1] == v1.GUARD_MAX_INPUT_DEVIATION
        part = client.training.download_recording("m", since=whole["time"][3])
        assert part.arrays["step"].tolist() == [[3]]
        assert client.training.compute_gradients("m", part.arrays).loss < 1e-12


@pytest.mark.parametrize(("cell", "device"), [("gru", "cpu"), ("lstm", "cuda")])
def test_a_policy_has_no_loss_on_its_own_recording(serve, tmp_path, cell, device):
    env = emulated_gpu() if device == "cuda" else None
    server = serve(f"--device={device}", env=env)
    with recorded(server, network(cell), record_rows=20) as client:
        long, short, other = (robot(client, name) for name in ("long", "short", "x"))
        for session, first in (long, 0), (short, 10), (other, 20):
            play(session, X[first : first + 5] / 8)
        for session, count in (long, 12), (short, 3), (other, 5):
            play(session, X[40 : 40 + count] / 8)
        arrays = client.training.download_recording("m").arrays
        assert arrays["mask"].sum() == 20
        # One of the sessions begins in the middle of a column.
        assert np.argwhere(arrays["state_index"] >= 0).tolist() == [
            [0, 0],
            [0, 1],
            [3, 1],
        ]

        assert client.training.compute_gradients("m", arrays).loss < 1e-12
        bare = {name: array for name, array in arrays.items() if "state" not in name}
        assert client.training.compute_gradients("m", bare).loss > 1e-5

        path = tmp_path / "own.npz"
        server.ctl("recording", "m", "-o", path)
        options = "--learning-rate=0", "--window=2", "--batch-size=1"
        said = server.ctl("train", "m", "--data", path, *options).stderr.splitlines()
        assert all(line.startswith("step ") for line in said), "only its progress"
        (job,) = client.training.list()
        assert job.notices == []
        assert max(point.loss for point in client.training.get(job).history) < 1e-12


def test_what_cannot_start_from_the_recorded_state_says_so(server, client, tmp_path):
    play(robot(client), X[:4])
    times = download(client)["time"]
    path = tmp_path / "cut.npz"
    for since, is_cut in (times[0], False), (times[1], True):
        server.ctl("recording", "m", "--since", f"{since:.6f}", "-o", path)
        analysis = server.ctl("analyze", "m", "--data", path)
        assert ("mid-episode" in analysis.stderr) == is_cut

    arrays = reflexd.Recording.load(path).arrays
    sliced = {
        k: v if k in ("states", "state_sizes") else v[1:] for k, v in arrays.items()
    }
    (notice,) = client.training.compute_gradients("m", sliced).notices
    assert "cut in mid-episode" in notice


def test_a_recording_replays_with_a_note_of_its_user(server, client, tmp_path):
    play(robot(client), X[:2])
    recording = client.training.download_recording("m")
    recording.arrays["note"] = np.array("wet floor")
    recording.save(path := tmp_path / "noted.npz")
    assert client.models.replay("m", path).identical
    assert "bit for bit" in server.ctl("replay", "m", path).stdout


def test_no_gradient_passes_through_a_recorded_state(server):
    """So two sequences in one column train as they do side by side."""
    with recorded(server, network("lstm")) as client:
        rows = {"input": X[:6] / 8, "output": X[6:12, :2] / 8}
        rows["state_index"] = np.array([0, -1, -1, 1, -1, -1])
        table = {"states": observations(2, 16)}
        stacked = {name: array[:, None] for name, array in rows.items()}
        beside = {name: np.stack(np.split(a, 2), 1) for name, a in rows.items()}
        gradients = client.training.compute_gradients
        one, two = gradients("m", stacked | table), gradients("m", beside | table)
        assert dict(one.gradient_norms) == pytest.approx(dict(two.gradient_norms), 1e-5)

        for bad, cause in (
            ({}, "needs the recording's array"),
            ({"states": observations(1, 16)}, "from -1 to 0"),
            (table | {"state_sizes": [16, 17]}, "from 0 to 16"),
        ):
            with pytest.raises(reflexd.InvalidArgumentError, match=cause):
                gradients("m", stacked | bad)
        (notice,) = gradients("m", stacked | {"states": observations(2, 5)}).notices
        assert "another model" in notice


def test_after_a_crash_the_steps_come_back_and_replay_bit_for_bit(server):
    with recorded(server, network()) as client:
        session, other = robot(client), robot(client, "other")
        actions = []
        for i, x in enumerate(X[:12]):
            if i == 4:
                client.models.update_normalization("m", X[:50], prior_count=50)
            if i == 8:
                # Nobody asks for these steps, and yet they reach the disk.
                wait_for("a flush", lambda: steps_on_disk(server) == 16)
                server.kill()
                server.start()
            actions.append(session.step(x))
            other.step(-x)
            session.report(i)
        session.close()
        recording = client.training.download_recording("m", sessions="r")
        assert recording.session_names == ["r"]
        rows = rows_of(recording)
        assert_array_equal(rows["output"], actions)
        assert rows["reward"].tolist() == list(range(12))
        assert rows["revision"].tolist() == [0] * 4 + [1] * 8
        assert rows["resets"].tolist() == [True] + [False] * 11

        # A cut is exact only if running the steps again gives their very bits.
        for first in 2, 6, 10:
            part = client.training.download_recording("m", since=rows["time"][first])
            assert (rows_of(part)["step"][0], part.notices) == (rows["step"][first], [])


def test_damage_costs_only_its_own_blocks(server, client):
    session = robot(client)
    ends = []
    for i in range(5):
        session.step(X[i])
        download(client)  # Each step gets a block.
        (path,) = segments(server)
        ends.append(path.stat().st_size)
    server.kill()
    data = bytearray(path.read_bytes())
    data[ends[0] + 10] ^= 1  # In the second block's header.
    path.write_bytes(data[:-7])
    server.start()
    session.step(X[5])
    recording = client.training.download_recording("m")
    rows = rows_of(recording)
    assert rows["step"].tolist() == [0, 2, 3, 5]
    assert rows["gap"].tolist() == [False, True, False, True]
    assert_exact(rows)
    (notice,) = recording.notices
    assert "damaged in 2 places" in notice


def test_the_log_stays_within_its_size_and_age_and_goes_with_its_model(server):
    limit = 1 << 20
    model = policy(size=64)
    with recorded(server, model, record=True, record_max_bytes=limit) as client:
        with pytest.raises(reflexd.InvalidArgumentError, match="at least 1048576"):
            client.models.update("m", record_max_bytes=1000)
        robots = client.vector_session("m", 64, timeout=PATIENCE)
        x = observations(100, 64, 64)
        for rows in x:
            robots.step(rows)
            if robots.last.step % 10 == 9:
                latest = download(client, robots.ids[0], sessions=robots.ids[0])
                assert sum(path.stat().st_size for path in segments(server)) <= limit
        assert 10 < len(latest["input"]) < 50
        assert_array_equal(latest["input"], x[-len(latest["input"]) :, 0])

        client.models.update("m", record=False)
        robots.step(x[0])
        assert download(client, robots.ids[0])["step"][-1] == 99
        client.models.update("m", record_max_seconds=1)
        wait_for("the steps to age", lambda: not segments(server))

        client.models.update("m", record=True, record_max_seconds=0)
        robots.step(x[0])
        wait_for("a flush", lambda: segments(server))
        client.models.delete("m", force=True)
        client.models.upload("m", model)
        client.models.update("m", record=True)
        with pytest.raises(reflexd.FailedPreconditionError, match="served no step"):
            client.training.download_recording("m")
        wait_for("the log's removal", lambda: not segments(server))


@contextlib.contextmanager
def stopped(server):
    """So that no flush comes between two changes of its files."""
    server.process.send_signal(signal.SIGSTOP)
    os.waitpid(server.process.pid, os.WUNTRACED)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def test_a_log_that_cannot_be_written_stops_nothing_else(server, client):
    session = robot(client)
    play(session, X[:2])
    download(client)
    folder = server.data_dir / "experience"
    with stopped(server):
        folder.rename(server.data_dir / "aside")
        folder.touch()  # No segment can be made below a file.
    play(session, X[2:5])
    client.models.upload("other", policy())
    dropped = 'reflexd_log_dropped_records_total{model="m",stream="steps"}'
    wait_for("the steps to be dropped", lambda: server.metric(dropped) == 3)
    assert server.events("log_stopped")

    with stopped(server):
        folder.unlink()
        (server.data_dir / "aside").rename(folder)
    play(session, X[5:7])
    recording = client.training.download_recording("m")
    rows = rows_of(recording)
    assert rows["step"].tolist() == [0, 1, 5, 6]
    assert rows["gap"].tolist() == [False, False, True, False]
    assert_exact(rows)
    assert "drop 3 steps" in recording.notices[0]


def test_record_rows_keeps_its_rows_off_the_disk(serve, server):
    with recorded(server, record_rows=3) as client:
        session = robot(client)
        play(session, X[:10])
        rows = download(client)
        assert rows["step"].tolist() == [7, 8, 9]
        assert_exact(rows)
        assert not segments(server)
        client.models.update("m", record_rows=0)
        client.models.update("m", record_rows=3)
        session.step(X[10])
        assert download(client)["step"].tolist() == [10]
    with recorded(serve("--data-dir=none")) as client:
        play(robot(client), X[:2])
        assert_array_equal(download(client)["input"], X[:2])


def test_replicas_share_one_log_that_outlives_them(serve, database):
    flags = "--store", database.create(), "--drain=0s"
    first, second = serve(*flags), serve(*flags)
    with (
        recorded(first),
        contextlib.closing(Relay(first.address)) as relay,
        reflexd.Client(relay.address, resend=False) as moving,
        reflexd.Client(second.address) as client,
    ):
        wait_for("the model", client.models.list)
        client.models.update("m", record=True)
        session = robot(moving)
        for i in range(3):
            session.step(X[i])
            session.report(i)
            assert download(client)["step"].tolist() == list(range(i + 1))

        # Both replicas run this step, and count the report that it brings.
        state = session.state
        relay.faults.append("late reply")
        with ThreadPoolExecutor() as pool:
            stepping = pool.submit(session.step, X[3])
            assert relay.holding.wait(PATIENCE)
            copy = v1.EvaluateStepRequest()
            copy.CopyFrom(relay.requests[-1])
            copy.states[:] = [state]
            with second.inference() as stub:
                stub.EvaluateStep(copy)
            relay.release()
            stepping.result()
        session.report(3)
        assert download(client)["step"].tolist() == list(range(4))
        relay.backend = second.address
        first.kill()
        session.step(X[4])
        rows = download(client, sessions=["r", "absent"])
        assert rows["reward"].tolist() == [0, 1, 2, 3, 0]
        assert rows["resets"].tolist() == [True, False, False, False, False]
        assert_exact(rows)
        assert download(client, since=rows["time"][4])["step"].tolist() == [4]

        # Steps wait in memory while the database is away.
        database.stop()
        try:
            session.step(X[5])
            wait_for("a failed write", lambda: second.events("log_stopped"))
        finally:
            database.start()
        wait_for("the database", lambda: second.events("log_resumed"))
        second.stop(signal.SIGINT)
        second.start()
        with reflexd.Client(second.address) as client:
            assert_array_equal(download(client)["input"], X[:6])
            client.models.delete("m", force=True)
        count = "SELECT count(*) FROM reflexd.log_blocks"
        wait_for("the log's removal", lambda: database.sql(flags[1], count) == "0")


def test_a_log_in_the_database_stays_within_its_size_and_age(serve, database):
    uri, limit = database.create(), 1 << 20
    stored = "SELECT sum(length(data)) FROM reflexd.log_blocks WHERE stream = 'steps'"
    server = serve("--store", uri)
    with recorded(
        server, policy(size=64), record=True, record_max_bytes=limit
    ) as client:
        robots = client.vector_session("m", 64, timeout=PATIENCE)
        for rows in observations(60, 64, 64):
            robots.step(rows)
            if robots.last.step % 3 == 2:
                latest = download(client, robots.ids[0], sessions=robots.ids[0])
        assert limit / 2 < int(database.sql(uri, stored)) <= limit
        assert latest["step"][0] > 0 and latest["step"][-1] == 59
        client.models.update("m", record_max_seconds=1)
        wait_for("the steps to age", lambda: not database.sql(uri, stored))


def test_reflexctl_selects_by_session_and_time(server, client, tmp_path):
    for name in "007", "größe", "other":
        play(robot(client, name), X[:3])
    times = download(client, "007")["time"]
    path = tmp_path / "fall.npz"

    def save(*words, **options):
        env = {"TZ": "<+02>-2"}
        return server.ctl("recording", "m", "-o", path, *words, env=env, **options)

    save("--session", "007", "--session", "größe", "--since", "10m")
    with np.load(path) as file:
        assert file["session_names"].tolist() == ["007", "größe"]
        assert_array_equal(file["time"][:, 0], times)

    moment = datetime.fromtimestamp(times[1], UTC)
    local = moment + timedelta(hours=2)
    for since in f"{times[1]:.6f}", moment.isoformat(), f"{local:%Y-%m-%d %H:%M:%S.%f}":
        save("--since", since, "--until", f"{times[2]:.6f}")
        with np.load(path) as file:
            assert file["step"].tolist() == [[1]], since

    for words, cause in (
        (["--since", "noon"], "is no time"),
        (["--since", "1m", "--until", "2m"], "before --since"),
        (["--session", "absent"], "no recorded step of session 'absent'"),
        (["--until", "2020-01-01"], "no recorded step before"),
    ):
        assert cause in save(*words, check=False).stderr
    assert download(client, "007", since=moment)["step"][0] == 1
    assert download(client, "007", since=timedelta(minutes=10))["step"][0] == 0
    with pytest.raises(reflexd.InvalidArgumentError, match="before 'since'"):
        client.training.download_recording("m", since=2, until=1)


def test_steps_with_other_ports_are_left_out_with_a_notice(client):
    play(robot(client, "old"), X[:2])
    client.models.upload("m", policy(port="time"), allow_port_change=True)
    play(robot(client), X[:1])
    recording = client.training.download_recording("m")
    assert recording.session_names == ["r"]
    assert recording.notices[0].startswith("2 steps are left out")
    assert_array_equal(recording.arrays["time"], X[:1])  # A port keeps its name.
    assert recording.arrays["time_"].dtype == np.float64
    assert_exact(download(client, "old", sessions="old"))
