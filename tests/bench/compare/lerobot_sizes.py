"""LeRobot's default sizes: the error against LeRobot, the speed and the memory."""

import os
import re
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from compare.manual import in_turns, middle, number, ratio, table, target, times
from compare.servers import MissingPeerError
from converter import has_lerobot, run_with_lerobot
from harness import Server
from reflexd import Client

TITLES = {"act": "ACT", "diffusion": "Diffusion Policy"}
SPEED_UPS = {"act": 1.3, "diffusion": 2}
THREADS = len(os.sched_getaffinity(0))
PATIENCE = 3600


def resident_bytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) << 10


def weight_bytes(file):
    return sum(len(tensor.raw_data) for tensor in onnx.load(file).graph.initializer)


def timed(function):
    def measure():
        time.sleep(0.2)  # ONNX Runtime's threads spin for a while after a run.
        began = time.perf_counter()
        function()
        return {"seconds": time.perf_counter() - began}

    return measure


def onnx_runtime(file, observation):
    """Gives a function that computes one chunk."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    inputs = {
        port.name: np.broadcast_to(observation[port.name], port.shape).copy()
        for port in session.get_inputs()
    }
    session.run(None, inputs)
    return lambda: session.run(None, inputs)


def measured(folder, server, rounds):
    """The largest error, the memory, and both runtimes' times."""
    file, episode = folder / "policy.onnx", dict(np.load(folder / "episode.npz"))
    expected, seed, id = (episode.pop(key) for key in ("actions", "seed", "session"))
    frames = [
        dict(zip(episode, x, strict=True)) for x in zip(*episode.values(), strict=True)
    ]
    empty = resident_bytes(server)
    server.ctl("--timeout=1h", "upload", "arm", file, timeout=PATIENCE)
    with (
        Client(server.address) as client,
        client.chunk_session(
            "arm", str(id), rate=None, blend=False, seed=int(seed), timeout=PATIENCE
        ) as arm,
    ):
        actions = [arm.step(frames[t % len(frames)]) for t in range(len(expected))]
        memory = resident_bytes(server) - empty

        def ours():
            arm.reset()
            arm.step(frames[0])

        peer = onnx_runtime(file, frames[0])
        taken = in_turns(rounds, ours=timed(ours), peer=timed(peer))
    return np.abs(actions - expected).max(), memory, taken


def row(kind, denoising_steps=None, rounds=5):
    with tempfile.TemporaryDirectory() as name:
        folder, script = Path(name), Path(__file__).with_name("lerobot_peer.py")
        steps = [denoising_steps] if denoising_steps else []
        run_with_lerobot("-P", script, kind, folder, *steps, timeout=PATIENCE)
        weights = weight_bytes(folder / "policy.onnx")
        server = Server(folder, ["--device=cpu", f"--threads={THREADS}"]).start()
        try:
            error, memory, taken = measured(folder, server, rounds)
        finally:
            server.stop(signal.SIGINT)
    speed_up, wanted = ratio(taken["peer"], taken["ours"], "seconds"), SPEED_UPS[kind]
    return [
        TITLES[kind] + (f", {denoising_steps} steps" if steps else ""),
        f"{error:.1e} ({target('1e-3', error <= 1e-3)})",
        *(number(middle(taken[side], "seconds") * 1e3) for side in ("ours", "peer")),
        f"{times(speed_up)} ({target(f'{wanted}×', speed_up >= wanted)})",
        number(weights / 2**20),
        f"{number(memory / 2**20)} ({times(memory / weights)})",
    ]


def measure():
    if not has_lerobot():
        raise MissingPeerError("it needs LeRobot")
    rows = [row("act"), row("diffusion", 10), row("diffusion", 100, rounds=3)]
    header = ["Policy", "Largest error", f"Reflexd on {THREADS} threads, ms"]
    header += [f"ONNX Runtime {onnxruntime.__version__}, ms", "Speed-up"]
    return {"lerobot": table([*header, "Weights, MiB", "Memory, MiB"], rows)}
