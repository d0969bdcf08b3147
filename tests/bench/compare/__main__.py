"""Measures Reflexd beside its peers, and writes the results into the manual.

`./dev bench` runs this. Each argument names a part; without any, all are run.
"""

import sys

from compare import (
    cameras,
    chunks,
    kernels,
    learning,
    learning_speed,
    lerobot_sizes,
    local,
    overload,
    pixels,
    recording,
    recovery,
    replicas,
    scale,
    servers,
    transport,
    triton,
    wrapping,
)
from compare.manual import write_section

PARTS = {
    "local": local.measure,
    "wrapping": wrapping.measure,
    "tokens": recovery.tokens,
    "lossy": recovery.lossy,
    "chunks": chunks.measure,
    "cameras": cameras.measure,
    "pixels": pixels.measure,
    "triton": triton.rates,
    "policies": triton.policies,
    "fleet": triton.fleet,
    "transport": transport.measure,
    "kernels": kernels.measure,
    "lerobot": lerobot_sizes.measure,
    "scale": scale.measure,
    "replicas": replicas.measure,
    "overload": overload.measure,
    "recording": recording.measure,
    "learning-scores": learning.scores,
    "learning-peer": learning.beside_peer,
    "learning-residual": learning.residual,
    "learning-speed": learning_speed.to_the_same_score,
    "learning-neighbour": learning_speed.neighbour,
}
GROUPS = {"learning": [part for part in PARTS if part.startswith("learning-")]}


def measure(part, tries=3):
    """Triton has been seen to die, rarely, under perf_analyzer."""
    for _ in range(tries - 1):
        try:
            return PARTS[part]()
        except servers.PeerDiedError as died:
            print(f"REPEATING {part}: {died}", flush=True)
    return PARTS[part]()


parts = [part for word in sys.argv[1:] for part in GROUPS.get(word, [word])]
if unknown := set(parts) - set(PARTS):
    known = ", ".join(PARTS | GROUPS)
    sys.exit(f"there is no part {unknown.pop()!r}; there are {known}")
servers.prepare_policies()
for part in parts or PARTS:
    try:
        for name, text in measure(part).items():
            print(text, end="\n\n", flush=True)
            write_section(name, text)
    except servers.MissingPeerError as missing:
        print(f"SKIPPED {part}: {missing}")
