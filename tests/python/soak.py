"""Does everything at once to one server, for many minutes: soak.py [MINUTES]"""

import contextlib
import itertools
import json
import signal
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
from numpy.testing import assert_array_equal

import reflexd
import soak_cameras
from harness import (
    BIN,
    CARTPOLE,
    PATIENCE,
    QUADROTOR,
    ROOT,
    Server,
    resident_mebibytes,
    run,
    wait_for,
)
from learning_support import BOUNDS, feed, linear, network
from pinger import Pinger

# Optimized also for a server under a sanitizer, which it then loads harder.
LOAD_GENERATOR = ROOT / "build/bin/reflexctl"
STEADY = f"--model=steady={QUADROTOR}"
FLAGS = [
    STEADY,
    f"--model=cart={CARTPOLE}",
    f"--session-ttl={soak_cameras.SESSION_TTL}s",
]
FLAGS += ["--websocket-listen=127.0.0.1:0"]
FLAGS += [
    "--model-option=cart:keep-versions=3,record-rows=10000,gather-statistics=true"
]
FLAGS += [
    f"--model=watched={CARTPOLE}",
    "--model-option=watched:record=on,record-max-bytes=1048576,max-action-change=1",
]
LEGGED = (ROOT / "tests/bench/policies/recurrent_legged.json").read_text()


class Soak(soak_cameras.CameraActivities):
    """Each activity is a generator that yields the pause before its next turn."""

    def __init__(self, server):
        self.server = server
        self.turns = Counter()
        self.longest_turn = defaultdict(float)
        self._stopping = threading.Event()

    def robots(self, client, dice, count):
        """On a model that never changes, so every action can be checked."""
        session = client.vector_session("steady", count, timeout=PATIENCE)
        while True:
            episode = dice.normal(size=(50, count, 22)).astype(np.float32)
            expected = client.evaluate("steady", episode)
            session.reset()
            for observations, actions in zip(episode, expected, strict=True):
                assert_array_equal(session.step(observations), actions)
                yield 0.02

    def robots_on_shared_memory(self, _, dice):
        """Each episode maps anew, and loses its sessions half way."""
        with reflexd.Client(f"unix:{self.server.ready['unix_socket']}") as client:
            while True:
                episode = dice.normal(size=(50, 8, 22)).astype(np.float32)
                expected = client.evaluate("steady", episode)
                with client.vector_session("steady", 8, timeout=PATIENCE) as session:
                    for step, actions in enumerate(expected):
                        if step == 25:
                            client.close_sessions("steady", session.ids)
                        got = session.step(episode[step])
                        assert_array_equal(got, actions)
                        assert session.uses_shared_memory
                        yield 0.02

    def robots_on_changing_versions(self, client, dice):
        session = client.vector_session("cart", 32, timeout=PATIENCE)
        while True:
            session.reset(dice.random(32) < 0.05)
            assert np.isfinite(session.step(dice.normal(size=(32, 2)))).all()
            yield 0.02

    def robots_that_report(self, client, dice):
        """They are guarded and recorded, and their versions come and go."""
        ids = [f"reporter-{row}" for row in range(8)]
        session = client.vector_session("watched", ids, timeout=PATIENCE)
        last, ended = np.zeros((8, 1)), np.ones(8, bool)
        while True:
            actions = session.step(dice.normal(size=(8, 2)))
            assert (abs(actions - last)[~ended] <= 1).all()
            last, ended = np.float64(actions), dice.random(8) < 0.05
            session.report(dice.normal(size=8), terminated=ended)
            yield 0.02

    def rollouts(self, client, dice):
        models = client.models
        models.upload("watched", CARTPOLE, hold=True)
        for old, new in itertools.cycle([(1, 2), (2, 1)]):
            models.set_shadow("watched", new)
            yield 0.5
            assert models.get_shadow("watched").version == new
            models.set_canary("watched", new, 0.5, end_if_worse=True)
            yield 0.5
            models.compare("watched", old, new)
            models.activate("watched", new, now=True)

    def canaries_and_shadows(self, client, dice):
        """Version n multiplies by n, so each action shows which one gave it."""
        models = client.models
        for gain in 1, 2:
            models.upload("gain", linear(gain), hold=gain > 1)
        ids = ["usual", "tried"]
        while True:
            targets = dice.uniform(0.5, 1, (10, 2, 1)).astype(np.float32)
            models.set_shadow("gain", 2)
            with client.vector_session("gain", ids, timeout=PATIENCE) as session:
                for rows in targets:
                    assert_array_equal(session.step(rows), rows)
                shadow = models.get_shadow("gain")
                # A late copy of an earlier step may count too.
                assert shadow.steps + shadow.skipped_steps >= targets.size, shadow
                assert shadow.steps == 0 or 0.5 <= shadow.difference.largest <= 1, (
                    shadow
                )
                models.set_shadow("gain", 0)
                yield 0.2
                models.set_canary("gain", 2, sessions="tried")
                for rows in targets:
                    assert_array_equal(session.step(rows), rows * [[1], [2]])
                    session.report([3, 5], terminated=[True, True])
            outcomes = models.compare("gain").versions
            assert [each.mean_return for each in outcomes] == [3, 5], outcomes
            models.end_canary("gain")
            yield 0.5

    def replays(self, client, dice):
        wait_for("a step to record", lambda: self.turns["robots_that_report"])
        while True:
            recording = client.training.download_recording(
                "watched", sessions="reporter-0"
            )
            summary = client.models.replay("watched", recording).summary
            assert summary.steps > 0 and summary.different_steps == 0, summary
            yield 2

    def churn(self, client, dice):
        """Half of the sessions are closed, and half are left to expire."""
        with self.server.inference() as stub:
            for turn in itertools.count():
                ids = [f"churn-{turn}-{row}" for row in range(200)]
                inputs = [reflexd.v1.Tensor(values=dice.normal(size=400))]
                named = {"model": "cart", "sessions": ids}
                stub.EvaluateStep(
                    reflexd.v1.EvaluateStepRequest(
                        inputs=inputs, steps=[0] * 200, **named
                    )
                )
                if turn % 2:
                    stub.CloseSessions(reflexd.v1.CloseSessionsRequest(**named))
                yield 0.1

    def uploads(self, client, dice):
        model = json.loads(CARTPOLE.read_text())
        while True:
            model["layers"][0]["parameters"]["mean"] = dice.normal(size=2).tolist()
            client.models.upload("cart", json.dumps(model).encode())
            yield 1

    def deletions(self, client, dice):
        while True:
            client.models.upload("brief", LEGGED.encode())
            with client.vector_session("brief", 100, timeout=PATIENCE) as session:
                session.step(dice.normal(size=(100, 48)))
                client.models.delete("brief", force=True)
            yield 2

    def normalization(self, client, dice):
        while True:
            samples = dice.normal(size=(100, 2))
            client.models.update_normalization("cart", samples, prior_count=100)
            yield 0.2

    def training(self, client, dice):
        while True:
            seen = dice.normal(size=(20, 32, 2))
            data = {"observation": seen, "force": seen[..., :1]}
            job = client.training.train("cart", data, epochs=20, publish=True)
            client.training.delete(job)
            yield 1

    def learning(self, client, _):
        for algorithm in itertools.cycle(["ppo", "sac"]):
            job = client.learn("aim", algorithm, 512, description=network(), **BOUNDS)
            job = feed(client, job)
            assert job.state == reflexd.v1.JOB_STATE_SUCCEEDED, job.error
            client.training.delete(job)
            client.models.delete("aim", force=True)
            yield 1

    def pings(self, client, dice):
        with contextlib.closing(Pinger(self.server.address)) as pinger:
            while True:
                assert pinger.ping()
                yield 10

    def _repeat(self, seed, name, *arguments):
        with reflexd.Client(self.server.address) as client:
            began = time.monotonic()
            for pause in getattr(self, name)(
                client, np.random.default_rng(seed), *arguments
            ):
                self.turns[name] += 1
                took = time.monotonic() - began
                self.longest_turn[name] = max(self.longest_turn[name], took)
                if self._stopping.wait(pause):
                    return
                began = time.monotonic()

    @contextlib.contextmanager
    def running(self):
        """Gives a function that raises what any activity has raised."""
        others = "robots_on_changing_versions churn uploads deletions normalization"
        activities = [("robots", count) for count in (1, 1, 1, 64)]
        activities += [(name,) for name in f"{others} training pings".split()]
        activities.append(("robots_on_shared_memory",))
        activities += [("robots_that_report",), ("rollouts",), ("replays",)]
        activities.append(("canaries_and_shadows",))
        activities.append(("learning",))
        activities += [(name,) for name in soak_cameras.NAMES]
        self.names = {name for name, *_ in activities}
        with ThreadPoolExecutor(len(activities)) as pool:
            loops = [pool.submit(self._repeat, i, *a) for i, a in enumerate(activities)]
            try:
                yield lambda: [loop.result() for loop in loops if loop.done()]
            finally:
                self._stopping.set()
            for loop in loops:
                loop.result()


def speed_beside_a_fresh_server(server, folder):
    """Both meet the same noise, and the soak's own load on the machine."""

    def rate(target):
        flags = "--streams=16", "--warmup=50ms", "--duration=400ms", "--json"
        command = LOAD_GENERATOR, "--server", target.address, "bench", "steady"
        return json.loads(run(*command, *flags).stdout)["steps_per_second"]

    fresh = Server(folder, [STEADY]).start()
    try:
        return median(rate(server) / rate(fresh) for _ in range(40))
    finally:
        fresh.stop(signal.SIGINT)


def main(minutes, folder):
    server = Server(folder / "soaked", [*FLAGS, f"--unix-socket={folder}/s"]).start()
    soak, speeds, memories, began = Soak(server), [], [], time.monotonic()
    try:
        with soak.running() as check:
            for minute in range(1, minutes + 1):
                if minute in (1, minutes):
                    speeds.append(speed_beside_a_fresh_server(server, folder / "fresh"))
                time.sleep(max(began + 60 * minute - time.monotonic(), 0))
                check()
                memory = resident_mebibytes(server.process.pid)
                memories.append(memory)
                stored = (
                    sum(f.stat().st_size for f in server.data_dir.glob("reflexd.*"))
                    / 2**20
                )
                print(
                    f"minute {minute}: {memory:.1f} MiB resident, {stored:.1f} stored",
                    flush=True,
                )
    finally:
        server.stop(signal.SIGINT)
    print(f"beside a fresh server: first {speeds[0]:.2f}×, last {speeds[-1]:.2f}×")
    for name, turns in sorted(soak.turns.items()):
        print(f"{name}: {turns} turns, the longest {soak.longest_turn[name]:.2f} s")
    third = max(minutes // 3, 1)
    growth = median(memories[-third:]) / median(memories[third:-third] or memories)
    robots = [took for name, took in soak.longest_turn.items() if "robots" in name]
    verdicts = {
        f"memory levels off (last third {growth:.2f}× the middle one)": growth < 1.05,
        "the last minute is within 10% of the first": speeds[-1] > 0.9 * speeds[0],
        "no robot starves": max(robots) < 5,
    }
    for claim, holds in verdicts.items():
        print(f"{claim}: {'met' if holds else 'MISSED'}")
    # A sanitizer's own memory and time would decide these.
    return all(verdicts.values()) or BIN.parent.name in ("build-asan", "build-tsan")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(int(sys.argv[1]) if sys.argv[1:] else 30, Path(scratch)))
