"""Runs the Python blocks of docs/python.md, in order, as one program."""

import re

import numpy as np

import reflexd
from harness import CARTPOLE, ROOT


class Robot:
    """What the page's loops drive. It stops after ten actions."""

    def __init__(self):
        self.actions = []

    @property
    def running(self):
        return len(self.actions) < 10

    def observe(self):
        return [0.0, 0.05]

    def act(self, action):
        self.actions.append(action)

    def hold_still(self):
        self.actions.append(None)


def test_the_manual(serve, tmp_path, monkeypatch):
    server = serve("--model", f"cartpole={CARTPOLE}")
    monkeypatch.setenv("REFLEXD_SERVER", server.address)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    with reflexd.Client() as client:
        expected = client.evaluate("cartpole", np.tile([0, 0.05], (10, 1, 1)))[:, 0]

    page = (ROOT / "docs/python.md").read_text()
    names, loops = {}, 0
    for block in re.findall(r"^```python\n(.*?)^```", page, re.S | re.M):
        names["robot"] = robot = Robot()
        exec(block.replace("localhost:50051", server.address), names)
        given = [action for action in robot.actions if action is not None]
        assert np.array_equal(np.reshape(given, (-1, 1)), expected[: len(given)])
        loops += not robot.running
    assert loops == 3
    assert names["actions"].shape == (64, 1)
    assert names["job"].published[-1].version == 3
    assert (tmp_path / "cartpole.onnx").stat().st_size > 0
    names["client"].close()
