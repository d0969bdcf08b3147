"""What it costs to be safe from a crash, and from a link that loses packets."""

import contextlib
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
import pytest

import reflexd
from bad_link import SERVER_HOST, bad_link
from compare import servers
from compare.manual import number, table, target, times
from harness import Server, background, program, wait_for

# The policy, the robots in a message, and whether they use shared memory.
FLEETS = [
    ("quadrotor", 64, False),
    ("quadrotor", 1024, False),
    ("quadrotor", 1024, True),
    ("recurrent_legged", 1, False),
    ("recurrent_legged", 64, False),
]
# The loss in each direction, and the target for the share that is on time.
LOSSES = [(0.02, 0.999), (0.05, 0.995)]
ROBOTS_OF_A_KIND, LOSSY_SECONDS = 4, 50


def growth_of_replies(policy, robots, is_local):
    """Their mean size as the clients get them, over that without any token."""
    with (servers.local_reflexd if is_local else servers.reflexd)(policy) as server:
        report = server.load(rows=robots, count_bytes=True)
        steps = [report["messages"] // 2] * robots  # A number's size counts too.
        rows = np.zeros((robots, servers.sizes_of(policy)[0]))
        ids = [str(row) for row in range(robots)]
        request = servers.request_for(ids, rows, steps=steps, resets=[True] * robots)
        plain = server.stream([request])[0].ByteSize()
    return report["reply_bytes"] / report["messages"] / plain


def recoveries(policy, robots, is_local):
    """The longest log, and the milliseconds of a first step after kill -9 with it."""
    rows = np.zeros((robots, servers.sizes_of(policy)[0]), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--model=m={servers.source_of(policy)}", "--data-dir=none"]
        flags += ["--listen=off", f"--unix-socket={folder}/socket"] * is_local
        server = Server(Path(folder), [*flags, "--device=cpu"]).start()
        with reflexd.Client(server.address) as client:
            session, sizes, taken = client.vector_session("m", robots), [], []
            while len(sizes) < 2 or sizes[-1] > sizes[0]:
                session.step(rows)
                sizes.append(len(session.states[0]))
            longest = len(sizes) - 2
            for _ in range(5):
                for _ in range(longest):
                    session.step(rows)
                server.kill()
                server.start()
                session.wait_ready()
                began = time.perf_counter()
                session.step(rows)
                taken.append((time.perf_counter() - began) * 1e3)
        server.kill()
    return longest, median(taken)


def tokens():
    rows = []
    for fleet in FLEETS:
        policy, robots, is_local = fleet
        growth = growth_of_replies(*fleet)
        longest, took = recoveries(*fleet)
        is_the_target = fleet == FLEETS[0]
        rows.append(
            [
                servers.TITLES[policy],
                f"{robots:,}" + ", shared memory" * is_local,
                times(growth),
                target("1.25×", growth <= 1.25) if is_the_target else "",
                longest,
                number(took),
                target("20 ms", took <= 20),
            ]
        )
    header = ["Policy", "Robots", "Replies, beside those without tokens", "Target"]
    header += ["Longest log, steps", "Recovery with it, ms", "Target"]
    return {"tokens": table(header, rows)}


def on_time_shares(loss, kinds):
    """Each robot is a process with connections of its own. All run at once."""
    address = f"{SERVER_HOST}:50051"
    command = [program("reflexd"), f"--model=m={servers.source_of('quadrotor')}"]
    command += [f"--listen={address}", "--allow-anonymous", "--data-dir=none"]
    with contextlib.ExitStack() as stack:
        link = stack.enter_context(bad_link(loss=loss, delay=(0.001, 0.001)))
        log = Path(stack.enter_context(tempfile.TemporaryDirectory()), "log")
        process = stack.enter_context(
            background([*link.at_server, *command], log, quiet=True)
        )
        wait_for("reflexd", lambda: '"ready"' in log.read_text())
        server = servers.Running(address, process.pid, "quadrotor")
        place = [*link.at_robot, "env", f"no_grpc_proxy={SERVER_HOST}"]
        options = {"hz": 50, "timeout_ms": 20, "warmup": 5, "seconds": LOSSY_SECONDS}
        pool = stack.enter_context(ThreadPoolExecutor(len(kinds) * ROBOTS_OF_A_KIND))
        groups = [
            [
                pool.submit(server.robot, client, place, resend=resend, **options)
                for _ in range(ROBOTS_OF_A_KIND)
            ]
            for client, resend in kinds
        ]
        reports = [[robot.result() for robot in group] for group in groups]
    return [
        1 - sum(r["missed"] for r in group) / sum(r["steps"] for r in group)
        for group in reports
    ]


def lossy():
    rows = []
    for loss, wanted in LOSSES:
        try:
            without, *shares = on_time_shares(
                loss, [("C++", False), ("C++", True), ("Python", True)]
            )
        except pytest.skip.Exception as reason:
            raise servers.MissingPeerError(reason) from None
        verdict = target(f"{wanted:.1%}", min(shares) >= wanted)
        rows.append([f"{loss:.0%}", *(f"{x:.2%}" for x in (without, *shares)), verdict])
    header = ["Loss each way", "On time without resending", "C++", "Python", "Target"]
    return {"lossy": table(header, rows)}
