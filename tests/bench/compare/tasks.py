"""The tasks that both Reflexd and Stable-Baselines3 learn, and how they are scored.

It needs only Gymnasium, since the two sides run in different environments.
"""

import time
from dataclasses import dataclass, field

import gymnasium
import numpy as np

EPISODES = 20  # A score is the mean return of so many deterministic episodes.
SCORING_SEED = 10_000


@dataclass(frozen=True)
class Task:
    environment: str
    algorithm: str
    steps: int
    goal: float | None = None  # Without one, Stable-Baselines3 sets the bar.
    hidden: tuple[int, ...] = (64, 64)
    memory: int = 0  # The width of a GRU. Such a policy sees no velocities.
    # Stable-Baselines3 fails on some tasks without these. Reflexd gets no such help.
    peer_options: dict = field(default_factory=dict)
    peer_normalizes: bool = False

    @property
    def title(self):
        return self.environment + (" without velocities, GRU" if self.memory else "")

    @property
    def robots(self):
        return 8 if self.algorithm == "ppo" else 1

    def make(self):
        env = gymnasium.make(self.environment, disable_env_checker=True)
        if not self.memory:
            return env
        space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
        return gymnasium.wrappers.TransformObservation(env, lambda x: x[::2], space)


TASKS = {
    "cartpole": Task("CartPole-v1", "ppo", 100_000, goal=500),
    "pendulum": Task(
        "Pendulum-v1",
        "ppo",
        300_000,
        goal=-200,
        peer_options={"gamma": 0.9, "learning_rate": 1e-3},
    ),
    "pendulum-sac": Task("Pendulum-v1", "sac", 20_000, goal=-200),
    "memory": Task("CartPole-v1", "ppo", 300_000, goal=475, memory=32),
    "cheetah": Task("HalfCheetah-v5", "ppo", 500_000, peer_normalizes=True),
    "acrobot": Task("Acrobot-v1", "ppo", 100_000),
    "hopper": Task("Hopper-v5", "ppo", 100_000, peer_normalizes=True),
    "inverted": Task("InvertedPendulum-v5", "ppo", 50_000, peer_normalizes=True),
    "reacher": Task("Reacher-v5", "ppo", 100_000, peer_normalizes=True),
    "inverted-sac": Task("InvertedPendulum-v5", "sac", 10_000, hidden=(256, 256)),
    "reacher-sac": Task("Reacher-v5", "sac", 10_000, hidden=(256, 256)),
}


class Timed(gymnasium.Wrapper):
    """Adds the time that environments spend on their own work to `Timed.seconds`."""

    seconds = 0.0

    def step(self, action):
        start = time.perf_counter()
        outcome = self.env.step(action)
        Timed.seconds += time.perf_counter() - start
        return outcome


def score(task, act):
    """`act` maps a row of observations for each episode to a row of actions."""
    envs = gymnasium.vector.SyncVectorEnv([task.make] * EPISODES)
    observations, _ = envs.reset(seed=SCORING_SEED)
    returns, running = np.zeros(EPISODES), np.ones(EPISODES, bool)
    while running.any():
        observations, rewards, terminated, truncated, _ = envs.step(act(observations))
        returns += rewards * running
        running &= ~(terminated | truncated)
    envs.close()
    return float(returns.mean())
