"""The G1 and the Go2 walk in MuJoCo from their raw sensors."""

import re
import sys

import pytest

import reflexd
from converter import convert_arguments, convert_with_pytorch
from harness import PATIENCE, ROOT, corpus, run
from mujoco_scenes import PERIOD, SECONDS, WALKS, Scene

STEPS = round(SECONDS / PERIOD)


@pytest.fixture(scope="module", params=WALKS)
def robot(request, tmp_path_factory):
    """Its name, and the file of its wrapped policy."""
    file = tmp_path_factory.mktemp("wrapped") / f"{request.param}.onnx"
    convert_with_pytorch(file, *convert_arguments(WALKS[request.param].case))
    return request.param, file


def walk(server, name, crashes=()):
    scene = Scene(name)
    with (
        reflexd.Client(server.address) as client,
        client.session("walk", timeout=PATIENCE) as policy,
    ):
        for step in range(STEPS):
            if step in crashes:
                server.kill()
                server.start()
            policy.step(scene.sensors())
            scene.advance(**policy.last.outputs)
    scene.assert_has_walked()
    return scene.data.qpos.tolist()


def test_it_walks_as_far_and_a_crash_changes_nothing(robot, serve):
    name, file = robot
    server = serve("--model", f"walk={file}")
    # Neither crash falls on a whole cycle of the gait clock.
    assert walk(server, name) == walk(server, name, crashes=(333, 710))


def test_the_example_walks_it(robot, serve, tmp_path):
    (name, file), plot = robot, tmp_path / "walk.png"
    printed = run(
        *(sys.executable, ROOT / "examples/python/mujoco_walk.py"),
        *(corpus(f"convert/scenes/{name}.xml"), file, "--plot", plot),
        env={"REFLEXD_SERVER": serve().address},
    ).stdout
    distance = float(re.search(r"after 20 s it is (\S+) m away", printed)[1])
    assert distance == pytest.approx(WALKS[name].distance, rel=0.05)
    assert plot.read_bytes().startswith(b"\x89PNG")
