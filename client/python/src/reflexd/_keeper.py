"""A script that runs a server for as long as its own parent lives.

usage: _keeper.py PARENT_ID FOLDER COMMAND...

It removes FOLDER afterwards, which a parent that was killed cannot do. It watches
the parent's id, because the kernel's own notice comes when the starting thread
ends, and a pipe stays open in the workers that the parent forks.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys

PR_SET_PDEATHSIG = 1
WAKING_SIGNALS = {signal.SIGCHLD, signal.SIGTERM}
POLL_SECONDS = 0.2
# The server saves its sessions as it stops.
STOP_SECONDS = 30


def prepare_server() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    # This script has one thread, so here the kernel's notice is exact.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def keep(parent: int, command: list[str]) -> int:
    """Returns the server's exit status, as a shell would."""
    server = subprocess.Popen(command, preexec_fn=prepare_server)
    while server.poll() is None and os.getppid() == parent:
        woken = signal.sigtimedwait(WAKING_SIGNALS, POLL_SECONDS)
        if woken is not None and woken.si_signo == signal.SIGTERM:
            break
    server.send_signal(signal.SIGINT)  # Unlike SIGTERM, it does not wait for clients.
    try:
        server.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        server.kill()
    status = server.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, WAKING_SIGNALS)
    try:
        sys.exit(keep(int(sys.argv[1]), sys.argv[3:]))
    except OSError as error:
        sys.exit(f"cannot run {sys.argv[3]}: {error.strerror}")
    finally:
        shutil.rmtree(sys.argv[2], ignore_errors=True)
