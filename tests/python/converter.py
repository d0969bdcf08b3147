"""Runs reflexd-convert where PyTorch is installed, for tests that run elsewhere."""

import json
import os

import pytest

from harness import BIN, ROOT, corpus, run

TRAINERS_PYTHON = ROOT / ".tools/trainers/env/bin/python"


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
