"""What two robots' cameras cost a quick control loop on the same server."""

import contextlib
import json
import multiprocessing
import time

import reflexd
from compare import servers
from compare.manual import in_turns, middle, number, ratio, table, target, times
from frame_support import encode, picture, pixels
from harness import PATIENCE

HEIGHT, WIDTH, RATE = 480, 640, 30
ROUNDS, SECONDS = 3, 4
WINDOW = {"type": "convolution", "activation": "relu"}
POLICY = {
    "inputs": [{"name": "top", "shape": [HEIGHT, WIDTH, 3], "dtype": "uint8"}],
    "layers": [
        WINDOW | {"filters": 16, "kernel": 8, "stride": 8},
        WINDOW | {"filters": 32, "kernel": 4, "stride": 2},
        WINDOW | {"filters": 32, "kernel": 3, "stride": 2},
        {"type": "reshape", "shape": [-1]},
        {"type": "dense", "out": 7},
    ],
    "seed": 1,
}


def stream(address, kind, started, stop, results):
    """Reports its frames and their bytes, a second each."""
    files = [encode(picture(i, HEIGHT, WIDTH, grain=6), quality=90) for i in range(4)]
    frames = list(map(reflexd.Jpeg if kind == "JPEG" else pixels, files))
    size = sum(map(len, files)) / len(files) if kind == "JPEG" else frames[0].nbytes
    with reflexd.Client(address) as client, client.session("camera") as session:
        session.step(frames[0])
        started.wait(PATIENCE)
        start, sent = time.monotonic(), 0
        while not stop.wait(start + sent / RATE - time.monotonic()):
            session.step(frames[sent % len(frames)])
            sent += 1
        rate = sent / (time.monotonic() - start)
        results.put((rate, rate * size))


def beside(server, kind):
    context = multiprocessing.get_context("spawn")  # gRPC does not survive a fork.
    count = 0 if kind == "None" else 2
    started, stop = context.Barrier(count + 1), context.Event()
    results = context.Queue()
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            arguments = server.address, kind, started, stop, results
            process = context.Process(target=stream, args=arguments)
            process.start()
            stack.callback(process.join)
            stack.callback(stop.set)
        started.wait(PATIENCE)
        report = server.robot("C++", hz=100, seconds=SECONDS)
        stop.set()
        sent = [results.get(timeout=PATIENCE) for _ in range(count)]
    return report | {
        "frames": sum(frames for frames, _ in sent),
        "bytes": sum(size for _, size in sent),
    }


def measure():
    with servers.reflexd("legged") as server:
        with reflexd.Client(server.address) as client:
            client.models.upload("camera", json.dumps(POLICY).encode())
        kinds = {k: lambda k=k: beside(server, k) for k in ("None", "JPEG", "Raw")}
        taken = in_turns(ROUNDS, **kinds)
    rows = []
    for kind, reports in taken.items():
        slower = ratio(reports, taken["None"], "p99")
        keeps_up = middle(reports, "frames") > 0.95 * 2 * RATE
        rows.append(
            [
                kind,
                number(middle(reports, "frames")),
                number(middle(reports, "bytes") / 1e6),
                number(middle(reports, "p50")),
                number(middle(reports, "p99")),
                times(slower),
                "" if kind == "None" else target("2×", slower <= 2 and keeps_up),
            ]
        )
    header = ["Cameras", "Frames/s", "MB/s", "Robot's p50, µs", "p99, µs"]
    return {"cameras": table([*header, "p99 against quiet", "Target"], rows)}
