"""Learns one task with Stable-Baselines3, and prints its curve as JSON.

    python -m compare.sb3 '{"task": "cartpole", "seed": 0, "threads": 1}'

"points" is how often it is scored, which is never counted as time. With "until", it
stops at that score. "packages" is a folder in which to find MuJoCo.
"""

import json
import sys
import time

import stable_baselines3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from compare.tasks import TASKS, Timed, score


class Curve(BaseCallback):
    def __init__(self, task, points, until):
        super().__init__()
        self.task, self.until, self.points = task, until, []
        self.interval = task.steps // points
        self.wall = self.cpu = 0.0
        self.since = time.perf_counter(), time.process_time()

    def act(self, observations):
        if normalizer := self.model.get_vec_normalize_env():
            observations = normalizer.normalize_obs(observations)
        return self.model.predict(observations, deterministic=True)[0]

    def add_point(self):
        self.wall += time.perf_counter() - self.since[0]
        self.cpu += time.process_time() - self.since[1]
        point = {"steps": self.num_timesteps, "cpu": self.cpu, "wall": self.wall}
        point |= {"environment": Timed.seconds, "score": score(self.task, self.act)}
        self.points.append(point)
        self.since = time.perf_counter(), time.process_time()

    @property
    def arrived(self):
        best = max((point["score"] for point in self.points), default=None)
        return None not in (best, self.until) and best >= self.until

    def _on_rollout_start(self):
        """Here, the model has learned from all of its steps."""
        last = self.points[-1]["steps"] if self.points else 0
        if self.num_timesteps // self.interval > last // self.interval:
            self.add_point()

    def _on_step(self):
        return not self.arrived

    def _on_training_end(self):
        if not self.arrived:
            self.add_point()


def learn(task, seed, threads=1, points=10, until=None, packages=None):
    if packages:
        sys.path.append(packages)
    task = TASKS[task]
    torch.set_num_threads(threads)
    envs = DummyVecEnv([lambda: Timed(task.make())] * task.robots)
    # A round of PPO keeps its default size, however many robots share it.
    options = {"n_steps": 2048 // task.robots} if task.algorithm == "ppo" else {}
    model = getattr(stable_baselines3, task.algorithm.upper())(
        "MlpPolicy",
        VecNormalize(envs) if task.peer_normalizes else envs,
        policy_kwargs={"net_arch": list(task.hidden)},
        seed=seed,
        device="cpu",
        **options | task.peer_options,
    )
    curve = Curve(task, points, until)
    model.learn(task.steps, callback=curve)
    return curve.points


if __name__ == "__main__":
    print(json.dumps(learn(**json.loads(sys.argv[1]))))
