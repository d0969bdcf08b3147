"""How well PPO and SAC learn. None of these figures depends on the machine's speed."""

from statistics import mean

import gymnasium
import numpy as np

import reflexd.gym
from compare import learners
from compare.manual import number, table, target
from compare.tasks import TASKS

SEEDS = range(5)
# Stable-Baselines3 takes minutes for each run.
PEER_SEEDS = range(1)
OWN_SEEDS = range(3)
RESIDUAL_STEPS = 20_000


def _columns(task):
    return [task.title, task.algorithm.upper(), f"{task.steps:,}"]


def _last_scores(learn, name, seeds):
    return [learn(name, seed, points=1)[-1]["score"] for seed in seeds]


def _listed(scores):
    return ", ".join(map(number, scores))


def scores():
    rows = []
    for name, task in TASKS.items():
        if task.goal is None:
            continue
        got = _last_scores(learners.in_python, name, SEEDS)
        reached = sum(score >= task.goal for score in got)
        verdict = target(f"{task.goal:g} on four seeds", reached >= 4)
        rows.append([*_columns(task), _listed(got), verdict])
    header = ["Task", "Algorithm", "Steps", "Score of each seed", "Target"]
    return {"learning-scores": table(header, rows)}


def beside_peer():
    rows = []
    for name, task in TASKS.items():
        if task.goal is not None:
            continue
        ours = _last_scores(learners.in_python, name, OWN_SEEDS)
        peer = _last_scores(learners.in_peer, name, PEER_SEEDS)
        met = mean(ours) >= mean(peer) - abs(mean(peer)) / 10
        verdict = target("within a tenth", met)
        rows.append([*_columns(task), _listed(ours), _listed(peer), verdict])
    header = ["Task", "Algorithm", "Steps", "Reflexd", "Stable-Baselines3", "Target"]
    return {"learning-peer": table(header, rows)}


class Miscalibrated(gymnasium.ActionWrapper):
    """A pendulum whose motor always adds a torque to the one that it is asked for."""

    OFFSET = 1.0

    def __init__(self):
        super().__init__(gymnasium.make("Pendulum-v1"))

    def action(self, action):
        return action + np.float32(self.OFFSET)


def _residual_row(seed):
    task = TASKS["pendulum-sac"]
    with learners.served() as (_, _, client):

        def learn(make, steps, **settings):
            job = reflexd.gym.learn(
                client, "m", make(), "sac", steps, seed=seed, **settings
            )
            return job.published[-1]

        first = learn(task.make, task.steps, description=learners.network(task, seed))
        before = learners.score(client, task.make, first.version)
        after = learners.score(client, Miscalibrated, first.version)
        second = learn(
            Miscalibrated, RESIDUAL_STEPS, version=first.version, residual=1.5
        )
        mended = learners.score(client, Miscalibrated, second.version)
    lost, regained = (before - after) / abs(before), (mended - after) / (before - after)
    return [
        seed,
        *map(number, (before, after, mended)),
        *(f"{lost:.0%}", f"{regained:.0%}", "active" if second.active else "held"),
        target("80% of 30% or more", lost >= 0.3 and regained >= 0.8),
    ]


def residual():
    header = ["Seed", "Before", "After the change", "With the residual", "Lost"]
    header += ["Regained", "Its version", "Target"]
    return {"learning-residual": table(header, map(_residual_row, OWN_SEEDS))}
