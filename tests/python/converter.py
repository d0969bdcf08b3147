"""Runs code that needs PyTorch, LeRobot or ROS 2 in the environment that has it."""

import json
import os
import re

import pytest

from harness import BIN, CORPUS, ROOT, corpus, run

TRAINERS_PYTHON = ROOT / ".tools/trainers/env/bin/python"


def run_tests_with(python, tests, env=None):
    """Runs `tests` with the command `python`, and skips if any of them does."""
    ours = {
        "PYTHONPATH": str(ROOT / "client/python/src"),
        "REFLEXD_BIN": str(BIN),
        "REFLEXD_CORPUS": str(CORPUS),
    }
    command = (*python, "-m", "pytest", "-q", f"tests/python/{tests}")
    printed = run(*command, cwd=ROOT, timeout=580, env=ours | (env or {})).stdout
    print(printed)
    if skipped := re.findall(r"^SKIPPED.*", printed, re.MULTILINE):
        pytest.skip(f"in {tests}, {printed.splitlines()[-1]}: {skipped}")


def has_pytorch():
    return (ROOT / ".tools/trainers/installed").exists()


def convert_arguments(case):
    """Those of reflexd-convert for a case of convert/robots, with whole paths."""
    folder = corpus(f"convert/robots/{case}")
    words = json.loads((folder / "case.json").read_text())["convert"]
    return [str(folder / x) if (folder / x).is_file() else x for x in words]


def convert_with_pytorch(output, *arguments):
    if not has_pytorch():
        pytest.skip("PyTorch is not installed")
    command = (TRAINERS_PYTHON, "-m", "reflexd.convert", *arguments, "-o", output)
    run(*command, env={"PYTHONPATH": str(ROOT / "client/python/src")})
    return output


def has_lerobot():
    return (ROOT / ".tools/lerobot/installed").exists()


def run_with_lerobot(*arguments, timeout):
    """Runs the Python that has LeRobot."""
    folders = ("client/python/src", "tests/python/lerobot_policies")
    path = os.pathsep.join(str(ROOT / folder) for folder in folders)
    env = {"PYTHONPATH": path, "REFLEXD_BIN": str(BIN)}
    python = ROOT / ".tools/lerobot/env/bin/python"
    return run(python, *arguments, cwd=ROOT, env=env, timeout=timeout)
