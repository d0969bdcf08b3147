"""Robots with deadlines, on a network that delays, drops and forgets."""

import contextlib
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

import reflexd
from bad_link import SERVER_HOST, bad_link
from harness import QUADROTOR, background, program, wait_for

MODEL = f"--model=drone={QUADROTOR}"
ROBOTS = ["cpp-0", "cpp-1", "blocking", "asyncio"]


def test_the_clients_resume_with_unchanged_actions(serve, tmp_path):
    address = f"{SERVER_HOST}:50051"
    logs = [tmp_path / "cpp", tmp_path / "python"]

    def steps():
        taken = defaultdict(list)
        for log in logs:
            for robot, *values in map(str.split, log.read_text().split("\n")[:-1]):
                if robot in ROBOTS:
                    taken[robot].append(values)
        return taken

    def all_go_on():
        wanted = {robot: len(steps()[robot]) + 25 for robot in ROBOTS}
        wait_for("the robots", lambda: all(len(steps()[r]) > wanted[r] for r in ROBOTS))

    def has_missed(robot):
        return np.diff([int(values[0]) for values in steps()[robot]]).max() > 1

    with bad_link() as link, contextlib.ExitStack() as stack:
        server = [program("reflexd"), MODEL, f"--listen={address}", "--allow-anonymous"]
        server.append("--data-dir=none")
        stack.enter_context(background([*link.at_server, *server], tmp_path / "log"))
        wait_for("reflexd", lambda: '"ready"' in (tmp_path / "log").read_text())
        commands = [
            [program("test_robots"), "drone", 2, 150],
            [sys.executable, Path(__file__).with_name("robots.py"), "drone", 150],
        ]
        env = {"REFLEXD_SERVER": address, "no_grpc_proxy": SERVER_HOST}
        for command, log in zip(commands, logs, strict=True):
            stack.enter_context(background([*link.at_robot, *command], log, env))
        all_go_on()
        assert link.dropped > 0
        # A robot that is opening a spare connection just then may miss nothing.
        for _ in range(6):
            link.forget_connections()
            all_go_on()
            if all(map(has_missed, ROBOTS)):
                break

    with reflexd.Client(serve(MODEL).address) as direct:
        for robot, taken in steps().items():
            _, observations, actions = np.split(np.float32(taken), [1, 23], axis=1)
            expected = direct.evaluate("drone", observations[:, None])[:, 0]
            np.testing.assert_array_equal(actions, expected, robot)
            assert has_missed(robot), f"{robot} missed no deadline"
