"""A robot walks in MuJoCo, and knows the policy only through the node's topics."""

import contextlib

import numpy as np
from ros2_support import LockStep, converted

from mujoco_scenes import PERIOD, SECONDS, Scene


def test_the_go2_walks_with_its_joints_shuffled(serve):
    scene = Scene("go2")
    server = serve("--model", f"walk={converted('go2')}")
    random = np.random.default_rng(0)
    joints = scene.joint_names
    published = random.permutation(joints).tolist()

    def sense():
        """In another order at every tick."""
        readings, order = scene.sensors(), random.permutation(len(joints))
        for port in ("joint_position", "joint_velocity"):
            readings[port] = readings[port][order]
        robot.sense(readings, [joints[index] for index in order])

    robot = LockStep(model="walk", server=server.address, joints=published)
    with contextlib.closing(robot):
        robot.attach()
        sense()
        robot.enable()
        for _ in range(round(SECONDS / PERIOD)):
            robot.tick()
            scene.advance(*np.array(robot.command(joints)))
            sense()
        assert list(robot.targets[-1].name) == published != joints
        assert robot.details()["missed_ticks"] == "0"
    print(f"walked {scene.distance:.3f} m, and no lower than {scene.lowest_height:.3f}")
    scene.assert_has_walked()
