"""PyTorch policies in a robot's description. See also test_robot_descriptions.py."""

import numpy as np
import onnx
import pytest
import torch
from convert_support import attachment, noise

import reflexd
from harness import corpus
from robot_support import assert_case_matches, assert_refused

CHECKPOINT = corpus("convert/torch/made_rsl_mlp/model_4.pt")
DESCRIPTION = """
reflexd_robot: 1
default_position: [0, 0, 0, 0, 1]
kp: [1, 1, 1, 1, 1]
kd: [1, 1, 1, 1, 1]
observation:
- {term: gravity}
- {term: joint_velocity}
- {term: joint_position, joints: [0, 1, 2, 3, 4]}
action: {joints: [3, 0, 4, 1], scale: [0.5, -2, 1, 1]}
"""


@pytest.fixture
def robot(tmp_path):
    (tmp_path / "robot.yaml").write_text(DESCRIPTION)
    return tmp_path / "robot.yaml"


@pytest.mark.parametrize("name", ["rl_sar_go2_history", "unitree_gym_g1"])
def test_a_case_matches_at_every_step(name, client, tmp_path, capsys):
    assert_case_matches(name, client, tmp_path, capsys)


@pytest.mark.parametrize("in_two_steps", [False, True])
def test_what_learning_needs_survives(in_two_steps, robot, client, upload, tmp_path):
    reflexd.convert(CHECKPOINT, tmp_path / "bare.onnx", activation="elu")
    bare = upload(tmp_path / "bare.onnx")
    if in_two_steps:
        wrapped = upload(reflexd.convert(tmp_path / "bare.onnx", robot=robot))
    else:
        wrapped = upload(reflexd.convert(CHECKPOINT, activation="elu", robot=robot))

    before, after = map(client.models.get_normalization, (bare, wrapped))
    assert (after.mean, after.stddev) == (before.mean, before.stddev)
    assert after.count == before.count > 0
    assert attachment(client, wrapped, "critic") == attachment(client, bare, "critic")
    a, b, c, d = noise(client, bare)["std"]
    np.testing.assert_allclose(noise(client, wrapped)["std"], [2 * b, d, 0, a / 2, c])
    assert any("own rebuilding" in x for x in client.models.get(wrapped).notices)


def test_a_changed_weight_gets_no_new_example(robot, tmp_path):
    model = onnx.load_from_string(reflexd.convert(CHECKPOINT, activation="elu"))
    matrix = next(x for x in model.graph.initializer if len(x.dims) == 2)
    matrix.raw_data = (onnx.numpy_helper.to_array(matrix) * 1.00001).tobytes()
    onnx.save(model, tmp_path / "changed.onnx")
    assert_refused("own example", tmp_path / "changed.onnx", robot=robot)


class Remembering(torch.nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell, self.head = cell(12, 8, num_layers=2), torch.nn.Linear(8, 4)
        self.register_buffer("hidden", torch.full((2, 1, 8), 0.3))

    def forward(self, x):
        y, self.hidden = self.cell(x[None], self.hidden)
        return self.head(y[0])


@pytest.mark.parametrize("cell", [torch.nn.GRU, torch.nn.RNN])
def test_a_live_module_keeps_its_memory_and_its_start(cell, robot, client, upload):
    module = Remembering(cell)
    name = upload(
        reflexd.convert(module, example_inputs=torch.zeros(1, 12), robot=robot)
    )
    positions, speeds = torch.randn(2, 6, 1, 5)
    upright = np.tile([1, 0, 0, 0], (6, 1, 1))
    sensors = {"joint_position": positions.numpy(), "joint_velocity": speeds.numpy()}
    targets = client.evaluate(name, sensors | {"orientation": upright})
    down, joints = torch.tensor([[0, 0, -1]]), [3, 0, 4, 1]
    for position, speed, target in zip(positions, speeds, targets, strict=True):
        action = module(torch.cat([down, speed[:, joints], position], 1)).detach()
        expected = action.numpy() * [0.5, -2, 1, 1] + [0, 0, 1, 0]
        np.testing.assert_allclose(target[:, joints], expected, atol=1e-5)
