"""The Python client's sessions. Evaluate, on whole sequences, says what is right."""

import asyncio
import gc
import json
import math
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import reflexd
from client_support import Relay, miss_a_step, observations
from harness import PATIENCE, QUADROTOR, corpus, wait_for

FLAGS = ("--model", f"quad={QUADROTOR}", "--drain", "0s")
X = observations(12, 22)


@pytest.fixture(scope="module")
def server(serve_module):
    return serve_module(*FLAGS)


@pytest.fixture(scope="module")
def replica(serve_module):
    return serve_module(*FLAGS)


@pytest.fixture(scope="module")
def admin(server):
    with reflexd.Client(server.address) as client:
        yield client


@pytest.fixture(scope="module")
def episode(admin):
    return lambda rows: admin.evaluate("quad", np.array(rows)[:, None])[:, 0]


@pytest.fixture
def patient_close(monkeypatch):
    """Or else `close` gives up on a server that stalls for a second."""
    monkeypatch.setattr("reflexd._base._CLOSE_SECONDS", PATIENCE)


def open_session(client, id=None, model="quad", **options):
    return client.session(model, id, timeout=PATIENCE, **options)


def play(session, rows):
    return np.array([session.step(row) for row in rows])


def steps_run(server):
    return server.metric('reflexd_steps_total{model="quad"}')


@pytest.mark.parametrize(
    "name",
    ["rltools/raptor", "onnx/made_sb3_cnn_uint8", "onnx/kscale_zbot_history"],
)
def test_steps_match_the_corpus(connect, server, name):
    folder = corpus(name)
    case = json.loads((folder / "case.json").read_text())
    inputs, outputs = (
        {k: np.reshape(v["data"], v["shape"]) for k, v in case[side].items()}
        for side in ("inputs", "outputs")
    )
    client = connect(server.address)
    client.models.upload(folder.name, next(folder.glob("model.*")))
    for port, got in client.evaluate_all(folder.name, inputs).items():
        assert_allclose(got, outputs[port], atol=case["atol"])

    action = next(iter(outputs))
    length, rows = outputs[action].shape[:2]
    one = open_session(client, model=folder.name, output=action)
    many = client.vector_session(folder.name, rows, output=action, timeout=PATIENCE)
    for t in range(min(length, 20)):
        got = one.step({name: value[t, 0] for name, value in inputs.items()})
        assert got.dtype == np.float32 and got.flags.writeable
        assert got.shape == outputs[action].shape[2:]
        assert_allclose(got, outputs[action][t, 0], atol=case["atol"])
        many.step({name: value[t] for name, value in inputs.items()})
        for port, got in many.last.outputs.items():
            assert_allclose(got, outputs[port][t], atol=case["atol"])


def test_reset_starts_an_episode_and_numbers_go_on(connect, server, episode):
    session = open_session(connect(server.address))
    assert_array_equal(play(session, X[:4]), episode(X[:4]))
    assert (session.last.step, session.last.started) == (3, [False])
    session.reset()
    assert session.state == b""
    assert_array_equal(play(session, X[4:5]), episode(X[4:5]))
    assert (session.last.step, session.last.started) == (4, [True])


def test_rows_reset_alone(connect, server, episode):
    x = observations(6, 40, 22)
    mask = np.arange(40) % 3 == 0
    robots = connect(server.address).vector_session("quad", 40, timeout=PATIENCE)
    play(robots, x[:3])
    robots.reset(mask)
    actions = play(robots, x[3:])
    for row in range(40):
        assert_array_equal(actions[:, row], episode(x[3 * mask[row] :, row])[-3:])
    for wrong in (mask.astype(int), mask[1:], [0, 3]):
        with pytest.raises(ValueError, match="40 bools"):
            robots.reset(wrong)


def test_tokens_travel_only_on_a_new_stream(connect, relay, patient_close):
    session = open_session(connect(relay.address, resend=False), "ü/1 %\n")
    play(session, X[:3])
    relay.faults.append("lose request")
    play(session, X[3:5])
    session.close()
    sent = [(r.steps[0], any(r.states)) for r in relay.requests]
    assert sent == [(0, 0), (1, 0), (2, 0), (3, 0), (3, 1), (4, 0)]
    assert all(0 < r.timeout.ToSeconds() <= PATIENCE for r in relay.requests)
    assert [h["reflex-session"] for h in relay.headers] == ["%C3%BC%2F1%20%25%0A"] * 3


@pytest.mark.parametrize("at", [0, 2, 4], ids=["first", "middle", "reset"])
@pytest.mark.parametrize(
    "faults",
    [
        ["lose request"],
        ["lose reply"],
        ["lose reply", "lose reply", "pass", "lose reply"],
        ["lose request", "lose reply"],
    ],
    ids=", ".join,
)
def test_a_broken_stream_runs_the_step_once(
    connect, server, relay, episode, faults, at
):
    before = steps_run(server)
    session = open_session(connect(relay.address, resend=False))
    relay.faults.extend(["pass"] * at + faults)
    assert_array_equal(play(session, X[:4]), episode(X[:4]))
    session.reset()
    assert_array_equal(play(session, X[4:8]), episode(X[4:8]))
    assert (session.last.step, steps_run(server) - before) == (7, 8)


@pytest.mark.parametrize("history", [0, 2, 4], ids=["first", "middle", "reset"])
@pytest.mark.parametrize("fault", ["late request", "late reply"])
def test_a_missed_step_does_not_count(connect, relay, episode, fault, history):
    session = open_session(connect(relay.address, resend=False))
    play(session, X[:history])
    if history == 4:
        session.reset()
    miss_a_step(session, relay, fault, X[-1])
    relay.release()
    kept = [*X[: history % 4], *X[5:8]]
    assert_array_equal(play(session, X[5:8]), episode(kept)[-3:])


def test_a_stalled_stream_gets_no_backlog_and_is_replaced(
    connect, relay, episode, monkeypatch
):
    monkeypatch.setattr("reflexd._paths._STALLED_SECONDS", math.inf)
    session = open_session(connect(relay.address, resend=False))
    play(session, X[:2])
    for stalled_seconds in (math.inf, 0):
        miss_a_step(session, relay, "late request", X[-1])
        earlier = len(relay.requests)
        for _ in range(10):
            with pytest.raises(reflexd.DeadlineExceededError):
                session.step(X[-1], timeout=0.005)
        monkeypatch.setattr("reflexd._paths._STALLED_SECONDS", stalled_seconds)
        if stalled_seconds:
            relay.release()
        session.step(X[2])
        assert len(relay.requests) - earlier <= 2
    relay.release()  # The abandoned step now reaches the server.
    assert_array_equal(play(session, X[3:6]), episode(X[[0, 1, 2, 2, 3, 4, 5]])[-3:])


def test_an_interrupted_step_does_not_count(relay, episode):
    def interrupt():
        relay.holding.wait(PATIENCE)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with reflexd.Client(relay.address) as client, open_session(client) as session:
        play(session, X[:2])
        relay.faults.append("late reply")
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            session.step(X[-1], timeout=math.inf)
        signal.signal(signal.SIGINT, previous)
        relay.release()
        assert_array_equal(play(session, X[2:5]), episode(X[:5])[2:])


def test_a_cancelled_step_does_not_count(relay, episode):
    async def main():
        async with (
            reflexd.AsyncClient(relay.address) as client,
            open_session(client) as session,
        ):
            actions = [await session.step(X[0])]
            relay.faults.append("late reply")
            task = asyncio.create_task(session.step(X[-1]))
            await asyncio.to_thread(relay.holding.wait, PATIENCE)
            with pytest.raises(RuntimeError, match="middle of a step"):
                await session.step(X[-1])
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            relay.release()
            return actions + [await session.step(row) for row in X[1:4]]

    assert_array_equal(asyncio.run(main()), episode(X[:4]))


def test_reset_and_close_reach_a_step_in_flight(connect, relay, episode):
    session = open_session(connect(relay.address, resend=False))
    with ThreadPoolExecutor(1) as pool:
        relay.faults.append("late reply")
        step = pool.submit(session.step, X[0])
        relay.holding.wait(PATIENCE)
        session.reset()
        relay.release()
        step.result()
        assert_array_equal(play(session, X[1:3]), episode(X[1:3]))

        relay.faults.append("late reply")
        step = pool.submit(session.step, X[0])
        relay.holding.wait(PATIENCE)
        session.close()
        with pytest.raises(ValueError, match="closed"):
            step.result()


def test_sessions_outlive_a_restart_a_crash_and_a_close(connect, serve, episode):
    server = serve(*FLAGS)
    client = connect(server.address)
    session = open_session(client, "a")
    actions = [*play(session, X[:3])]
    server.stop()
    with pytest.raises(reflexd.DeadlineExceededError):
        session.step(X[-1], timeout=0.05)
    server.start()
    actions += [*play(session, X[3:6])]
    server.kill()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(play, session, X[6:9])
        server.start()
        actions += [*waiting.result()]
    server.ctl("close", "quad", "a")
    actions += [*play(session, X[9:])]
    assert_array_equal(actions, episode(X))


def test_a_restarted_program_starts_afresh_or_goes_on(connect, server, episode):
    client, id = connect(server.address), f"again-{random.random()}"
    play(open_session(client, id), X[:5])
    second = open_session(client, id)
    assert_array_equal(play(second, X[5:8]), episode(X[5:8]))
    third = open_session(client, id, state=second.state)
    assert_array_equal(play(third, X[8:10]), episode(X[5:10])[-2:])
    third.close()
    fourth = open_session(client, id, state=third.state)
    assert_array_equal(play(fourth, X[10:]), episode(X[5:])[-2:])
    with pytest.raises(reflexd.InvalidArgumentError):
        open_session(client, "other", state=third.state).step(X[0])


@pytest.mark.parametrize("partial", [False, True])
def test_a_group_takes_over_sessions_of_any_age(connect, server, episode, partial):
    client = connect(server.address)
    ids = [f"{random.random()}" for _ in range(30)]
    for row in range(30):  # Row i is left at step i.
        client.vector_session("quad", ids[row:], timeout=PATIENCE).step(
            observations(30 - row, 22, seed=row)
        )
    robots = client.vector_session("quad", ids, timeout=PATIENCE, partial=partial)
    x = observations(3, 30, 22)
    assert_array_equal(play(robots, x), client.evaluate("quad", x))


@pytest.mark.parametrize("stranger_steps", [2, 3, 4, 5])
def test_another_runs_state_on_a_replica_is_never_used(
    connect, relay, replica, episode, stranger_steps
):
    id = f"twice-{random.random()}"
    play(open_session(connect(replica.address), id), -X[:stranger_steps])
    session = open_session(connect(relay.address, resend=False), id)
    play(session, X[:3])
    relay.backend = replica.address
    relay.faults.append("lose request")
    assert_array_equal(play(session, X[3:6]), episode(X[:6])[3:])


def test_two_programs_with_one_id_keep_their_own_states(
    connect, server, episode, caplog
):
    client, id = connect(server.address), f"shared-{random.random()}"
    a, b = open_session(client, id), open_session(client, id)
    actions = np.array([(a.step(x), b.step(-x)) for x in X[:5]])
    assert_array_equal(actions[:, 0], episode(X[:5]))
    assert_array_equal(actions[:, 1], episode(-X[:5]))
    assert "another client steps this session" in caplog.text


@pytest.mark.parametrize("partial", [False, True])
def test_random_faults_never_change_an_action(
    connect, server, replica, relay, episode, partial
):
    dice = random.Random(partial)
    robots = connect(relay.address, resend=False).vector_session(
        "quad", 3, timeout=PATIENCE, partial=partial
    )
    histories = [[], [], []]
    for x in observations(50, 3, 22):
        relay.backend = dice.choice([server, replica]).address
        if dice.random() < 0.2:
            mask = [dice.random() < 0.5 for _ in histories]
            robots.reset(mask)
            histories = [[] if m else h for m, h in zip(mask, histories, strict=True)]
        if dice.random() < 0.1:
            miss_a_step(robots, relay, dice.choice(["late request", "late reply"]), -x)
            relay.release()
        faults = ["pass", "pass", "lose request", "lose reply"]
        relay.faults.extend(dice.choices(faults, k=dice.randrange(4)))
        for history, row, action in zip(histories, x, robots.step(x), strict=True):
            history.append(row)
            assert_array_equal(action, episode(history)[-1])
        relay.faults.clear()


def test_a_refused_step_does_not_count(connect, server, episode):
    session = open_session(connect(server.address))
    session.step(X[0])
    for wrong, error, text in [
        (X[0] * np.nan, reflexd.InvalidArgumentError, "finite"),
        (X[0, :21], reflexd.InvalidArgumentError, "22"),
        (X[:2], reflexd.InvalidArgumentError, "2"),
        ({"other": X[0]}, reflexd.InvalidArgumentError, "other"),
        (X[0] * 1j, TypeError, "real numbers"),
        (None, TypeError, "real numbers"),
    ]:
        with pytest.raises(error, match=text):
            session.step(wrong)
    for timeout in (0, -1, math.nan):
        with pytest.raises(reflexd.DeadlineExceededError):
            session.step(X[-1], timeout=timeout)
    forms = [X[1].tolist(), X[2].astype(">f8"), np.repeat(X[3], 2)[::2], X[4][None]]
    assert_array_equal(play(session, forms), episode(X[:5])[1:])


def test_one_bad_row_stops_all_or_only_itself(connect, server, episode):
    client = connect(server.address)
    x = observations(3, 2, 22)
    x[1, 1, 5] = np.inf
    strict = client.vector_session("quad", 2, timeout=PATIENCE)
    with pytest.raises(reflexd.InvalidArgumentError) as refusal:
        strict.step(x[1])
    assert refusal.value.row == 1

    robots = client.vector_session("quad", 2, timeout=PATIENCE, partial=True)
    actions = [*play(robots, x[:2])]
    assert np.isnan(actions[1][1]).all()
    assert {r: type(e) for r, e in robots.last.errors.items()} == {
        1: reflexd.InvalidArgumentError
    }
    assert_array_equal(robots.step(x[2]), [episode(x[:, 0])[2], episode(x[::2, 1])[1]])


def test_versions_change_at_a_reset_and_a_revoked_one_needs_one(connect, server):
    client, model = connect(server.address), f"m{random.random()}"
    other = QUADROTOR.read_bytes().replace(b'"seed": 1', b'"seed": 2')
    client.models.upload(model, QUADROTOR)
    session, pinned = (open_session(client, model=model, version=v) for v in (0, 1))
    session.step(X[0])
    client.models.upload(model, other)
    session.step(X[1])
    pinned.step(X[1])
    assert session.last.versions == pinned.last.versions == [1]
    client.models.revoke(model, 1)
    for _ in range(2):
        with pytest.raises(reflexd.FailedPreconditionError, match="revoked"):
            session.step(X[2])
    session.reset()
    assert_array_equal(session.step(X[2]), client.evaluate(model, X[2:3], version=2)[0])


def test_an_action_is_not_guessed_among_outputs(connect, server):
    client = connect(server.address)
    description = {
        "inputs": [{"name": "x", "shape": [2]}],
        "layers": [
            {"name": "a", "type": "combination", "out": 1, "inputs": ["x"]},
            {"name": "b", "type": "combination", "out": 3, "inputs": ["x"]},
        ],
        "outputs": [{"name": "value", "value": "a"}, {"name": "action", "value": "b"}],
        "seed": 1,
    }
    client.models.upload("two", json.dumps(description).encode())
    for output in (None, "acton"):
        with pytest.raises(ValueError, match="'value', 'action'"):
            open_session(client, model="two", output=output).step([1, 2])
    assert open_session(client, model="two", output="action").step([1, 2]).shape == (3,)


def test_an_unknown_model_is_said_at_once(connect, server):
    client = connect(server.address)
    open_session(client).wait_ready()
    session = open_session(client, model="absent")
    for call in (session.wait_ready, lambda: session.step(X[0])):
        with pytest.raises(reflexd.NotFoundError, match="absent"):
            call()


def test_close_frees_the_session(connect, server, admin, patient_close):
    def is_open(session):
        return session.id in [s.session for s in admin.models.list_sessions("quad")]

    client = connect(server.address)
    session, left = open_session(client), open_session(client)
    session.step(X[0])
    assert is_open(session)
    session.close()
    session.close()
    assert not is_open(session)
    client.close()
    for closed in (session, left):
        with pytest.raises(ValueError, match="closed"):
            closed.step(X[0])
    left.close()


def test_a_dropped_session_leaves_no_thread(admin):
    before = set(threading.enumerate())
    open_session(admin).step(X[0])
    gc.collect()
    wait_for("threads to end", lambda: set(threading.enumerate()) <= before)


@pytest.fixture
def relay(server):
    relay = Relay(server.address)
    yield relay
    relay.close()
