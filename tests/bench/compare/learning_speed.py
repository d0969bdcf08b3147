"""How quickly a job learns, and what a robot beside it notices."""

import math
import os
import tempfile
import time
from pathlib import Path
from statistics import median

from compare import learners, servers
from compare.manual import in_turns, middle, number, ratio, table, target, times
from compare.tasks import TASKS
from harness import background, wait_for

SEEDS = range(3)
POINTS = 20
TIMED = "cartpole", "pendulum", "pendulum-sac"
NEIGHBOURS = ("pendulum", 10**9), ("pendulum-sac", 10**6), ("pendulum-sac", 10**9)


def _arrival(curve, goal):
    """The first point with that score, or else the last one."""
    return next((point for point in curve if point["score"] >= goal), curve[-1])


def _typical(learn, name, **options):
    """The arrival of the seed with the median time, and the curves."""
    curves = [learn(name, seed, points=POINTS, **options) for seed in SEEDS]
    goal = TASKS[name].goal
    arrivals = [_arrival(curve, goal) for curve in curves]
    arrivals.sort(key=lambda point: (point["score"] < goal, point["wall"]))
    return arrivals[len(arrivals) // 2], curves


def _peer_threads():
    """One thread or all, whichever PyTorch is quicker with on networks so small."""
    choices = {1, len(os.sched_getaffinity(0))}
    return min(
        choices,
        key=lambda threads: learners.in_peer(
            "cartpole", 0, threads=threads, points=POINTS, until=-math.inf
        )[0]["wall"],
    )


def to_the_same_score():
    rows, threads = [], _peer_threads()
    for name in TIMED:
        task = TASKS[name]
        peer, _ = _typical(learners.in_peer, name, threads=threads, until=task.goal)
        for side, learn in (
            ("Stable-Baselines3", None),
            ("Reflexd, from Python", learners.in_python),
            ("Reflexd, from C++", learners.in_cpp),
        ):
            point, curves = _typical(learn, name) if learn else (peer, [])
            quicker = peer["wall"] / point["wall"]
            arrived = point["score"] >= task.goal
            is_alike = learn is learners.in_python
            rows.append(
                [
                    f"{task.title}, {task.algorithm.upper()}, to {task.goal:g}",
                    side if arrived else f"{side}, which **did not get there**",
                    *map(number, (point["steps"], point["wall"])),
                    f"{point['environment'] / point['wall']:.0%}",
                    number(median(c[-1]["wall"] for c in curves)) if learn else "",
                    times(quicker) if learn and arrived else "",
                    target("5×", arrived and quicker >= 5) if is_alike else "",
                ]
            )
    header = ["Task", "Learner", "Steps", "Seconds", "Environment's share"]
    header += ["Seconds for all steps", "Quicker", "Target"]
    return {"learning-speed": table(header, rows)}


def _beside_a_job(client, address, task, steps, robot):
    job = learners.start_job(client, task, 0, steps)
    command = learners.simulator_command(address, job, task, 0)
    with (
        tempfile.TemporaryDirectory() as folder,
        background(command, Path(folder, "log"), quiet=True),
    ):
        first = wait_for("updates", lambda: client.training.get(job).progress.updates)
        report = robot()
        assert client.training.get(job).progress.updates > first
    client.training.cancel(job)
    time.sleep(0.5)  # For its checkpoint, which must not slow the quiet round.
    return report


def _neighbour_row(name, steps, transport, rounds=3):
    task = TASKS[name]
    with learners.served() as (server, address, client):
        client.models.upload("m", learners.network(task, 0).encode())
        reached = server.address if transport == "TCP" else address
        running = servers.Running(reached, server.process.pid, name)

        def robot():
            return running.robot("C++", inputs=3, hz=500, warmup=0.3, seconds=2)

        quiet, busy = in_turns(
            rounds,
            quiet=robot,
            busy=lambda: _beside_a_job(client, address, task, steps, robot),
        ).values()
    slower = ratio(busy, quiet, "p99")
    latencies = [
        " / ".join(number(middle(side, key)) for key in ("p50", "p99"))
        for side in (quiet, busy)
    ]
    verdict = target("2×", slower <= 2)
    job = f"{task.algorithm.upper()}, {steps:,} steps"
    return [job, transport, *latencies, times(slower), verdict]


def neighbour():
    rows = [
        _neighbour_row(name, steps, transport)
        for name, steps in NEIGHBOURS
        for transport in ("TCP", "Shared memory")
    ]
    header = ["Job", "The robot is on", "Quiet: p50 / p99, µs", "Beside the job"]
    return {"learning-neighbour": table([*header, "Ratio of p99", "Target"], rows)}
