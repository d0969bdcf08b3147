"""What is left of the useful rate when robots ask for five times too much."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from compare import servers
from compare.manual import in_turns, middle, number, ratio, table, target

SECONDS, ROUNDS = 3, 3
REFUSALS = ("RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED")


def slowest_health_check(address, while_running):
    slowest = 0
    with grpc.insecure_channel(address) as channel:
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        while not while_running.done():
            began = time.perf_counter()
            assert check(b"") == b"\x08\x01"
            slowest = max(slowest, time.perf_counter() - began)
            time.sleep(0.1)
    return slowest


def overloaded(server, rows, hz, capacity):
    streams = round(5 * capacity / rows / hz)
    load = {"streams": streams, "rows": rows, "hz": hz, "send_deadline": True}
    with ThreadPoolExecutor() as pool:
        running = pool.submit(server.load, REFUSALS, warmup=1, seconds=SECONDS, **load)
        health = slowest_health_check(server.address, running)
    report = running.result()
    return report | {
        "rate": (report["ticks"] - report["missed"]) * rows / SECONDS,
        "asked": streams * rows * hz,
        "refused": report["refused"] * rows / SECONDS,
        "health": health * 1e3,
    }


@contextlib.contextmanager
def apart(policy):
    """A server on half of the CPUs. Its robots get the other half."""
    cpus = sorted(os.sched_getaffinity(0))
    half = len(cpus) // 2
    os.sched_setaffinity(0, cpus[:half] or cpus)
    try:
        with servers.reflexd(policy, f"--threads={half}") as server:
            os.sched_setaffinity(0, cpus[half:])
            yield server
    finally:
        os.sched_setaffinity(0, cpus)


def row(full, policy, rows, hz, serving=servers.reflexd):
    with serving(policy) as server:

        def peak():
            return server.load(streams=16, rows=rows, seconds=0.6)

        capacity = middle([peak() for _ in range(3)], "rate")
        taken = in_turns(
            ROUNDS, peak=peak, over=lambda: overloaded(server, rows, hz, capacity)
        )
    kept, over = ratio(taken["over"], taken["peak"], "rate"), taken["over"]
    peak_rate = middle(taken["peak"], "rate")
    return [
        full,
        f"{servers.TITLES[policy]}, {rows}, {hz} Hz",
        "split" if serving is apart else "shared",
        number(peak_rate),
        f"{middle(over, 'asked') / peak_rate:.1f}×",
        f"{middle(over, 'refused') / peak_rate:.0%}",
        f"{kept:.1%}",
        target("80%", kept >= 0.8),
        " / ".join(number(middle(over, f"refusal_{p}") / 1e3) for p in ("p50", "p99")),
        number(max(report["health"] for report in over)),
    ]


def measure():
    header = [
        "What fills",
        "Policy, robots a message, rate",
        "CPUs",
        "Peak, steps a second",
        "Asked for",
        "Refused",
        "On time",
        "Target",
        "A refusal's p50 / p99, ms",
        "Slowest health check, ms",
    ]
    rows = [
        row("Model", "large_legged", 32, 10),
        row("Model", "recurrent_legged", 64, 10, apart),
        row("Both", "recurrent_legged", 64, 10),
        # These steps run on the event loop, so the model's queue stays empty.
        row("Transport", "quadrotor", 256, 50, apart),
    ]
    return {"overload": table(header, rows)}
