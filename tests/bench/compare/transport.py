"""Reflexd beside the floor that gRPC sets."""

import contextlib
import os

import numpy as np

from compare import servers
from compare.manual import (
    counted,
    in_turns,
    middle,
    number,
    ratio,
    table,
    target,
    times,
)

ROUNDS = 15
ECHOES = [["callback"], ["queue", "1"], ["queue", str(os.cpu_count())]]


def beside_the_fastest_echo(**load):
    rows = load.get("rows", 1)
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(servers.reflexd("quadrotor"))
        request = servers.request_for(
            [f"robot-{i}" for i in range(rows)],
            np.full((rows, 22), 0.5),
            steps=[1000] * rows,
            resets=[True] * rows,
        )
        reply = ours.stream([request])[0].SerializeToString()
        echo = max(
            (stack.enter_context(servers.echo("quadrotor", k, reply)) for k in ECHOES),
            key=lambda it: middle([it.load(**load) for _ in range(3)], "rate"),
        )
        taken = in_turns(
            ROUNDS, ours=lambda: ours.load(**load), echo=lambda: echo.load(**load)
        )
    return taken["ours"], taken["echo"]


def row(label, taken, key, wanted="", met=None):
    share = ratio(*taken, key)
    values = [middle(reports, key) for reports in taken]
    verdict = target(wanted, met(share, values[0])) if wanted else ""
    return [label, *map(number, values), times(share), verdict]


def measure():
    def near_the_echo(share, _):
        return share >= 0.95

    one = beside_the_fastest_echo()
    rows = [
        row("One robot: steps a second", one, "rate", "0.95×", near_the_echo),
        row("One robot: p50, µs", one, "p50", "1.1×", lambda share, _: share <= 1.1),
        row("One robot: p99, µs", one, "p99", "1.25×", lambda share, _: share <= 1.25),
    ]
    for connections in 1, 64:
        taken = beside_the_fastest_echo(streams=64, connections=connections)
        label = f"64 streams on {counted(connections, 'connection')}: steps a second"
        rows.append(row(label, taken, "rate", "0.95×", near_the_echo))
    for streams in 1, 4:
        rows.append(
            row(
                f"256 robots a message, {counted(streams, 'stream')}: steps a second",
                beside_the_fastest_echo(rows=256, streams=streams, connections=streams),
                "rate",
                "2 million or 0.6×",
                lambda share, rate: rate >= 2e6 or share >= 0.6,
            )
        )
    header = ["Load", "Reflexd", "Echo", "Ratio", "Target"]
    return {"transport": table(header, rows)}
