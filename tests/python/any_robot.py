"""One robot on any shipped client, behind one interface."""

import contextlib
import os
import subprocess

import numpy as np

import reflexd
from client_support import clients
from harness import PATIENCE, program
from reflexd import v1

KINDS = ["blocking", "asyncio", "cpp"]


class PythonRobot:
    def __init__(self, session):
        self.reset, self._session = session.reset, session

    def step(self, observation, timeout=PATIENCE):
        """Gives the action, or the name of the error's code."""
        try:
            return self._session.step(observation, timeout=timeout).ravel()
        except reflexd.Error as error:
            return error.code.name

    @property
    def uses_shared_memory(self):
        return self._session.uses_shared_memory

    @property
    def clamped(self):
        """The sum of the guards' bits."""
        names = self._session.last.clamped[0]
        return sum(
            v1.Guard.Value("GUARD_" + n.upper().replace("-", "_")) for n in names
        )

    def report(self, reward, terminated=False, truncated=False, executed=None):
        """Gives whether the client took it."""
        try:
            self._session.report(
                reward, terminated=terminated, truncated=truncated, executed=executed
            )
        except ValueError:
            return False
        return True

    def close(self):
        self._session.close()


class CppRobot:
    def __init__(self, process):
        self.process = process

    def _say(self, *words):
        print(*words, file=self.process.stdin, flush=True)

    def reset(self):
        self._say("reset")

    def send(self, observation, timeout):
        self._say("step", round(timeout * 1000), *np.float32(observation).tolist())

    def receive(self):
        line = self.process.stdout.readline().strip()
        return line if line[0].isalpha() else np.float32(line.split())

    def step(self, observation, timeout=PATIENCE):
        self.send(observation, timeout)
        return self.receive()

    def step_on_files(self, *words):
        """Takes a kind, a port and a path for each input."""
        self._say("files", round(PATIENCE * 1000), *words)
        return self.receive()

    @property
    def uses_shared_memory(self):
        self._say("shared")
        return bool(self.receive()[0])

    @property
    def clamped(self):
        self._say("clamped")
        return int(self.receive()[0])

    def report(self, reward, terminated=False, truncated=False, executed=None):
        values = [] if executed is None else np.float32(executed).tolist()
        self._say("report", reward, terminated + 2 * truncated, *values)
        return self.receive() == "OK"

    def close(self):
        self._say("close")
        assert self.receive() == "OK"


@contextlib.contextmanager
def cpp_program(name, arguments, address, token=None):
    """Runs a robot that takes its commands on standard input."""
    with subprocess.Popen(
        [program(name), *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"REFLEXD_SERVER": address, "REFLEXD_TOKEN": token or ""},
    ) as process:
        yield process
    assert process.returncode == 0


@contextlib.contextmanager
def robot_on(kind, address, model="m", id="r", token=None, joints=None, explore=False):
    if kind != "cpp":
        with clients(kind) as connect:
            client = connect(address, token=token)
            yield PythonRobot(client.session(model, id, joints=joints, explore=explore))
        return
    flags = ["--explore"] if explore else []
    words = *flags, model, id, *(joints or ())
    with cpp_program("scripted_robot", words, address, token) as process:
        yield CppRobot(process)


def play(robot, rows):
    return np.array([robot.step(row) for row in rows])


def episode_on(server, rows, model="m"):
    """The actions that Evaluate gives for a whole episode."""
    with reflexd.Client(server.address) as client:
        return client.evaluate(model, np.array(rows)[:, None])[:, 0]
