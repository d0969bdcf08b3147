"""Whether chunk sessions keep time when replies are slow and uneven."""

import contextlib
import random
import signal
import tempfile
import time
from pathlib import Path

import numpy as np

from chunk_support import chunk_robot_on, paced, planner
from client_support import Relay
from compare.manual import number, table, target
from harness import Server
from reflexd import Client

RATE = 50
SECONDS = 60
HORIZON = 32
CLIENTS = {"cpp": "C++", "blocking": "Python", "asyncio": "Python, asyncio"}


class SlowRelay(Relay):
    def __init__(self, backend):
        super().__init__(backend)
        self._dice = random.Random(1)

    def _suffer(self, fault, moment, gate, context):
        if moment == "reply":
            time.sleep(self._dice.uniform(0.05, 0.15))


def play(kind, backend):
    """The observation is the time, so each action is the time that it is meant for."""
    with (
        contextlib.closing(SlowRelay(backend)) as relay,
        chunk_robot_on(kind, relay.address, kind, RATE) as robot,
    ):
        assert robot.step([0]) == [0]
        errors, waits = [], []
        for now in paced(RATE, SECONDS):
            began = time.perf_counter()
            action = robot.step([now])
            waits.append(time.perf_counter() - began)
            if not isinstance(action, str):
                errors.append(abs(action[0] - now))
    lacking, worst = len(waits) - len(errors), max(errors)
    return [
        CLIENTS[kind],
        f"{len(waits):,}",
        lacking,
        f"{worst:.2f}",
        number(np.quantile(waits, 0.99) * 1e3),
        target("0 and 1", lacking == 0 and worst <= 1),
    ]


def measure():
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = Server(folder, []).start()
        stack.callback(server.stop, signal.SIGINT)
        with Client(server.address) as client:
            for kind in CLIENTS:
                client.models.upload(kind, planner(HORIZON))
        rows = [play(kind, server.address) for kind in CLIENTS]
    header = ["Client", "Steps", "Without an action", "Furthest off, ticks"]
    return {"chunks": table([*header, "A step's p99, ms", "Target"], rows)}
