"""What recording costs the robots, and how long it takes to read a recording."""

import tempfile
import time
from statistics import median

import numpy as np

from compare import servers
from compare.manual import in_turns, middle, number, ratio, table, target, times
from reflexd import Client

ROBOTS = 64
HZ = 50
POLICIES = "legged", "recurrent_legged"
# Noise compresses worst.
OBSERVATIONS = np.random.default_rng(0).normal(size=(1000, ROBOTS, 48)).astype("f4")


def simulate(client, seconds):
    """One vector session that reports, as fast as it is answered."""
    took = []
    with client.vector_session("m", ROBOTS) as robots:
        end = time.perf_counter() + seconds
        while (began := time.perf_counter()) < end:
            rows = OBSERVATIONS[len(took) % len(OBSERVATIONS)]
            robots.step(rows)
            took.append(time.perf_counter() - began)
            robots.report(rows[:, 0])
    return {"rate": ROBOTS * len(took) / seconds, "p99": np.quantile(took, 0.99) * 1e6}


def off_and_on(client, rounds, measure):
    def with_record(on):
        client.models.update("m", record=on)
        report = measure()
        time.sleep(0.6)  # For the last flush, which must not slow the next round.
        return report

    taken = in_turns(
        rounds, off=lambda: with_record(False), on=lambda: with_record(True)
    )
    return taken["off"], taken["on"]


def cost_of(policy, rounds, seconds):
    with (
        tempfile.TemporaryDirectory() as folder,
        servers.reflexd(policy, f"--unix-socket={folder}/socket") as server,
        Client(f"unix:{folder}/socket") as client,
    ):
        fleet = {"streams": ROBOTS, "connections": ROBOTS, "seconds": seconds}
        fleet["warmup"] = 0.5  # Or else connecting would decide the p99.
        for load, measure in (
            (f"Streams at {HZ} Hz", lambda: server.load(hz=HZ, **fleet)),
            ("Streams, flat out", lambda: server.load(**fleet)),
            ("One vector session, flat out", lambda: simulate(client, seconds)),
        ):
            off, on = off_and_on(client, rounds, measure)
            rate, p99 = ratio(on, off, "rate"), ratio(on, off, "p99")
            yield [
                servers.TITLES[policy],
                load,
                *(number(middle(off, "rate")), times(rate)),
                *(number(middle(off, "p99")), times(p99)),
                target("5%", rate >= 0.95 and p99 <= 1.05),
            ]


def cost(rounds=7, seconds=2):
    rows = [row for policy in POLICIES for row in cost_of(policy, rounds, seconds)]
    header = ["Policy", f"{ROBOTS} robots as", "Steps/s", "When recording", "p99, µs"]
    return table([*header, "When recording", "Target"], rows)


def minute_from(robots, minutes):
    """The seconds that it takes to read one robot's last 3,000 steps."""
    with servers.reflexd("legged") as server, Client(server.address) as client:
        client.models.update("m", record=True)
        fleet = client.vector_session("m", robots)
        download = client.training.download_recording
        noise = np.random.default_rng(0)
        for _ in range(minutes):
            since = time.time()
            for step in range(60 * HZ):
                before = time.time()
                fleet.step(noise.random((robots, 48), np.float32))
                # A download flushes, which gives blocks the size that they have
                # when the steps come at their real pace.
                if step % (HZ // 2) == 0:
                    download("m", sessions=fleet.ids[0], since=before)
        took = []
        for _ in range(9):
            began = time.perf_counter()
            minute = download("m", sessions=fleet.ids[0], since=since)
            took.append(time.perf_counter() - began)
            assert len(minute.arrays["step"]) == 60 * HZ
        return median(took)


def reading(robots=32):
    sizes = (robots, 1), (robots, 10), (10 * robots, 1)
    took = [minute_from(*size) for size in sizes]
    rows = [
        [*size, number(seconds * 1e3), times(seconds / took[0])]
        for size, seconds in zip(sizes, took, strict=True)
    ]
    return table(["Robots", "Minutes", "One robot's minute, ms", "Ratio"], rows)


def measure():
    return {"recording-cost": cost(), "recording-reads": reading()}
