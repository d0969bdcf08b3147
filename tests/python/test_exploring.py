"""Steps that draw noise: exploring ones, and those of models that always do."""

import contextlib
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tritonclient.utils import InferenceServerException

import reflexd
from client_support import Relay, miss_a_step, observations, play
from harness import PATIENCE, emulated_gpu, wait_for
from small_policies import JOINTS, policy
from triton_support import client_of, tensors

X = np.round(observations(24, 3) * 8)
ZERO = np.zeros(3, np.float32)
STDDEVS = [0.5, 1, 2]


def gaussian(**options):
    model = json.loads(policy(**options))
    logs = {"log_stddev": np.log(STDDEVS).tolist()}
    model["layers"].append(
        {"type": "sample", "distribution": "gaussian", "parameters": logs}
    )
    return json.dumps(model).encode()


def walker(always=False):
    """Sums up its inputs and its noise, so each action shows every earlier draw."""
    noise = {"distribution": "normal", "shape": [3], "always": always}
    layers = [
        {"type": "noise", "name": "noise", "inputs": [], **noise},
        {"type": "add", "name": "moved", "inputs": ["input", "noise"]},
        {"type": "add", "name": "total", "inputs": ["moved", "sum"]},
    ]
    return policy(recurrent=True, layers=layers)


@pytest.fixture
def client(server):
    # A late copy of a step could reach the next test's model of the same name.
    with reflexd.Client(server.address, resend=False) as client:
        yield client
        client.models.delete("m", force=True)


def with_trainers_noise(**noise):
    return policy(metadata={"reflexd.noise": json.dumps(noise)})


@pytest.mark.parametrize(
    "model", [gaussian(), with_trainers_noise(distribution="gaussian", std=STDDEVS)]
)
def test_exploring_samples_around_the_plain_action(server, client, connect, model):
    client.models.upload("m", model)
    assert client.models.get("m").noise.explores
    assert "an exploring step samples" in server.ctl("describe", "m").stdout
    ids = [str(i) for i in range(4000)]
    robots = connect(server.address, resend=False).vector_session(
        "m", ids, timeout=PATIENCE, explore=True, seed=1
    )
    first, second = (robots.step(np.tile(X[0], (4000, 1))) - X[0] for _ in range(2))
    assert_allclose(first.std(axis=0), STDDEVS, rtol=0.1)
    assert_allclose(first.mean(axis=0) / STDDEVS, 0, atol=0.1)
    assert abs(np.corrcoef(first[:, 0], second[:, 0])[0, 1]) < 0.1
    assert_array_equal(play(client, X), X)


def test_a_version_without_usable_noise_acts_plainly(server, client):
    for model in policy(), with_trainers_noise(distribution="ornstein_uhlenbeck"):
        client.models.upload("m", model)
        assert_array_equal(play(client, X, explore=True), X)
        assert not client.models.get("m").noise.explores
    assert "it cannot explore: " in server.ctl("describe", "m").stdout


def test_only_the_same_seed_id_and_step_draw_the_same(client):
    client.models.upload("m", gaussian())
    seeded = play(client, [ZERO] * 2, explore=True, seed=5)
    assert_array_equal(play(client, [ZERO] * 2, explore=True, seed=5), seeded)
    draws = [*seeded, *play(client, [ZERO], "other", explore=True, seed=5)]
    for seed in 6, None, None:
        draws += [*play(client, [ZERO], explore=True, seed=seed)]
    with client.session("m", timeout=PATIENCE, explore=True, seed=5) as robot:
        for _ in range(3):
            draws.append(robot.step(ZERO))
            robot.report(0, terminated=True)
    assert len({draw.tobytes() for draw in draws}) == 9
    with pytest.raises(ValueError, match="the seed must be"):
        client.session("m", seed=-1)


@pytest.mark.parametrize("always", [False, True])
def test_retries_crashes_moves_and_replays_draw_the_same(serve, tmp_path, always):
    first, second = serve(), serve()
    options = {"timeout": PATIENCE, "explore": not always, "seed": 9}
    with (
        reflexd.Client(first.address, resend=False) as client,
        reflexd.Client(second.address) as other,
        contextlib.closing(Relay(first.address)) as relay,
        reflexd.Client(relay.address, resend=False) as unlucky,
    ):
        for each in client, other:
            each.models.upload("m", walker(always))
        expected = play(client, X, explore=not always, seed=9)
        assert not np.isclose(expected, X.cumsum(axis=0)).all(axis=1).any()
        client.models.update("m", record=True)

        robot = unlucky.session("m", "r", **options)
        actions = []
        for i, x in enumerate(X):
            if i == 3:
                relay.faults.append("lose reply")
            if i == 8:
                assert first.metric('reflexd_step_retries_total{model="m"}') > 0
                client.training.download_recording("m")  # Flushes the log.
                first.kill()
                first.start()
            if i == 12:
                robot = unlucky.session("m", "r", state=robot.state, **options)
            if i == 18:
                relay.backend = second.address
                relay.faults.append("lose request")
            actions.append(robot.step(x))
        assert_array_equal(actions, expected)

        path = tmp_path / "steps.npz"
        first.ctl("recording", "m", "-o", path)
        assert "in 18 steps, bit for bit" in first.ctl("replay", "m", path).stdout
        arrays = reflexd.Recording.load(path).arrays
        assert (arrays["explored"] != always).all()
        # The server has to run the first steps again to find this one's state.
        cut = client.training.download_recording("m", since=arrays["time"][2, 0])
        assert not cut.notices
        replay = client.models.replay("m", cut)
        assert_array_equal(replay.outputs["output"][:, 0], expected[2:18])


def test_a_missed_step_leaves_no_trace_of_its_noise(server, client):
    client.models.upload("m", walker())
    noise = np.diff(play(client, [ZERO] * 3, explore=True, seed=1), axis=0, prepend=0)
    with (
        contextlib.closing(Relay(server.address)) as relay,
        reflexd.Client(relay.address, resend=False) as unlucky,
        unlucky.session("m", "r", timeout=PATIENCE, explore=True, seed=1) as robot,
    ):
        robot.step(ZERO)
        miss_a_step(robot, relay, "late reply", ZERO)
        relay.release()
        assert_allclose(robot.step(ZERO), noise[0] + noise[2], atol=1e-5)


@pytest.mark.parametrize("explored", [False, True])
def test_a_state_suits_a_session_with_another_key(client, explored):
    client.models.upload("m", walker())
    with client.session("m", "r", timeout=PATIENCE, explore=explored) as robot:
        last = [robot.step(x) for x in X[:2]][-1]
        state = robot.state
    assert state.startswith(b"RXL") != explored
    assert_array_equal(play(client, [ZERO], state=state)[0], last)


def test_shared_memory_and_the_emulated_gpu_draw_the_same(serve, client, unix_socket):
    client.models.upload("m", walker())
    expected = play(client, X[:4], explore=True, seed=2)
    serve(f"--unix-socket={unix_socket}")
    with reflexd.Client(f"unix:{unix_socket}") as local:
        local.models.upload("m", walker())
        assert_array_equal(play(local, X[:4], explore=True, seed=2), expected)
    with reflexd.Client(serve("--device=cuda", env=emulated_gpu()).address) as gpu:
        gpu.models.upload("m", walker())
        gpu.models.update("m", record=True)
        actions = play(gpu, X[:4], explore=True, seed=2)
        assert_allclose(actions, expected, atol=1e-5)
        assert gpu.models.replay("m", gpu.training.download_recording("m")).identical


def test_guards_and_the_order_of_joints_hold(client):
    client.models.upload("m", gaussian(names=JOINTS))
    free = play(client, X, explore=True, seed=3)
    client.models.update("m", action_min=-1, action_max=1)
    turned = play(client, X[:, ::-1], explore=True, seed=3, joints=JOINTS[::-1])
    assert_array_equal(turned[:, ::-1], free.clip(-1, 1))


def test_exploring_episodes_do_not_count_for_their_version(client):
    client.models.upload("m", gaussian())
    for explore, reward in (True, -100), (False, 1):
        with client.session("m", timeout=PATIENCE, explore=explore) as robot:
            for _ in range(3):
                robot.step(ZERO)
                robot.report(reward, terminated=True)

    def counted():
        return [v for v in client.models.outcomes("m") if v.episodes >= 3]

    (version,) = wait_for("the plain episodes", counted)
    assert (version.episodes, version.mean_return) == (3, 1)


def test_a_shadow_of_a_sampler_gets_the_robots_keys(client):
    client.models.upload("m", walker(always=True))
    assert client.models.get("m").noise.always_draws
    shadow = client.models.upload("m", walker(always=True), hold=True).version
    client.models.set_shadow("m", shadow)
    play(client, X[:5])
    play(client, X[:5], explore=True)
    report = client.models.get_shadow("m")
    assert (report.steps, report.largest_session) == (5, "")


def test_evaluate_draws_by_its_seed_for_each_row_and_step(client):
    client.models.upload("m", walker(always=True))
    client.models.update("m", reset_every=1)
    zeros = np.zeros((4, 2, 3))
    draws = [client.evaluate("m", zeros, seed=seed) for seed in (1, 1, 2)]
    assert_array_equal(draws[0], draws[1])
    assert len(np.unique(draws[1:])) == 2 * zeros.size


def test_training_does_not_imitate_samples(server, client, tmp_path):
    client.models.upload("m", gaussian())
    client.models.update("m", record=True)
    play(client, X, explore=True)
    path = tmp_path / "steps.npz"
    server.ctl("recording", "m", "-o", path)
    refused = server.ctl("train", "m", "--data", path, "--max-steps=1", check=False)
    assert "every row is of an exploring step" in refused.stderr

    play(client, X, "plain")
    arrays = client.training.download_recording("m").arrays
    job = client.training.train("m", arrays, max_steps=1, publish=False)
    assert job.progress.loss == 0
    assert any("24 rows are of exploring steps" in line for line in job.notices)


def test_a_replay_says_that_a_jobs_weights_are_gone(client):
    client.models.upload("m", gaussian())
    client.models.update("m", record=True)
    play(client, X[:4], explore=True)
    recording = client.training.download_recording("m")
    versions = recording.arrays["version"] = recording.arrays["version"].copy()
    versions[2:] = 1_500_000_000
    replay = client.models.replay("m", recording)
    assert (replay.summary.steps, replay.summary.skipped_steps) == (2, 2)
    assert "a learning job's weights ran there" in replay.notices[0]
    versions[:] = 1_500_000_000
    with pytest.raises(reflexd.NotFoundError, match="learning job's weights"):
        client.models.replay("m", recording)


def test_triton_and_reflexctl_explore(server, client):
    client.models.upload("m", gaussian())
    expected = play(client, [ZERO], explore=True, seed=4)[0]
    arguments = "step", "m", "0,0,0", "-s", "r", "--step=0", "--explore", "--seed=4"
    reply = json.loads(server.ctl(*arguments, "--json").stdout)
    assert_allclose(reply["outputs"][0]["values"], expected, rtol=1e-6)
    client.close_sessions("m", ["r"])

    with client_of(server) as triton:

        def episode(end=True, **parameters):
            return triton.infer(
                "m",
                tensors(ZERO[None]),
                sequence_id="r",
                sequence_start=True,
                sequence_end=end,
                parameters={"explore": True, **parameters},
            ).as_numpy("output")[0]

        assert_array_equal(episode(noise_key=4), expected)
        assert (episode() != episode()).all()
        assert_array_equal(episode(end=False, step=0), episode(step=0))
        with pytest.raises(InferenceServerException, match="needs a sequence_id"):
            triton.infer("m", tensors(ZERO[None]), parameters={"explore": True})


def test_a_simulators_step_is_not_sent_again_while_it_is_held(server, client):
    client.models.upload("m", gaussian())
    with (
        contextlib.closing(Relay(server.address)) as relay,
        reflexd.Client(relay.address) as held,
        held.session("m", timeout=PATIENCE, explore=True, simulated=True) as robot,
    ):
        for x in X[:12]:
            robot.step(x)
        relay.faults.append("late reply")
        with pytest.raises(reflexd.DeadlineExceededError):
            robot.step(ZERO, timeout=0.5)
        relay.release()
        numbers = [request.steps[0] for request in relay.requests]
        assert len(numbers) == len(set(numbers))
        assert relay.requests[0].simulated
