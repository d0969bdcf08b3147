"""The programs reflexd and reflexctl. `reflexd.serve` finds the server here."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

BIN = Path(__file__).parent / "bin"


def _become(name: str) -> NoReturn:
    # Python ignores these signals, and the program would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.execv(BIN / name, [name, *sys.argv[1:]])


def reflexd() -> NoReturn:
    _become("reflexd")


def reflexctl() -> NoReturn:
    _become("reflexctl")
