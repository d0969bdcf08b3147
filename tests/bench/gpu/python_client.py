"""Adds the Python client's round trips to the table that `gpu_bench client` began.

Exits with 3 if a package that the client needs is missing.
"""

import argparse
import functools
import json
import sys
from pathlib import Path

import peers


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    parser.add_argument("policies", type=Path, nargs="+")
    parser.add_argument("--rehearse", action="store_true", help="only small sizes")
    arguments = parser.parse_args()
    try:
        numpy, reflexd = peers.need("numpy"), peers.need("reflexd")
    except peers.Missing as reason:
        print(f"\nSKIPPED the Python client: {reason}")
        return peers.SKIPPED

    client = reflexd.Client(arguments.address)
    for path in arguments.policies:
        width = json.loads(path.read_text())["inputs"][0]["shape"][0]
        for rows in [1, 64] if arguments.rehearse else [1, 64, 4096]:
            ids = [f"python-{i}" for i in range(rows)]
            x = numpy.random.default_rng(1).uniform(-1, 1, (rows, width))
            x = x.astype("float32")
            actions, times = [], []
            for model in (path.stem, f"cpu-{path.stem}"):
                with client.vector_session(model, ids, timeout=60) as robots:
                    robots.step(x)
                    actions.append(robots.step(x).copy())
                    step = functools.partial(robots.step, x)
                    peers.microseconds(step, peers.WARM_UP_SECONDS / 2)
                    times.append(peers.microseconds(step, peers.MEASURED_SECONDS / 2))
                    transport = "shared memory" if robots.uses_shared_memory else "gRPC"
            if not numpy.abs(actions[0] - actions[1]).max() <= peers.TOLERANCE:
                sys.exit(f"{path.stem} at {rows} rows: the GPU disagrees with the CPU")
            figures = [*numpy.percentile(times[0], [50, 99]), numpy.median(times[1])]
            cells = " | ".join(f"{figure:.1f}" for figure in figures)
            case = f"Python | {transport} | {path.stem} | {rows}"
            print(f"| {case} | {cells} |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
