"""Policies that plan chunks, and a robot that plays them on any shipped client."""

import contextlib
import json
import time

import numpy as np

import reflexd
from any_robot import cpp_program
from client_support import clients
from harness import PATIENCE


def planner(horizon, *, size=1, slope=1.0, offset=0.0, recurrent=False, **metadata):
    """Action i is its input, or the sum of its inputs, plus `offset + i * slope`."""
    parameters = {
        "weights": np.tile(np.eye(size), (horizon, 1)).tolist(),
        "bias": np.repeat(offset + slope * np.arange(horizon), size).tolist(),
    }
    port = metadata.pop("port", "input")
    if names := metadata.pop("names", None):
        metadata |= {f"elements.{each}": json.dumps(names) for each in (port, "output")}
    model = {
        "inputs": [{"name": port, "shape": [size]}],
        "layers": [
            {"type": "dense", "out": horizon * size, "parameters": parameters},
            {"type": "reshape", "shape": [horizon, size]},
        ],
        "metadata": {f"reflexd.{key}": str(value) for key, value in metadata.items()},
    }
    if recurrent:
        model["states"] = [{"name": "sum", "shape": [size], "next": "total"}]
        total = {"type": "add", "name": "total", "inputs": [port, "sum"]}
        model["layers"].insert(0, total)
    return json.dumps(model).encode()


class PythonChunkRobot:
    def __init__(self, session):
        self._session = session
        self.reset, self.close = session.reset, session.close

    def step(self, observation):
        """Gives the action, or the name of the error's code and its message."""
        try:
            return self._session.step(observation).ravel().tolist()
        except reflexd.Error as error:
            return f"{error.code.name}: {error}"

    def info(self):
        """The tick, and the version of the newest chunk."""
        return self._session.tick, self._session.last.versions[0]


class CppChunkRobot:
    def __init__(self, process):
        self._process = process

    def _ask(self, *words):
        print(*words, file=self._process.stdin, flush=True)
        return self._process.stdout.readline().strip()

    def step(self, observation):
        line = self._ask("step", *np.float32(observation).tolist())
        return line if line[0].isalpha() else np.float32(line.split()).tolist()

    def info(self):
        return tuple(map(int, self._ask("info").split()))

    def reset(self):
        print("reset", file=self._process.stdin, flush=True)

    def close(self):
        assert self._ask("close") == "OK"


@contextlib.contextmanager
def chunk_robot_on(kind, address, model, rate, *, blend=True, joints=None):
    if kind != "cpp":
        with clients(kind) as connect:
            session = connect(address).chunk_session(
                model, "r", rate=rate, blend=blend, joints=joints, timeout=PATIENCE
            )
            yield PythonChunkRobot(session)
        return
    options = [str(rate).lower(), "blend" if blend else "cut", *(joints or ())]
    with cpp_program("chunk_robot", [model, *options], address) as process:
        yield CppChunkRobot(process)


def paced(rate, seconds=PATIENCE):
    """Wakes at each tick, or at the next one if it is late. Gives the time in ticks."""
    start = time.monotonic()
    while (elapsed := time.monotonic() - start) < seconds:
        time.sleep((1 - elapsed * rate % 1) / rate)
        yield (time.monotonic() - start) * rate
