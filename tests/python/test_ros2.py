"""Runs the tests in ros2/, which have a real rclpy and an environment of their own."""

import importlib.util
import shutil
import sys

import numpy as np
import onnx
import pytest
import yaml

import reflexd
from converter import convert_arguments, convert_with_pytorch, run_tests_with
from harness import ROOT, run

ROS_PYTHON = ROOT / ".tools/ros2/bin/python"
needs_ros = pytest.mark.skipif(
    not (ROOT / ".tools/ros2/requirements").exists(), reason="ROS 2 is not installed"
)


def private_network():
    """A command's prefix that leaves it only loopback, where that is permitted."""
    if not (shutil.which("unshare") and shutil.which("ip")):
        return ()
    script = 'ip link set lo up && exec "$@"'
    prefix = ("unshare", "--map-root-user", "--net", "sh", "-c", script, "sh")
    return prefix if run(*prefix, "true", check=False).returncode == 0 else ()


def run_with_ros(file, models):
    python = (*private_network(), ROS_PYTHON)
    run_tests_with(python, f"ros2/{file}", {"CONVERTED_MODELS": str(models)})


def convert_leg(folder, name, motors=("hip", "knee", "ankle"), **changes):
    """A policy of three joints that adds up its terms, the nth of them n times."""
    terms = [
        *("joint_position", "joint_velocity", "gravity", "angular_velocity"),
        *("linear_velocity", "command", "last_action"),
    ]
    policy = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 20]>'
        "g (float[N, 21] obs) => (float[N, 3] action) { action = MatMul(obs, w) }"
    )
    weights = np.vstack([n * np.eye(3, dtype=np.float32) for n in range(1, 8)])
    policy.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(policy, folder / "policy.onnx")
    kp = {"hip": 10, "knee": 20, "ankle": 30}
    description = {
        "reflexd_robot": 1,
        "control_period": 0.02,
        "joint_names": list(motors),
        "default_position": [0, 0, 0],
        "kp": [kp[motor] for motor in motors],
        "kd": [kp[motor] / 10 for motor in motors],
        "observation": [{"term": term} for term in terms],
        "action": {"scale": 1, "joints": [motors.index(joint) for joint in kp]},
    } | changes
    robot = folder / "robot.yaml"
    robot.write_text(yaml.safe_dump({k: v for k, v in description.items() if v}))
    reflexd.convert(folder / "policy.onnx", folder / f"{name}.onnx", robot=robot)


@needs_ros
def test_the_node(tmp_path):
    convert_leg(tmp_path, "leg")
    convert_leg(tmp_path, "reordered", motors=("ankle", "hip", "knee"))
    convert_leg(tmp_path, "faster", control_period=0.01)
    convert_leg(tmp_path, "unnamed", control_period=None, joint_names=None)
    run_with_ros("test_ros2_node.py", tmp_path)


@needs_ros
def test_the_go2_walks_through_the_node(tmp_path):
    arguments = convert_arguments("rl_sar_go2_history")
    convert_with_pytorch(tmp_path / "go2.onnx", *arguments)
    run_with_ros("test_ros2_walk.py", tmp_path)


@pytest.mark.skipif(importlib.util.find_spec("rclpy"), reason="rclpy is installed")
def test_without_ros_the_command_says_what_to_do():
    result = run(sys.executable, "-m", "reflexd.ros2", check=False)
    assert result.returncode == 1 and "setup.bash" in result.stderr
