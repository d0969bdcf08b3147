"""Learns a task with Reflexd or with Stable-Baselines3, and gives its curve.

A curve is a list of points, each with "steps", "score", "wall" and "environment". The
last two are the seconds so far, in all and in the environments' own steps.
"""

import contextlib
import json
import signal
import sysconfig
import tempfile
import time
from pathlib import Path

import gymnasium
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import reflexd
import reflexd.gym
from compare.servers import MissingPeerError
from compare.tasks import EPISODES, SCORING_SEED, TASKS, Timed
from harness import ROOT, Server, program, run

TRAINERS = ROOT / ".tools/trainers/env/bin/python"
HOURS = 2 * 3600


@contextlib.contextmanager
def served():
    """Gives a server with default settings, its socket, and a client on that."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--threads=0", "--device=cpu", f"--unix-socket={folder}/socket"]
        server = Server(Path(folder), flags).start()
        try:
            with reflexd.Client(address := f"unix:{folder}/socket") as client:
                yield server, address, client
        finally:
            server.stop(signal.SIGINT)


def environments(make, rows):
    return SyncVectorEnv([make] * rows, autoreset_mode=AutoresetMode.SAME_STEP)


def network(task, seed):
    return reflexd.gym.describe(
        task.make(),
        hidden=task.hidden,
        activation="tanh" if task.algorithm == "ppo" else "relu",
        memory=task.memory,
        seed=seed,
    )


def score(client, make, version):
    envs = environments(make, EPISODES)
    returns = reflexd.gym.evaluate(
        client, "m", envs, EPISODES, version=version, seed=SCORING_SEED
    )
    return float(returns.mean())


def scored(client, task, curve):
    """Points after the first that has the task's goal get no score, but the last."""
    arrived = False
    for point in curve:
        if not arrived or point is curve[-1]:
            point["score"] = score(client, task.make, point["version"])
            arrived = task.goal is not None and point["score"] >= task.goal
    return curve


def last_point(job, start, environment):
    wall, made = time.perf_counter() - start, job.published[-1]
    point = {"steps": job.progress.step, "version": made.version, "active": made.active}
    return point | {"wall": wall, "environment": environment}


class Snapshots(gymnasium.vector.VectorWrapper):
    """Has the job publish a held version now and then, on Reflexd's own clock."""

    def __init__(self, envs, client, interval):
        super().__init__(envs)
        self.client, self.interval = client, interval
        self.steps, self.points, self.job = 0, [], None
        self.start = time.perf_counter()

    def step(self, actions):
        if self.steps // self.interval > len(self.points):
            self.job = self.job or self.client.training.list("m")[-1]
            made = self.client.training.publish(self.job, hold=True).publication
            point = {"steps": self.steps, "version": made.version}
            wall = time.perf_counter() - self.start
            self.points.append(point | {"wall": wall, "environment": Timed.seconds})
        self.steps += self.num_envs
        return self.env.step(actions)


def _keep_snapshots(client, description, points):
    if points > 1:
        client.models.upload("m", description.encode())
        client.models.update("m", keep_versions=points + 2)


def in_python(name, seed, points=1):
    """Through a real server, with the shipped client and default settings."""
    task = TASKS[name]
    description = network(task, seed)
    with served() as (_, _, client):
        _keep_snapshots(client, description, points)
        envs = environments(lambda: Timed(task.make()), task.robots)
        interval = task.steps // points if points > 1 else 2 * task.steps
        Timed.seconds, envs = 0.0, Snapshots(envs, client, interval)
        job = reflexd.gym.learn(
            *(client, "m", envs, task.algorithm, task.steps),
            description=description,
            seed=seed,
        )
        end = last_point(job, envs.start, Timed.seconds)
        return scored(client, task, [*envs.points[: points - 1], end])


def start_job(client, task, seed, steps, **settings):
    space = task.make().action_space
    if isinstance(space, gymnasium.spaces.Discrete):
        settings["discrete"] = True
    else:
        settings |= {"action_min": space.low, "action_max": space.high}
    return client.learn("m", task.algorithm, steps, seed=seed, **settings)


def simulator_command(address, job, task, seed, **options):
    options |= {"server": address, "job": job.id, "seed": seed, "robots": task.robots}
    options["environment"] = task.environment
    return program("simulator_bench"), json.dumps(options)


def in_cpp(name, seed, points=1):
    """The same from the C++ client, with the environment compiled."""
    task = TASKS[name]
    description = network(task, seed)
    with served() as (_, address, client):
        _keep_snapshots(client, description, points)
        start = time.perf_counter()
        job = start_job(client, task, seed, task.steps, description=description)
        starting = time.perf_counter() - start
        interval = task.steps // points
        command = simulator_command(address, job, task, seed, interval=interval)
        report = json.loads(run(*command, timeout=HOURS).stdout)
        end = last_point(client.training.wait(job), start, report["environment"])
        curve = [p | {"wall": p["wall"] + starting} for p in report["points"]]
        return scored(client, task, [*curve, end])


def in_peer(name, seed, **options):
    if not TRAINERS.exists():
        raise MissingPeerError("Stable-Baselines3 is not installed")
    options |= {"task": name, "seed": seed, "packages": sysconfig.get_path("purelib")}
    done = run(TRAINERS, "-m", "compare.sb3", json.dumps(options), timeout=HOURS)
    return json.loads(done.stdout.splitlines()[-1])
