"""How long a change takes to reach other replicas."""

import contextlib
import signal
import tempfile
import time
from pathlib import Path
from statistics import median

from compare.manual import table, target
from compare.servers import source_of
from database import running_database
from harness import Server
from reflexd import Client


def measure():
    policy, times = source_of("recurrent_legged"), []
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        uri = stack.enter_context(running_database()).create()
        replicas = []
        for name in "abc":
            server = Server(folder / name, ["--store", uri, f"--model=m={policy}"])
            stack.callback(server.start().stop, signal.SIGINT)
            replicas.append(stack.enter_context(Client(server.address)).models)
        for _ in range(20):
            version = replicas[0].upload("m", policy).version
            began = time.perf_counter()
            while any(other.get("m").active_version < version for other in replicas):
                time.sleep(0.002)
            times.append((time.perf_counter() - began) * 1e3)
    row = [f"{median(times):.0f} ms", f"{max(times):.0f} ms"]
    row.append(target("1 s", max(times) < 1000))
    return {"replicas": table(["Median", "Slowest of 20", "Target"], [row])}
