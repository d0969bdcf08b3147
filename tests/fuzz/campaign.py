"""Runs libFuzzer on each parser. `./dev fuzz` builds it and calls this."""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from seeds import SEEDS

from harness import ROOT, cpu_seconds

FOLDER = ROOT / "build-fuzz"
# Time is the fuzzer's own CPU time, so a busy machine changes no verdict.
HANG_SECONDS = 120


def fuzz(target, minutes):
    """Returns whether it found nothing. A later run goes on from its corpus."""
    corpus, log = FOLDER / "corpus" / target, FOLDER / f"{target}.log"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(SEEDS[target]()):
        (corpus / f"seed-{number}").write_bytes(seed)
    command = [FOLDER / "bin/fuzzer", corpus, f"-artifact_prefix={FOLDER}/{target}-"]
    command += ["-timeout=0", "-rss_limit_mb=6144", "-print_final_stats=1"]
    env = os.environ | {"REFLEXD_FUZZ_TARGET": target}
    with log.open("wb") as file, subprocess.Popen(command, stderr=file, env=env) as it:
        used = 0
        while it.poll() is None:
            used = cpu_seconds(it.pid)
            if used > minutes * 60:
                hangs = used > minutes * 60 + HANG_SECONDS
                it.send_signal(signal.SIGABRT if hangs else signal.SIGUSR1)
            time.sleep(1)
    text = log.read_text(errors="replace")
    runs, edges = (re.findall(r"#(\d+).* cov: (\d+)", text) or [(0, 0)])[-1]
    outcome = f"FOUND SOMETHING: see {log}" if it.returncode else "nothing found"
    print(
        f"{target}: {used:.0f} s, {runs} inputs, {edges} edges; {outcome}", flush=True
    )
    return it.returncode == 0


parser = argparse.ArgumentParser(prog="./dev fuzz")
parser.add_argument("--minutes", type=float, default=10)
parser.add_argument("targets", nargs="*", help=", ".join(SEEDS))
asked = parser.parse_args()
if unknown := set(asked.targets) - set(SEEDS):
    parser.error(f"there is no target {unknown.pop()!r}")
with ThreadPoolExecutor(os.cpu_count()) as pool:
    clean = list(pool.map(lambda t: fuzz(t, asked.minutes), asked.targets or SEEDS))
sys.exit(not all(clean))
