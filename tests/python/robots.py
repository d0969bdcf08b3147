"""tests/e2e/robots.cc with the Python clients: robots.py MODEL TIMEOUT_MS"""

import asyncio
import contextlib
import sys
import threading
import time

import numpy as np

import reflexd

MODEL, TIMEOUT = sys.argv[1], int(sys.argv[2]) / 1000


def note(robot, session, observation, action):
    """Returns the next observation."""
    words = robot, session.last.step, *observation.tolist(), *action.tolist()
    sys.stdout.write(" ".join(map(str, words)) + "\n")
    sys.stdout.flush()
    return np.sin(3 * observation + action.sum() + np.arange(22, dtype=np.float32))


def blocking():
    session = reflexd.Client().session(MODEL, "blocking", timeout=TIMEOUT)
    observation = np.ones(22, np.float32)
    while True:
        with contextlib.suppress(reflexd.DeadlineExceededError):
            observation = note(
                "blocking", session, observation, session.step(observation)
            )
        time.sleep(0.02)


async def concurrent():
    session = reflexd.AsyncClient().session(MODEL, "asyncio", timeout=TIMEOUT)
    observation = np.zeros(22, np.float32)
    while True:
        with contextlib.suppress(reflexd.DeadlineExceededError):
            action = await session.step(observation)
            observation = note("asyncio", session, observation, action)
        await asyncio.sleep(0.02)


threading.Thread(target=blocking, daemon=True).start()
asyncio.run(concurrent())
