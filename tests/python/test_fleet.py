"""A hundred robots on three replicas, behind HAProxy, while things go wrong."""

import asyncio
import contextlib
import signal
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import reflexd
from harness import PATIENCE, QUADROTOR, background, free_port, program, wait_for
from proxy import running_proxy

MODEL = f"--model=drone={QUADROTOR}"
ROBOT, OPERATOR = "a-token-for-the-robots", "a-token-for-the-operator"
INPUTS = 22
PAUSE = 0.05


class Fleet:
    """Robots in closed loops, so that one wrong step spoils all that follow."""

    def __init__(self, address, folder):
        self.address, self.cpp_log = address, folder / "robots"
        self.stopping = threading.Event()
        self.python_steps = defaultdict(list)  # Of (number, observation, action).

    def note(self, ids, session, observations, actions):
        """Returns the next observations."""
        rows = zip(
            ids, np.atleast_2d(observations), np.atleast_2d(actions), strict=True
        )
        for robot, observation, action in rows:
            self.python_steps[robot].append((session.last.step, observation, action))
        return np.sin(3 * observations + actions.sum(-1, keepdims=True) + 1)

    def blocking(self, seed, rows=None):
        observations = start_of(seed, rows)
        ids = [f"python-{seed}-{row}" for row in range(rows or 1)]
        with reflexd.Client(self.address, token=ROBOT) as client:
            make = client.vector_session if rows else client.session
            session = make("drone", ids if rows else ids[0], timeout=PATIENCE)
            while not self.stopping.wait(PAUSE):
                observations = self.note(
                    ids, session, observations, session.step(observations)
                )

    async def concurrent(self, seeds):
        async def run(client, seed):
            observation, robot = start_of(seed), f"asyncio-{seed}"
            session = client.session("drone", robot, timeout=PATIENCE)
            while not self.stopping.is_set():
                observation = self.note(
                    [robot], session, observation, await session.step(observation)
                )
                await asyncio.sleep(PAUSE)

        async with reflexd.AsyncClient(self.address, token=ROBOT) as client:
            await asyncio.gather(*(run(client, seed) for seed in seeds))

    @contextlib.contextmanager
    def running(self):
        env = {"REFLEXD_SERVER": self.address, "REFLEXD_TOKEN": ROBOT}
        command = [program("test_robots"), "drone", 20]
        with (
            ThreadPoolExecutor(16) as pool,
            background(command, self.cpp_log, env) as self.cpp,
        ):
            self.loops = [pool.submit(self.blocking, seed) for seed in range(10)]
            self.loops += [
                pool.submit(self.blocking, seed, 10) for seed in (10, 11, 12)
            ]
            self.loops.append(pool.submit(asyncio.run, self.concurrent(range(20, 60))))
            try:
                yield self
            finally:
                self.stopping.set()
            self.cpp.send_signal(signal.SIGINT)
            assert self.cpp.wait(PATIENCE) == 0
            for loop in self.loops:
                loop.result()

    def cpp_lines(self):
        assert self.cpp.poll() in (None, 0), self.cpp_log.read_text()[-1000:]
        return self.cpp_log.read_text().split("\n")[:-1]

    def counts(self):
        for loop in self.loops:
            assert not loop.done(), loop.result()
        counts = defaultdict(
            int, {robot: len(steps) for robot, steps in list(self.python_steps.items())}
        )
        for line in self.cpp_lines():
            counts[line.partition(" ")[0]] += 1
        return counts

    def all_go_on(self):
        before = self.counts()

        def have_stepped():
            counts = self.counts()
            return (
                sum(count > before[robot] + 3 for robot, count in counts.items()) == 100
            )

        wait_for("every robot to go on", have_stepped)

    def steps(self):
        steps = defaultdict(list, self.python_steps)
        for line in self.cpp_lines():
            robot, number, *values = line.split()
            values = np.array(values, np.float32)
            steps[robot].append((int(number), values[:INPUTS], values[INPUTS:]))
        return steps


def start_of(seed, rows=None):
    shape = (rows, INPUTS) if rows else INPUTS
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def test_no_step_is_lost_or_run_twice(serve, database, tmp_path):
    (tmp_path / "tokens").write_text(f"fleet robot {ROBOT}\nops operator {OPERATOR}\n")
    flags = [MODEL, "--store", database.create(), "--tokens", tmp_path / "tokens"]
    flags += ["--require-steps", "--drain=1s"]
    flags += ["--max-queue-time=0"]  # Or else a replica that stalls would shed steps.
    replicas = [
        serve(*flags, f"--health-listen=127.0.0.1:{free_port()}") for _ in range(3)
    ]

    def sessions(server):
        return server.metric('reflexd_sessions_open{model="drone"}')

    with (
        running_proxy(replicas, tmp_path) as proxy,
        Fleet(proxy.address, tmp_path).running() as fleet,
    ):

        def restart(server, stop):
            stop()
            fleet.all_go_on()
            server.start()
            wait_for("three replicas", lambda: proxy.replicas_up() == 3)

        fleet.all_go_on()
        assert sum(map(sessions, replicas)) == 100
        for server in replicas:
            restart(server, server.stop)
        busiest = max(replicas, key=sessions)
        restart(busiest, busiest.kill)

        database.stop()
        fleet.all_go_on()
        busiest = max(replicas, key=sessions)
        busiest.kill()  # While nobody can ask the database for its sessions.
        fleet.all_go_on()
        database.start()
        busiest.start()
        for server in replicas:
            wait_for("the store", lambda s=server: s.metric("reflexd_store_connected"))
        fleet.all_go_on()

    with reflexd.Client(serve(MODEL).address) as single:
        for robot, steps in fleet.steps().items():
            numbers, observations, actions = map(np.array, zip(*steps, strict=True))
            expected = single.evaluate("drone", observations[:, None])[:, 0]
            np.testing.assert_array_equal(actions, expected, robot)
            np.testing.assert_array_equal(np.diff(numbers), 1, robot)
            # The check can fail: without one step, the later actions differ.
            skipped = single.evaluate("drone", np.delete(observations, 5, 0)[:, None])
            assert (skipped[5, 0] != actions[6]).any()
    print(sum(map(len, fleet.steps().values())), "steps")
