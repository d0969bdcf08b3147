"""reflexd.gym: the server sees what unvectorized environments produce."""

import itertools
import json
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from numpy.testing import assert_allclose, assert_array_equal

import reflexd
import reflexd.gym
from harness import ROOT, run
from reflexd import v1

ROWS = 3
SEED = 7


class Drift(gymnasium.Env):
    """Its episodes have any length from 1 to 6, and end in either way."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(np.float32([-1, 0]), np.float32([1, 3]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.normal(size=2)
        self.left, self.fails = self.np_random.integers([1, 0], [7, 2])
        return self.place.copy(), {}

    def step(self, action):
        assert action in self.action_space
        self.place += action
        self.left -= 1
        ends = self.left == 0
        flags = bool(ends and self.fails), bool(ends and not self.fails)
        return self.place.copy(), -float(self.place @ self.place), *flags, {}


def vector_of(make, mode, **options):
    return SyncVectorEnv([make] * ROWS, autoreset_mode=mode, **options)


ENVIRONMENTS = {
    "next": lambda: vector_of(Drift, AutoresetMode.NEXT_STEP),
    "same": lambda: vector_of(Drift, AutoresetMode.SAME_STEP),
    "disabled": lambda: vector_of(Drift, AutoresetMode.DISABLED),
    "uncopied": lambda: vector_of(Drift, AutoresetMode.DISABLED, copy=False),
    "single": Drift,
}


@pytest.fixture
def model(request):
    return "".join(filter(str.isalnum, request.node.name))[-50:]


def reported_steps(recording, name):
    """One session's, in order, as a dict each."""
    arrays = recording.arrays
    own = arrays["session"] == recording.session_names.index(name)
    rows = np.flatnonzero(own & arrays["reported"])
    by_row = {k: v for k, v in arrays.items() if k != "final_observation"}
    for row in rows[np.argsort(arrays["step"][rows])]:
        yield {key: array[row] for key, array in by_row.items()}


@pytest.mark.parametrize("kind", ENVIRONMENTS)
def test_the_server_sees_what_single_environments_produce(client, model, kind):
    envs = ENVIRONMENTS[kind]()
    client.models.upload(model, reflexd.gym.describe(envs, hidden=[8]).encode())
    client.models.update(model, record=True)
    job = reflexd.gym.learn(client, model, envs, "ppo", 300, seed=SEED)
    recording = client.training.download_recording(model)

    steps = ends = 0
    for name in recording.session_names:
        env = Drift()
        seen, _ = env.reset(seed=SEED + int(name.rpartition("-")[2]))
        for step, following in itertools.pairwise(reported_steps(recording, name)):
            if following["version"] != job.exploring_version:
                break  # The job ended before the report came.
            assert_array_equal(step["observation"], np.float32(seen))
            seen, reward, terminated, truncated, _ = env.step(step["executed"])
            assert step["reward"] == np.float32(reward)
            assert (step["terminated"], step["truncated"]) == (terminated, truncated)
            steps += 1
            if terminated or truncated:
                final = recording.arrays["final_observation"][step["final_index"]]
                assert_array_equal(final, np.float32(seen))
                seen, _ = env.reset()
                ends += 1
    assert steps + ROWS >= job.progress.step >= 300
    assert ends + ROWS >= job.progress.episodes >= 45
    assert 2.5 < job.progress.mean_episode_steps < 4.5


def played_alone(client, model, seed, episodes):
    env, returns = Drift(), []
    seen, _ = env.reset(seed=seed)
    with client.session(model) as policy:
        for _ in range(episodes):
            total, ends = 0, False
            while not ends:
                action = np.clip(policy.step(seen), [-1, 0], [1, 3]).astype("f4")
                seen, reward, terminated, truncated, _ = env.step(action)
                total, ends = total + reward, terminated or truncated
            returns.append(total)
            seen, _ = env.reset()
            policy.reset()
    return returns


@pytest.mark.parametrize("kind", [*ENVIRONMENTS, "processes"])
def test_evaluating_gives_each_row_its_share_and_resets_memory(client, model, kind):
    if kind == "processes":
        envs = AsyncVectorEnv([Drift] * ROWS, context="spawn")
    else:
        envs = ENVIRONMENTS[kind]()
    client.models.upload(model, reflexd.gym.describe(envs, memory=4).encode())
    rows = getattr(envs, "num_envs", 1)
    returns = reflexd.gym.evaluate(client, model, envs, 11, seed=SEED)
    envs.close()
    assert len(returns) == 11
    for row in range(rows):
        own = returns[row::rows]
        assert_allclose(own, played_alone(client, model, SEED + row, len(own)), 1e-4)


class Anything(gymnasium.Env):
    """Shows random observations, and checks its actions."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        ends = bool(self.np_random.random() < 0.3)
        return self.observation_space.sample(), 1.0, False, ends, {}


NESTED = spaces.Dict(
    arm=spaces.Tuple((spaces.Box(-1, 1, (2, 2), np.float64), spaces.Discrete(3))),
    camera=spaces.Box(0, 255, (2, 2, 3), np.uint8),
    switches=spaces.MultiBinary(2),
)
SPACES = {
    "discrete": (spaces.Discrete(4, start=-1), spaces.Discrete(3, start=5)),
    "multi": (spaces.MultiDiscrete([2, 3]), spaces.MultiDiscrete([3, 2], start=[1, 0])),
    "nested": (NESTED, spaces.Box(-2, 2, (2, 2))),
    "binary": (spaces.Box(-1, 1, ()), spaces.MultiBinary(3)),
}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", SPACES)
def test_it_makes_a_network_for_any_spaces(client, model, kind, mode):
    envs = vector_of(lambda: Anything(*SPACES[kind]), mode)
    job = reflexd.gym.learn(client, model, envs, "ppo", 100, seed=1)
    version = job.published[-1].version
    assert reflexd.gym.evaluate(client, model, envs, version=version).min() >= 1


def test_choices_enter_the_network_one_hot(client, model):
    env = Anything(spaces.MultiDiscrete([2, 3], start=[0, 4]), spaces.Discrete(2))
    described = json.loads(reflexd.gym.describe(env, hidden=[]))
    del described["layers"][-1], described["outputs"]
    client.models.upload(model, json.dumps(described).encode())
    assert_array_equal(
        client.evaluate(model, [[0, 6], [1, 4]]), [[1, 0, 0, 0, 1], [0, 1, 1, 0, 0]]
    )


def test_it_learns_cartpole_on_gymnasiums_own_vector_environment(client, model):
    envs = gymnasium.make_vec("CartPole-v1", 8)
    seen = []
    job = reflexd.gym.learn(
        client, model, envs, "ppo", 20_000, seed=0, on_progress=seen.append
    )
    assert job.published[-1].active and seen[-1].state == v1.JOB_STATE_SUCCEEDED
    # An untrained policy gets about 10, and this one nearly always 500.
    assert reflexd.gym.evaluate(client, model, envs, seed=0).mean() > 100


def test_a_seed_repeats_a_run(client, model):
    def learned(name, seed):
        job = reflexd.gym.learn(
            *(client, model + name, ENVIRONMENTS["next"](), "ppo", 600),
            seed=seed,
            steps_per_round=128,
        )
        version = job.published[-1].version
        return client.evaluate(job.model, [[1, 2]], version=version).tolist()

    assert learned("a", 1) == learned("b", 1) != learned("c", 2)


def test_an_exception_cancels_the_job_and_explore_goes_on_with_it(client, model):
    class Breaks(Drift):
        def step(self, action):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        reflexd.gym.learn(client, model, Breaks(), "sac", 40)
    (job,) = client.training.list(model)
    assert job.state == v1.JOB_STATE_CANCELLED
    client.training.resume(job)
    assert reflexd.gym.explore(client, job.id, Drift()).progress.step >= 40


def test_a_cancelled_job_ends_the_loop(client, model):
    with pytest.raises(reflexd.JobError, match="was cancelled"):
        reflexd.gym.learn(
            *(client, model, gymnasium.make("CartPole-v1"), "ppo", 10**9),
            on_progress=lambda job: (
                job.state == v1.JOB_STATE_RUNNING and client.training.cancel(job)
            ),
        )


def test_what_does_not_fit_is_refused(client, model):
    box = spaces.Box(-1, 1, (2,))
    with pytest.raises(TypeError, match="no port can hold Text"):
        reflexd.gym.learn(client, model, Anything(spaces.Text(3), box), "ppo", 9)
    with pytest.raises(TypeError, match="make_vec"):
        reflexd.gym.learn(client, model, "CartPole-v1", "ppo", 9)
    unbounded = Anything(box, spaces.Box(-np.inf, np.inf, (2,)))
    with pytest.raises(reflexd.InvalidArgumentError, match="action-min"):
        reflexd.gym.learn(client, model, unbounded, "sac", 9)
    silent = gymnasium.make_vec("CartPole-v1", 2)
    silent.metadata = {}
    with pytest.raises(ValueError, match="does not say how it resets"):
        reflexd.gym.learn(client, model, silent, "ppo", 9)
    assert client.training.list(model) == []

    client.models.upload(model, reflexd.gym.describe(Drift()).encode())
    with pytest.raises(ValueError, match="has 2 values, which is no action in Box"):
        reflexd.gym.evaluate(client, model, Anything(box, spaces.Box(-1, 1, (3,))))
    wider = Anything(spaces.Box(-1, 1, (5,)), box)
    with pytest.raises(reflexd.InvalidArgumentError, match="observation"):
        reflexd.gym.learn(client, model, wider, "ppo", 9)
    assert client.training.list(model)[0].state == v1.JOB_STATE_CANCELLED


def test_only_the_helper_needs_gymnasium():
    script = "import sys; sys.modules['gymnasium'] = None; import reflexd; print('ok')"
    done = run(sys.executable, "-c", f"{script}; import reflexd.gym", check=False)
    assert done.stdout == "ok\n" and 'pip install "reflexd[gym]"' in done.stderr


def test_the_example(server):
    example = ROOT / "examples/python/gymnasium_learn.py"
    printed = run(
        *(sys.executable, example, "Pendulum-v1", "swing", "--steps=800"),
        env={"REFLEXD_SERVER": server.address},
    ).stdout
    assert "version 2" in printed and "mean return of 20 episodes: -" in printed
