"""Reflexd beside Triton, and beside a server of one's own around ONNX Runtime."""

import bisect
import contextlib
import csv
import functools
import json
import os
import subprocess
import tempfile
from pathlib import Path

import tritonclient.grpc as triton

from compare import servers
from compare.manual import (
    bars,
    counted,
    in_turns,
    middle,
    number,
    ratio,
    table,
    target,
    times,
)
from harness import run, tool

ROBOTS = 64
OWN_STREAMS = {"streams": ROBOTS, "seconds": 1}
PLAIN = "Plain ONNX Runtime server"
ANALYZED, TRITON = "Reflexd, perf_analyzer", "Triton, perf_analyzer"


def cpu_times(server):
    clients = os.times()
    return {
        "server": server.cpu_seconds(),
        "client": clients.children_user + clients.children_system,
    }


def costs(server, before, steps):
    """In µs a step."""
    return {k: (now - before[k]) / steps * 1e6 for k, now in cpu_times(server).items()}


def perf_analyzer(server, *flags, **options):
    command = [tool("perf_analyzer"), "-i", "grpc", "-u", server.address, "-m", "m"]
    # Any three windows count as stable: the rounds take care of noise.
    command += ["--async", "--stability-percentage=999", "--sequence-length=1000"]
    run(*command, *flags, **options)


def closed_loop(server, threads=16, streaming=True):
    """Steps a second from 64 robots, and both sides' CPU time for each."""

    def served():
        with triton.InferenceServerClient(server.address) as client:
            (model,) = client.get_inference_statistics("m").model_stats
            return model.inference_count

    steps, before = served(), cpu_times(server)
    with tempfile.NamedTemporaryFile("r") as file:
        flags = [f"--concurrency-range={ROBOTS}", f"--max-threads={threads}"]
        flags += ["-p", 400, "-f", file.name, *["--streaming"] * streaming]
        perf_analyzer(server, *flags, timeout=30)  # It waits for ever on a dead server.
        (row,) = csv.DictReader(file)
    return {"rate": float(row["Inferences/Second"])} | costs(
        server, before, served() - steps
    )


@functools.cache
def best_for_triton(policy):
    """The fastest of some settings for the server, and then for its client."""
    tried = {}

    def measure(settings, *clients):
        with servers.triton_server(policy, *settings) as server:
            for client in clients:
                tried[settings, client] = closed_loop(server, *client)["rate"]
        return max(tried, key=tried.get)

    for instances in sorted({1, os.cpu_count()}):
        for delay in 0, 500:
            settings, _ = measure((instances, delay), (4, True))
    return measure(settings, (1, True), (16, True), (4, False))


def _describe(settings, client):
    return (
        f"Triton's best here: {counted(settings[0], 'instance')} and a queue delay of "
        f"{settings[1]} µs, with `--max-threads={client[0]}"
        f"{' --streaming' * client[1]}`."
    )


def own_client(server, **options):
    before = cpu_times(server)
    report = server.load(warmup=0.2, **options)
    steps = report["rate"] * (options["seconds"] + 0.2)
    return report | costs(server, before, steps)


def rates():
    settings, client = best_for_triton("quadrotor")
    with (
        servers.reflexd("quadrotor") as ours,
        servers.local_reflexd("quadrotor") as local,
        servers.triton_server("quadrotor", *settings) as peer,
    ):
        taken = in_turns(
            7,
            triton=lambda: closed_loop(peer, *client),
            same=lambda: closed_loop(ours, *client),
            streams=lambda: own_client(ours, **OWN_STREAMS),
            shared=lambda: own_client(local, **OWN_STREAMS),
            vector=lambda: own_client(ours, rows=ROBOTS, seconds=1),
        )
    cases = [
        ("triton", TRITON, None),
        ("same", "Reflexd, the same command", 5),
        ("streams", "Reflexd, own client, a stream each", 6.4),
        ("shared", "Reflexd, the same on shared memory", 10),
        ("vector", "Reflexd, own client, all in one message", 10),
    ]
    rows, plotted = [], {}
    for key, label, wanted in cases:
        gain = ratio(taken[key], taken["triton"], "rate")
        plotted[label] = middle(taken[key], "rate")
        verdict = target(f"{wanted}×", gain >= wanted) if wanted else ""
        cost = " / ".join(number(middle(taken[key], k)) for k in ("server", "client"))
        rows.append([label, number(plotted[label]), times(gain), verdict, cost])
    header = ["Server and client", "Steps a second", "Beside Triton", "Target"]
    parts = [
        bars(
            "triton",
            f"{servers.TITLES['quadrotor']}, 64 robots: steps a second",
            {"": plotted},
        ),
        table([*header, "CPU µs a step: server / client"], rows),
        _describe(settings, client),
    ]
    return {"triton": "\n\n".join(parts)}


def policies():
    rows, plotted = [], {}
    for policy in "quadrotor", "legged", "recurrent_legged":
        with contextlib.ExitStack() as stack:
            ours = stack.enter_context(servers.reflexd(policy))
            plain = stack.enter_context(servers.onnx_server(policy))
            measures = {
                "Reflexd": functools.partial(ours.load, **OWN_STREAMS),
                PLAIN: functools.partial(plain.load, **OWN_STREAMS),
            }
            with contextlib.suppress(servers.MissingPeerError):
                settings, client = best_for_triton(policy)
                peer = stack.enter_context(servers.triton_server(policy, *settings))
                measures[ANALYZED] = functools.partial(closed_loop, ours, *client)
                measures[TRITON] = functools.partial(closed_loop, peer, *client)
            taken = in_turns(5, **measures)
        title = servers.TITLES[policy]
        plotted[title] = {name: middle(taken[name], "rate") for name in taken}
        gain = ratio(taken["Reflexd"], taken[PLAIN], "rate")
        rows.append(
            [
                title,
                times(gain),
                target("2×", gain >= 2) if policy == "recurrent_legged" else "",
                times(ratio(taken[ANALYZED], taken[TRITON], "rate"))
                if TRITON in taken
                else "not run",
            ]
        )
    plot = bars("policies", "64 robots on their own streams: steps a second", plotted)
    header = ["Policy", "Beside the plain server", "Target"]
    header += ["Beside Triton, both under perf_analyzer"]
    return {"policies": f"{plot}\n\n{table(header, rows)}"}


FLEETS = [1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512]


def late_share(server, robots):
    report = server.load(streams=robots, hz=100, warmup=0.3, seconds=2)
    return report["missed"] / report["ticks"]


def late_share_in_triton(server, robots):
    """Counted from sending, and not from the tick as ours are, which favours it."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "profile.json")
        flags = [f"--request-rate-range={robots * 100}", f"--num-of-sequences={robots}"]
        flags += ["--streaming", f"--max-threads={min(robots, 4)}", "-p", 600]
        try:
            perf_analyzer(server, *flags, f"--profile-export-file={path}", timeout=6)
        except subprocess.TimeoutExpired:  # It never ends once it has fallen behind.
            return 1
        (experiment,) = json.loads(path.read_text())["experiments"]
    requests = sorted(experiment["requests"], key=lambda request: request["timestamp"])
    requests = requests[robots * 30 :]
    span = (requests[-1]["timestamp"] - requests[0]["timestamp"]) / 1e9
    if len(requests) < 0.95 * span * robots * 100:
        return 1
    late = [r["response_timestamps"][0] - r["timestamp"] > 10e6 for r in requests]
    return sum(late) / len(late)


def largest_fleet(late, server):
    """One stall of a shared machine spoils a run, so each size has three tries."""

    def fails(robots):
        return all(late(server, robots) > 0.001 for _ in range(3))

    passed = bisect.bisect(FLEETS, False, key=fails)
    return FLEETS[passed - 1] if passed else 0


def fleet():
    found = {}
    for policy in "quadrotor", "recurrent_legged":
        sizes = found[servers.TITLES[policy]] = {}
        for name, start in ("Reflexd", servers.reflexd), (PLAIN, servers.onnx_server):
            with start(policy) as server:
                sizes[name] = largest_fleet(late_share, server)
        with contextlib.suppress(servers.MissingPeerError):
            for settings in (1, 0), (os.cpu_count(), 500):
                with servers.triton_server(policy, *settings) as server:
                    size = largest_fleet(late_share_in_triton, server)
                sizes[TRITON] = max(size, sizes.get(TRITON, 0))
    names = ["Reflexd", PLAIN, TRITON]
    rows = [[k, *(v.get(name, "not run") for name in names)] for k, v in found.items()]
    return {"fleet": table(["Policy", *names], rows)}
