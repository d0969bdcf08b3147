"""LeRobot's policies where LeRobot is not installed. More is in lerobot_policies/."""

import importlib.util
import re

import numpy as np
import pytest

import reflexd
from converter import has_lerobot, run_with_lerobot
from harness import PATIENCE, emulated_gpu, program, reflexctl, run
from lerobot_examples import converted, example_of
from openpi_support import Policy, url

KINDS = ["act", "diffusion"]


def test_with_lerobot():
    """It has an environment of its own, and one process imports it once."""
    if not has_lerobot():
        pytest.skip("LeRobot is not installed")
    run_with_lerobot("-m", "pytest", "-q", "tests/python/lerobot_policies", timeout=580)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_each_device_gives_lerobots_chunk(device, kind, serve):
    server = serve(f"--device={device}", env=emulated_gpu() if device == "cuda" else {})
    inputs, expected = example_of(kind)
    with reflexd.Client(server.address) as client:
        client.models.upload("arm", converted(kind))
        assert client.models.get("arm").placement.device == device
        # An example's noise is that of seed 0, with the row's number as the id.
        with client.session("arm", "0", seed=0, timeout=PATIENCE) as arm:
            np.testing.assert_allclose(arm.step(inputs), expected, atol=1e-3)


def test_openpis_keys_reach_the_ports(serve):
    server = serve("--websocket-listen=127.0.0.1:0", f"--model=arm={converted('act')}")
    inputs, expected = example_of("act")
    state, top = inputs.values()
    observation = {"state": state, "images": {"top": top}, "prompt": "fold it"}
    actions = Policy(url(server, "arm")).infer(observation)["actions"]
    np.testing.assert_allclose(actions, expected, atol=1e-3)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my policy").mkdir()
    (tmp_path / "my policy/config.json").write_text('{"type": "act"}')
    return tmp_path / "my policy"


def test_the_programs_print_the_command_to_run(folder, server):
    here = {"check": False, "cwd": folder.parent}
    alone = (
        "--listen=off",
        "--unix-socket=s",
        "--metrics-listen=off",
        "--data-dir=none",
    )
    for result in (
        reflexctl("inspect", folder.name, **here),
        server.ctl("upload", "arm", folder.name, **here),
        run(program("reflexd"), *alone, f"--model=arm={folder.name}", **here),
    ):
        printed = result.stdout + result.stderr
        assert result.returncode != 0 and "LeRobot" in printed
        assert "`reflexd-convert 'my policy' -o policy.onnx`" in printed


@pytest.mark.skipif(importlib.util.find_spec("torch"), reason="PyTorch is installed")
def test_without_the_extra_an_upload_says_what_to_install(folder, client):
    with pytest.raises(reflexd.ConversionError, match=re.escape("'reflexd[lerobot]'")):
        client.models.upload("arm", folder)
