"""Few state tokens, and recovery from the steps that a client has logged since."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import reflexd
from any_robot import KINDS, episode_on, play, robot_on
from client_support import observations
from harness import CARTPOLE, PATIENCE, QUADROTOR
from reflexd import v1

FLAGS = f"--model=m={QUADROTOR}", f"--model=cart={CARTPOLE}", "--drain=0s"
X = observations(40, 22)
GRU = {"type": "gru", "hidden": 8}
STEPS = 'reflexd_steps_total{model="m"}'


def has_log(state):
    return state.startswith(b"RXL")


def revise(server, seed):
    with reflexd.Client(server.address) as client:
        samples = observations(50, 2, seed=seed) * 0.1 + 0.01 * seed
        client.models.update_normalization("cart", samples, prior_count=1000)


@pytest.mark.parametrize("is_local", [False, True], ids=["tcp", "unix"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_session_that_is_lost_at_any_step_goes_on_with_the_same_bits(
    serve, unix_socket, kind, is_local
):
    server = serve(*FLAGS, f"--unix-socket={unix_socket}")
    address = f"unix:{unix_socket}" if is_local else server.address
    actions, rows = [], observations(78, 22)
    with (
        robot_on(kind, address) as robot,
        reflexd.Client(server.address) as admin,
    ):
        for run in range(1, 13):  # So that each length of the log has its turn.
            actions += [robot.step(x) for x in rows[len(actions) :][:run]]
            assert admin.close_sessions("m", ["r"]) == 1
    assert_array_equal(actions, episode_on(server, rows))
    # Over TCP, a step that was resent may arrive after the close, and run anew.
    if is_local:
        assert server.metric(STEPS) == len(rows), "a replayed step is not counted"


@pytest.mark.parametrize("kind", KINDS)
def test_a_replay_uses_the_statistics_that_its_steps_had(serve, kind):
    """One server crashes and forgets each revision, and its twin never does."""
    crashing, twin = (serve(*FLAGS, "--data-dir=none") for _ in range(2))
    rows = iter(observations(40, 2) * 0.1)
    with (
        robot_on(kind, crashing.address, "cart") as robot,
        robot_on(kind, twin.address, "cart") as other,
        reflexd.Client(twin.address) as admin,
    ):
        for seed in 1, 2, 3:
            for server in crashing, twin:
                revise(server, seed)
            for _ in range(2 + seed):
                assert_array_equal(robot.step(x := next(rows)), other.step(x))
            crashing.kill()
            crashing.start()
            admin.models.rollback_normalization("cart", 0)
            for _ in range(2):
                assert_array_equal(robot.step(x := next(rows)), other.step(x))


def test_replies_are_small_and_rows_recover_alone(connect, serve):
    server = serve(*FLAGS, "--data-dir=none")
    x, mask = observations(100, 64, 22), np.arange(64) % 5 == 0
    x[57, 3, 0] = np.nan
    # A resent step may bring back a token that was not due.
    robots = connect(server.address, resend=False).vector_session(
        "m", 64, timeout=PATIENCE, partial=True
    )
    actions, logged = [], 0
    for step, rows in enumerate(x):
        if step == 50:
            robots.reset(mask)
        if step in (55, 58, 80):
            server.kill()
            server.start()
        actions.append(robots.step(rows))
        logged += has_log(robots.states[1])
    assert logged >= 85
    for row in 0, 1, 3, 63:
        ran = [t for t in range(50 * mask[row], 100) if (t, row) != (57, 3)]
        assert_array_equal(np.array(actions)[ran, row], episode_on(server, x[ran, row]))


def test_a_replayed_step_is_not_recorded_again(serve):
    server = serve(*FLAGS)
    with reflexd.Client(server.address) as client:
        client.models.update("m", record_rows=100)
        session = client.session("m", "r", timeout=PATIENCE)
        play(session, X[:3])
        assert has_log(session.state)
        client.close_sessions("m", ["r"])
        play(session, X[3:5])
        recording = client.training.download_recording("m")
    assert_array_equal(recording.arrays["input"].reshape(-1, 22), X[:5])


def test_a_saved_state_needs_nothing_of_its_server_and_is_checked(serve, tmp_path):
    """Its inputs have two types, and are given in another order than their names'."""
    layers = [
        {"type": "embedding_lookup", "inputs": ["ids"], "vocabulary": 5, "dim": 2},
        {"type": "reshape", "name": "e", "shape": [2]},
        {"type": "add", "inputs": ["e", "x"]},
        {"type": "gru", "hidden": 64},
    ]
    ports = [{"name": "x", "shape": [2]}, {"name": "ids", "shape": [1]}]
    path = tmp_path / "two.json"
    path.write_text(json.dumps({"inputs": ports, "seed": 1, "layers": layers}))
    rows = [{"x": x, "ids": np.int64([i])} for i, x in enumerate(observations(4, 2))]
    first, second = (reflexd.Client(serve(f"--model=m={path}").address) for _ in "12")
    with first, second:
        session = first.session("m", "r", timeout=PATIENCE)
        play(session, rows[:3])
        state = session.state
        assert has_log(state)
        flipped = state[:-1] + bytes([state[-1] ^ 1])
        for damaged in state[:-12], state[:-1], state[:10], state + bytes(12), flipped:
            with pytest.raises(reflexd.InvalidArgumentError, match="reset the session"):
                second.session("m", "r", state=damaged).step(rows[3])
        with pytest.raises(reflexd.InvalidArgumentError, match="upgrade the server"):
            second.session("m", "r", state=b"RXL\x02" + state[4:]).step(rows[3])
        moved = second.session("m", "r", state=state, timeout=PATIENCE)
        assert_array_equal(moved.step(rows[3]), session.step(rows[3]))


def description(inputs, *layers):
    ports = [{"name": "x", "shape": [inputs]}]
    return json.dumps({"inputs": ports, "seed": 1, "layers": layers}).encode()


@pytest.mark.parametrize("layer", [{"type": "dense", "out": 2}, GRU])
def test_a_log_outlasts_a_change_of_ports(serve, layer):
    with reflexd.Client(serve().address) as client:
        client.models.upload("m", description(3, layer))
        robots = client.vector_session("m", 2, timeout=PATIENCE, partial=True)
        play(robots, observations(2, 2, 3))
        client.models.upload("m", description(5, layer), allow_port_change=True)
        robots.reset([True, False])
        x = observations(3, 2, 5)
        actions = [robots.step(x[0]), robots.step(x[1])]
        assert list(robots.last.errors) == ([1] if layer is GRU else [])
        client.close_sessions("m", robots.ids)
        actions.append(robots.step(x[2]))
        assert_array_equal(np.array(actions)[:, 0], client.evaluate("m", x)[:, 0])


def test_large_statistics_stay_out_of_tokens_that_no_log_follows(serve):
    normalizer = {"type": "standardize"}
    with reflexd.Client(serve().address) as client:
        client.models.upload("m", description(5000, normalizer, GRU))
        x = observations(3, 5000)
        client.models.update_normalization("m", x, prior_count=1000)
        session = client.session("m", timeout=PATIENCE)
        play(session, x)
        assert len(session.state) == 88 + 8 * 4


def test_a_log_follows_only_a_token_that_has_its_statistics(serve):
    server = serve(*FLAGS)
    revise(server, 1)
    request = v1.EvaluateStepRequest(
        model="cart", sessions=["r"], inputs=[v1.Tensor(values=[0, 0])], marks=[0]
    )
    request.return_states = True
    with server.inference() as stub:
        sizes = []
        for number in range(3):
            request.steps[:] = [number]
            reply = stub.EvaluateStep(request)
            request.marks[:], request.logged_steps = reply.marks, 0
            sizes.append(sum(map(len, [*reply.states, *reply.due_states.states])))
    assert sizes[1:] == [sizes[0] + 4 * 4, 0]


def test_a_log_fits_the_limit_on_requests(serve):
    server = serve(*FLAGS, "--max-request-bytes=64KiB")
    x = observations(30, 64, 22)
    with reflexd.Client(server.address) as client:
        robots = client.vector_session("m", 64, timeout=PATIENCE)
        play(robots, x[:-1])
        client.close_sessions("m", robots.ids)
        assert_array_equal(robots.step(x[-1])[0], episode_on(server, x[:, 0])[-1])


def test_a_released_client_gets_every_token_and_a_log_needs_marks(serve):
    server = serve(*FLAGS)
    request = v1.EvaluateStepRequest(
        model="m", sessions=["r"], inputs=[v1.Tensor(values=X[0])], return_states=True
    )
    with server.inference() as stub:
        for number in range(3):
            request.steps[:] = [number]
            assert len(stub.EvaluateStep(request).states[0]) == 88 + 16 * 4
        request.logged_steps = 0
        (reply,) = stub.StreamSteps(iter([request]))
    assert "'logged_steps' needs 'marks'" in reply.error.message
