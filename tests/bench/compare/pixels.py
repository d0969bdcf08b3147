"""What a step with two cameras costs the server, apart from its policy."""

import contextlib
import json
import tempfile
from pathlib import Path

import reflexd
from compare.manual import in_turns, middle, number, table
from frame_support import encode, picture, pixels
from harness import PATIENCE, Server, cpu_seconds, resident_mebibytes

HEIGHT, WIDTH = 480, 640
CAMERAS = ["top", "wrist"]
ROUNDS, ROBOTS, STEPS = 3, 8, 30
SPARSE = {"type": "convolution", "filters": 4, "kernel": 4, "stride": 32}
POLICY = {
    "inputs": [
        {"name": name, "shape": [HEIGHT, WIDTH, 3], "dtype": "uint8"}
        for name in CAMERAS
    ],
    "layers": [
        *(SPARSE | {"name": f"{name}_seen", "inputs": [name]} for name in CAMERAS),
        {"type": "add", "inputs": [f"{name}_seen" for name in CAMERAS]},
        {"type": "reshape", "shape": [-1]},
        {"type": "dense", "out": 7},
    ],
    "seed": 1,
}


def cost(observations, record):
    """Several robots take turns on a server of their own."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        server = Server(Path(folder), ["--drain=0s"]).start()
        stack.callback(server.stop)
        pid = server.process.pid
        client = stack.enter_context(reflexd.Client(server.address, resend=False))
        client.models.upload("m", json.dumps(POLICY).encode())
        client.models.update("m", record=record)
        robots = [client.session("m", timeout=PATIENCE) for _ in range(1 + ROBOTS)]
        for observation in observations:
            robots[0].step(observation)
        seconds, mebibytes = cpu_seconds(pid), resident_mebibytes(pid)
        for i in range(STEPS):
            for robot in robots[1:]:
                robot.step(observations[i % len(observations)])
        return {
            "cpu": 1e3 * (cpu_seconds(pid) - seconds) / (STEPS * ROBOTS),
            "memory": (resident_mebibytes(pid) - mebibytes) / ROBOTS,
        }


def measure():
    files = [encode(picture(i, HEIGHT, WIDTH, grain=6), quality=90) for i in range(4)]

    def of(frame, record=False):
        pairs = zip(files, reversed(files), strict=True)
        sent = [dict(zip(CAMERAS, map(frame, pair), strict=True)) for pair in pairs]
        return lambda: cost(sent, record)

    kinds = {
        "Raw": of(pixels),
        "JPEG": of(reflexd.Jpeg),
        "Raw, recorded": of(pixels, True),
    }
    rows = [
        [kind, number(middle(reports, "cpu")), number(middle(reports, "memory"))]
        for kind, reports in in_turns(ROUNDS, **kinds).items()
    ]
    header = ["Two cameras", "Server's CPU, ms a step", "Its memory, MiB a robot"]
    return {"pixels": table(header, rows)}
