"""What a robot's description and the guards add to the G1's step."""

import contextlib
import functools
import signal
import tempfile
from pathlib import Path

from compare import servers
from compare.manual import in_turns, middle, number, ratio, table, target
from converter import convert_arguments, convert_with_pytorch, has_pytorch
from harness import CORPUS, Server
from reflexd import Client

GUARDS = ("action-min=-3", "action-max=3", "max-action-change=1")
POLICIES = {"G1, 12 joints": "unitree_gym_g1", "G1, 29 joints": "unitree_mjlab_g1"}
# The client, and whether it steps through shared memory or TCP.
PATHS = [("C++", True), ("Python", True), ("C++", False), ("Python", False)]
ROUNDS = 5
MOST_ADDED = 0.1


@contextlib.contextmanager
def serving(file, settings=()):
    """Gives a function that times a client."""
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--model=m={file}", "--device=cpu", f"--unix-socket={folder}/socket"]
        server = Server(Path(folder), ["--threads=0", *flags]).start()
        try:
            if settings:
                server.ctl("set", "m", *settings)
            with Client(server.address) as client:
                ports = {x.name: x.shape[0] for x in client.models.get("m").inputs}
            # Every value is 0.5, which makes a quaternion of unit length.
            asked = {"inputs": max(ports.values())}
            asked |= {"ports": ports} if len(ports) > 1 else {}

            def robot(client, shared):
                address = f"unix:{folder}/socket" if shared else server.address
                running = servers.Running(address, server.process.pid, "m")
                report = running.robot(client, **asked)
                assert report["shared_memory"] == shared and not report["missed"]
                return report

            yield robot
        finally:
            server.stop(signal.SIGINT)


def rows_of(title, case):
    arguments = convert_arguments(case)
    bare = arguments[0]
    if not bare.endswith(".onnx"):
        bare = convert_with_pytorch(servers.EXPORTS / f"{case}.bare.onnx", bare)
    wrapped = convert_with_pytorch(servers.EXPORTS / f"{case}.onnx", *arguments)
    with (
        serving(bare) as plain,
        serving(wrapped) as unguarded,
        serving(wrapped, GUARDS) as guarded,
    ):
        robots = {"bare": plain, "wrapped": unguarded, "guarded": guarded}
        for client, shared in PATHS:
            turns = {k: functools.partial(x, client, shared) for k, x in robots.items()}
            taken = in_turns(ROUNDS, **turns)
            added = {k: ratio(taken[k], taken["bare"], "mean") - 1 for k in taken}
            mean = {k: number(middle(taken[k], "mean")) for k in taken}
            yield [
                title,
                f"{client}, {'shared memory' if shared else 'TCP'}",
                mean["bare"],
                *(f"{mean[k]} ({added[k]:+.0%})" for k in ("wrapped", "guarded")),
                target(f"{MOST_ADDED:.0%}", added["guarded"] < MOST_ADDED),
            ]


def measure():
    if not has_pytorch() or not (CORPUS / "convert/robots").exists():
        raise servers.MissingPeerError("it needs PyTorch and the corpus")
    rows = [row for title, case in POLICIES.items() for row in rows_of(title, case)]
    header = ["Policy", "Client", "Bare, mean µs", "Wrapped", "With guards", "Target"]
    return {"wrapping": table(header, rows)}
