"""A task that is learned in a few thousand steps, and loops that feed a job."""

import json

import numpy as np

from harness import PATIENCE, wait_for
from reflexd import v1

ROBOTS = 8
EPISODE_STEPS = 8
BOUNDS = {"action_min": -2, "action_max": 2}
# Doing nothing earns about -2.7, and doing right 0.
LEARNED = -0.8


def network(outputs=1, memory=False, seed=1):
    layers = [{"type": "gru", "hidden": 8}] if memory else []
    layers += [{"type": "dense", "out": 16, "activation": "tanh"}]
    layers += [{"type": "dense", "out": outputs}]
    inputs = [{"name": "target", "shape": [1]}]
    return json.dumps({"inputs": inputs, "seed": seed, "layers": layers})


def linear(*gains):
    """A policy whose outputs are these multiples of the target."""
    parameters = {"weights": [[gain] for gain in gains], "bias": 0}
    layers = [{"type": "dense", "out": len(gains), "parameters": parameters}]
    inputs = [{"name": "target", "shape": [1]}]
    return json.dumps({"inputs": inputs, "layers": layers}).encode()


def closeness(targets, actions):
    return -np.square(actions.reshape(targets.shape) - targets)[:, 0]


def right_side(targets, choices):
    return (choices.ravel() == (targets[:, 0] > 0)).astype(float)


class Aiming:
    """Robots that are shown a new target at each step, and paid for hitting it."""

    def __init__(
        self, client, name="sim", reward=closeness, robots=ROBOTS, seed=0, **options
    ):
        options = {"explore": True, "simulated": True, "timeout": PATIENCE} | options
        ids = [f"{name}-{row}" for row in range(robots)]
        self.policy = client.vector_session("aim", ids, seed=seed, **options)
        self.client, self.ids = client, ids
        self.reward = reward
        self.random = np.random.default_rng(seed)
        self.targets = self.random.uniform(-1, 1, (robots, 1))
        self.ticks = 0
        self.rewards = []

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        # A session's own close gives up after a second, with the last report.
        with self.policy:
            if error is None:
                self.policy.step(self.targets)
        self.client.close_sessions("aim", self.ids)

    def tick(self, takeover=None):
        actions = self.policy.step(self.targets)
        assert np.isfinite(actions).all()
        executed = None if takeover is None else takeover(self.targets)
        rewards = self.reward(self.targets, actions if executed is None else executed)
        self.targets = self.random.uniform(-1, 1, self.targets.shape)
        self.ticks += 1
        ends = np.full(len(rewards), self.ticks % EPISODE_STEPS == 0)
        self.policy.report(
            rewards, truncated=ends, final_observation=self.targets, executed=executed
        )
        self.rewards.append(rewards)
        return actions

    def play(self, steps, **options):
        for _ in range(steps // len(self.targets)):
            self.tick(**options)

    def play_until(self, what, condition):
        wait_for(what, lambda: self.play(32 * ROBOTS) or condition(), 10 * PATIENCE)


def feed(client, job, **options):
    """Gives a job exactly its steps, and returns it at its end."""
    with Aiming(client, **options) as robots:
        robots.play(job.total_steps)
    return ended(client, job)


def is_over(client, job):
    return client.training.get(job).state != v1.JOB_STATE_RUNNING


def ended(client, job):
    wait_for("the job's end", lambda: is_over(client, job), 10 * PATIENCE)
    return client.training.get(job)


def plain_return(client, version=0):
    targets = np.linspace(-1, 1, 41)[:, None]
    actions = client.evaluate("aim", targets, version=version)
    return EPISODE_STEPS * closeness(targets, actions).mean()


def assert_learned(client, job):
    assert job.state == v1.JOB_STATE_SUCCEEDED, job.error
    (published,) = job.published
    assert published.active, published.held_because
    assert job.progress.step == job.total_steps
    wait_for(
        "the new version",
        lambda: client.models.get("aim").active_version == published.version,
    )
    assert plain_return(client) > LEARNED
