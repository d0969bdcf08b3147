"""Chunk sessions of every client, on a real server.

A loaded machine may make any reply late, so a test in real time allows for ticks
without an action, and runs until it has seen enough.
"""

import contextlib
import itertools
import json
import re
import signal
import time

import numpy as np
import pytest

import reflexd
from any_robot import KINDS
from chunk_support import chunk_robot_on, paced, planner
from client_support import Relay
from harness import PATIENCE, ROOT, reflexctl, wait_for
from proxy import running_proxy
from small_policies import JOINTS, policy

every_client = pytest.mark.parametrize("kind", KINDS)
RATE = 100
_names = (f"m{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def server(serve_module, unix_socket):
    return serve_module("--drain=0s", f"--unix-socket={unix_socket}")


@pytest.fixture
def upload(client):
    def upload(model, **settings):
        client.models.upload(name := next(_names), model)
        if settings:
            client.models.update(name, **settings)
        return name

    return upload


def echo_of_history(ticks, horizon):
    """Every action is the whole history."""
    model = json.loads(planner(horizon, size=ticks, slope=0, observation_history=ticks))
    model["inputs"][0]["shape"] = [ticks, 1]
    model["layers"].insert(0, {"type": "reshape", "shape": [ticks]})
    return json.dumps(model).encode()


def is_late(action):
    return isinstance(action, str) and action.startswith("DEADLINE_EXCEEDED")


@every_client
@pytest.mark.parametrize("door", ["tcp", "shared memory"])
def test_each_action_falls_on_its_tick(server, upload, unix_socket, kind, door):
    address = server.address if door == "tcp" else f"unix:{unix_socket}"
    # The action is the tick that it is planned for, plus the observation's.
    name = upload(planner(20, size=2))
    with chunk_robot_on(kind, address, name, RATE, blend=False) as robot:
        assert robot.step([0, 0]) == [0, 0]
        ticks, used = [0], set()
        for _ in paced(RATE):
            action = robot.step([1000 * len(ticks), 0])
            ticks.append(robot.info()[0])
            if is_late(action):
                continue
            observed = int(action[0] // 1000)
            assert action[1] == ticks[-1] - ticks[observed]
            used.add(observed)
            if len(used) == 3:
                break
        assert len(used) == 3
        robot.reset()
        assert robot.step([7, 7]) == [7, 7]
        assert robot.info() == (0, 1)
        robot.close()


@every_client
def test_a_late_reply_holds_up_no_step_and_repeats_no_action(server, upload, kind):
    name = upload(planner(20))
    with (
        contextlib.closing(Relay(server.address)) as relay,
        chunk_robot_on(kind, relay.address, name, RATE) as robot,
    ):
        assert robot.step([0]) == [0]
        relay.faults.extend(["late request"] * 1000)
        for _ in paced(RATE):
            action, (tick, _) = robot.step([0]), robot.info()
            assert action == [tick] if tick < 20 else is_late(action)
            if tick > 25:
                break
        relay.faults.clear()
        relay.release()
        resumed = next(a for _ in paced(RATE) if not is_late(a := robot.step([500])))
        assert 0 <= resumed[0] % 500 < 20


def test_a_first_step_does_not_wait_for_the_last_episode_s_request(
    server, upload, monkeypatch
):
    skipped = []
    clock = "reflexd._chunk_sessions.monotonic"
    monkeypatch.setattr(clock, lambda: time.monotonic() + sum(skipped))
    with (
        contextlib.closing(Relay(server.address)) as relay,
        chunk_robot_on("blocking", relay.address, upload(planner(2)), 0.01) as robot,
    ):
        relay.faults.extend(["pass", "late reply"])
        robot.step([0])
        skipped.append(100)  # A tick, so that the session asks ahead.
        robot.step([0])
        assert relay.holding.wait(PATIENCE)
        robot.reset()
        assert robot.step([5]) == [5]  # The reply is never released.


@every_client
def test_a_simulator_plays_the_marked_length_through_a_crash(serve, kind):
    server = serve("--drain=0s")
    with reflexd.Client(server.address) as client:
        client.models.upload("m", planner(5, recurrent=True, chunk=2))
    with chunk_robot_on(kind, server.address, "m", None) as robot:
        assert [robot.step([x]) for x in (10, 99, 20)] == [[10], [11], [30]]
        server.kill()
        server.start()
        assert [robot.step([x]) for x in (99, 40, 99)] == [[31], [70], [71]]
        robot.reset()
        assert robot.step([5]) == [5]


@every_client
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["crash", "stop"])
def test_the_state_outlives_the_loss_of_a_replica(serve, database, tmp_path, kind, how):
    (model := tmp_path / "m.json").write_bytes(planner(20, slope=0, recurrent=True))
    flags = [f"--model=m={model}", "--health-listen=127.0.0.1:0", "--drain=0s"]
    flags.append(f"--store={database.create()}")
    replicas = [serve(*flags) for _ in range(2)]
    with (
        running_proxy(replicas, tmp_path) as proxy,
        chunk_robot_on(kind, proxy.address, "m", RATE, blend=False) as robot,
    ):
        # Each chunk's actions are the count of the requests that have run.
        counts = robot.step([1])

        def play_until(count):
            for _ in paced(RATE):
                action = robot.step([1])
                if isinstance(action, str):
                    assert re.match("DEADLINE_EX|RESOURCE_EX|UNAVAILABLE", action)
                elif action != counts[-1:]:
                    counts.extend(action)
                if counts[-1] >= count:
                    return
            pytest.fail(f"the actions ended at {counts}")

        play_until(2)
        opened = 'reflexd_sessions_open{model="m"}'
        lost, other = sorted(replicas, key=lambda each: not each.metric(opened))
        lost.process.send_signal(how)
        play_until(counts[-1] + 3)
        lost.wait()
        play_until(counts[-1] + 2)
        # A chunk that comes too late is not played, but none goes back.
        assert counts == sorted(set(counts))
        wait_for("the session's move", lambda: other.metric(opened) == 1)


@every_client
def test_a_history_is_consecutive_ticks(server, upload, kind):
    name = upload(echo_of_history(3, horizon=4))
    with chunk_robot_on(kind, server.address, name, None) as robot:
        sent = [robot.step([x]) for x in range(1, 10)][::4]
        assert sent == [[1, 1, 1], [3, 4, 5], [7, 8, 9]]
        robot.reset()
        assert robot.step([20]) == [20, 20, 20]


@every_client
@pytest.mark.parametrize("bad", [[np.inf], [3, 3]], ids=["refused", "misshapen"])
def test_a_simulator_goes_on_after_a_bad_tick(server, upload, kind, bad):
    name = upload(echo_of_history(3, horizon=4))
    with chunk_robot_on(kind, server.address, name, None) as robot:
        assert [robot.step(x) for x in ([1], [2], [3], bad)] == [[1, 1, 1]] * 4
        assert robot.step([5]).startswith("INVALID_ARGUMENT")
        assert robot.step([5]) == [5, 5, 5]


def test_a_plain_session_must_send_the_history_itself(client, upload):
    session = client.session(upload(echo_of_history(3, 1)), timeout=PATIENCE)
    with pytest.raises(reflexd.InvalidArgumentError, match="3 consec.*chunk_session"):
        session.step([1])
    assert session.step([[1], [2], [3]]).tolist() == [[1, 2, 3]]


@every_client
@pytest.mark.parametrize("marks", [{}, {"chunk": 3}])
def test_guards_hold_within_and_across_chunks_and_versions(
    server, client, upload, kind, marks
):
    model = {"size": 3, "port": "joint_position", "names": JOINTS, **marks}
    name = upload(
        planner(3, slope=5, offset=10, **model),
        max_action_change=[1, 2, np.inf],
        action_max=[np.inf, np.inf, 12],
    )
    joints = JOINTS[::-1]
    with chunk_robot_on(kind, server.address, name, None, joints=joints) as robot:
        actions = [robot.step([0, 0, 0]) for _ in range(4)]
        assert actions == [[10, 2, 1], [12, 4, 2], [12, 6, 3], [10, 8, 4]]
        client.models.upload(name, planner(3, slope=0, offset=-50, **model))
        actions = [robot.step([0, 0, 0]) for _ in range(4)]
        assert actions == [[12, 10, 5], [12, 12, 6], [-50, 10, 5], [-50, 8, 4]]
        assert robot.info() == (7, 2)


@every_client
def test_a_guard_refuses_within_a_chunk_and_at_the_seam(server, upload, kind):
    name = upload(planner(2), max_action_change=1, action_max=9, on_violation="refuse")
    with chunk_robot_on(kind, server.address, name, None) as robot:
        assert re.match("OUT_OF_RANGE.*above action-max", robot.step([9]))
        assert [robot.step([0]), robot.step([0])] == [[0], [1]]
        assert re.match("OUT_OF_RANGE.*would be 5.*only 2", robot.step([5]))
        assert robot.step([2]) == [2]


def test_a_plain_session_cannot_keep_a_chunk_s_change(client, upload):
    name = upload(planner(3, chunk=3), action_max=1)
    session = client.session(name, timeout=PATIENCE)
    assert session.step([0]).tolist() == [[0], [1], [1]]
    client.models.update(name, max_action_change=1)
    with pytest.raises(reflexd.FailedPreconditionError, match="use chunk_session"):
        session.step([0])


@every_client
def test_what_cannot_be_played_is_refused(server, upload, kind):
    for model, refusal in [
        (policy(size=1), "a chunk is .horizon, actions."),
        (planner(4, control_period=0.02), "plans 50 actions a second, not 100"),
        (planner(4, size=2), "INVALID_ARGUMENT.*input"),
    ]:
        with chunk_robot_on(kind, server.address, upload(model), RATE) as robot:
            assert re.search(refusal, robot.step([0]))
    with chunk_robot_on(kind, server.address, "unknown", RATE) as robot:
        assert robot.step([0]).startswith("NOT_FOUND")


def test_a_python_session_s_details(server, upload, connect):
    client = connect(server.address)
    model = json.loads(planner(4, size=2))
    model["layers"][-1]["name"] = "plan"
    model["layers"].append({"type": "reduce", "method": "argmax", "name": "best"})
    model["outputs"] = [
        {"name": "plan", "value": "plan"},
        {"name": "best", "value": "best", "dtype": "int64"},
    ]
    model["layers"][-1]["keep_axes"] = True
    name = upload(json.dumps(model).encode())
    with pytest.raises(ValueError, match="rate"):
        client.chunk_session(name, rate=0)
    session = client.chunk_session(name, rate=None, output="best", timeout=PATIENCE)
    assert session.step([0, 1]).tolist() == [1]
    assert session.last.chunk_terms.whole_numbers
    assert (session.tick, session.actions_left, session.clamped) == (0, 3, False)
    with pytest.raises(reflexd.Error, match="plain session"):
        session.report(1.0)
    session.close()
    assert client.close_sessions(name, [session.id]) == 0
    with pytest.raises(ValueError, match="closed"):
        session.step([0, 1])


def test_the_metadata_survives_the_formats_and_must_fit(client, upload, tmp_path):
    model = json.loads(echo_of_history(3, horizon=4))
    model["metadata"]["reflexd.chunk"] = "2"
    (source := tmp_path / "source.json").write_text(json.dumps(model))
    for suffix, kind in ("onnx", "onnx"), ("safetensors", "native"), ("json", "json"):
        converted = tmp_path / f"m.{suffix}"
        reflexctl("convert", source, f"--format={kind}", "-o", converted)
        ports = client.describe_ports(upload(source := converted))
        assert (ports.chunk, ports.observation_history) == (2, 3)
    for key, value in ("chunk", 5), ("chunk", 0), ("observation_history", 2):
        with pytest.raises(reflexd.InvalidArgumentError, match=f"reflexd.{key}"):
            upload(planner(4, **{key: value}))


def test_the_guide_s_loop(server, client):
    client.models.upload("arm", planner(50, slope=0, port="state"))
    page = (ROOT / "docs/cameras.md").read_text().partition("## Play chunks")[2]
    loop = re.search(r"^```python\n(.*?)^```", page, re.S | re.M)[1]

    class Robot:
        moves = ()
        running = property(lambda self: len(self.moves) < 5)

        def observe(self):
            return {"state": [3]}

        def move(self, action):
            self.moves += (action.tolist(),)

        def hold_still(self):
            pass

        def wait_for_next_tick(self):
            time.sleep(0.02)

    names = {"robot": Robot()}
    exec(loop.replace("localhost:50051", server.address), names)
    names["client"].close()
    assert names["robot"].moves == ([3],) * 5
