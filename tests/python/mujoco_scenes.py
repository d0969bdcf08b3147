"""The corpus' robots in MuJoCo: sensors out, joint targets in."""

from typing import NamedTuple

import mujoco
import numpy as np

from harness import corpus

COMMAND = (0.5, 0.0, 0.0)
PERIOD = 0.02
SECONDS = 20


class Walk(NamedTuple):
    """What the scenes' README records for SECONDS at COMMAND, in metres."""

    case: str
    distance: float
    lowest_height: float


WALKS = {
    "g1": Walk("unitree_gym_g1", 9.3, 0.76),
    "go2": Walk("rl_sar_go2_history", 8.1, 0.26),
}


class Scene:
    """One of WALKS. Joints are in motor order."""

    def __init__(self, robot):
        self.walk = WALKS[robot]
        path = corpus(f"convert/scenes/{robot}.xml")
        self.model = mujoco.MjModel.from_xml_path(str(path))
        self.data = mujoco.MjData(self.model)
        if self.model.nkey:
            mujoco.mj_resetDataKeyframe(self.model, self.data, 0)
        joints = self.model.actuator_trnid[:, 0]
        self.joint_names = [self.model.joint(joint).name for joint in joints]
        self.lowest_height = self.data.qpos[2]

    def sensors(self):
        return {
            "joint_position": self.data.qpos[7:].copy(),
            "joint_velocity": self.data.qvel[6:].copy(),
            "orientation": self.data.qpos[3:7].copy(),
            "angular_velocity": self.data.qvel[3:6].copy(),
            "command": np.array(COMMAND),
        }

    def advance(self, joint_target, kp, kd):
        """Runs the motors' PD loop for one PERIOD."""
        data = self.data
        for _ in range(round(PERIOD / self.model.opt.timestep)):
            data.ctrl = kp * (joint_target - data.qpos[7:]) - kd * data.qvel[6:]
            mujoco.mj_step(self.model, data)
            self.lowest_height = min(self.lowest_height, data.qpos[2])

    @property
    def distance(self):
        return float(np.hypot(*self.data.qpos[:2]))

    def assert_has_walked(self):
        assert abs(self.distance / self.walk.distance - 1) <= 0.05, self.distance
        assert self.lowest_height > 0.9 * self.walk.lowest_height, self.lowest_height
