"""The Python examples, run as a user would run them."""

import importlib.util
import re
import sys

import numpy as np
import pytest

import reflexd
from harness import QUADROTOR, ROOT, corpus, run

EXAMPLES = ROOT / "examples/python"
BALANCE = EXAMPLES / "cartpole_v1.json"


@pytest.fixture(scope="module")
def server(serve_module):
    return serve_module("--model", f"balance={BALANCE}")


def example(server, script, *arguments):
    command = [sys.executable, EXAMPLES / script, *arguments]
    return run(*command, env={"REFLEXD_SERVER": server.address}, check=False)


def fly(server, checkpoint, plot, *arguments):
    """Returns the exit status, and each drone's distance at first and at last."""
    if importlib.util.find_spec("l2f") is None:
        pytest.skip("the simulator l2f is not installed")
    result = example(server, "raptor_hover.py", checkpoint, "--plot", plot, *arguments)
    found = re.findall(r"released (\S+) m away, ends within (\S+) m", result.stdout)
    assert len(found) == 8, result.stderr
    return result.returncode, *np.array(found, float).T


def test_raptor_holds_the_hover(server, tmp_path):
    plot = tmp_path / "flights.png"
    status, first, last = fly(server, corpus("rltools/raptor/model.h5"), plot)
    assert max(first) > 0.3 and max(last) < 0.1 and status == 0
    assert server.metric('reflexd_steps_total{model="raptor"}') == 8 * 600
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_same_layers_untrained_do_not(server, tmp_path):
    arguments = ("--model", "untrained", "--seconds", "3")
    status, _, last = fly(server, QUADROTOR, tmp_path / "falls.png", *arguments)
    assert min(last) > 1 and status == 1


def rewards(server, environment, model):
    result = example(server, "gymnasium_loop.py", environment, model, "--episodes=2")
    assert result.returncode == 0, result.stderr
    return [float(text) for text in re.findall(r"reward (\S+)", result.stdout)]


def test_gymnasium_balances_the_pole_only_with_the_right_policy(server):
    assert rewards(server, "CartPole-v1", "balance") == [500, 500]
    with reflexd.Client(server.address) as client:
        client.models.upload("topple", BALANCE.read_bytes().replace(b" 10,", b" -10,"))
    assert max(rewards(server, "CartPole-v1", "topple")) < 100


def test_gymnasium_resets_a_recurrent_policy_for_each_episode(server):
    policy = b"""{"inputs": [{"name": "x", "shape": [3]}], "seed": 1,
                  "layers": [{"type": "gru", "hidden": 1}]}"""
    with reflexd.Client(server.address) as client:
        client.models.upload("swing", policy)
        client.models.update("swing", record_rows=1000)
        rewards(server, "Pendulum-v1", "swing")
        served = client.training.download_recording("swing").arrays
    assert sorted(served["step"][served["started"] != 0]) == [0, 200]
