"""A legged robot walks in MuJoCo, sending its sensors and getting joint targets.

    pip install './client/python[convert]' mujoco matplotlib
    build/bin/reflexd &
    reflexd-convert motion.pt --robot g1.yaml -o g1.onnx
    python examples/python/mujoco_walk.py scene.xml g1.onnx --viewer

docs/robots.md says where the G1's and the Go2's files are. The scene needs a free base,
and a torque motor for each of the policy's joints. The exit status is 1 after a fall.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import mujoco
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

import reflexd

# A robot whose base sinks below this share of its first height has fallen.
FALLEN = 0.5


class Robot:
    """Its joints are in the order of `names`, or else of the scene's motors."""

    def __init__(self, scene: Path, names: Sequence[str]) -> None:
        self.model = model = mujoco.MjModel.from_xml_path(str(scene))
        self.data = mujoco.MjData(model)
        if model.nkey:
            mujoco.mj_resetDataKeyframe(model, self.data, 0)
        joints = model.actuator_trnid[:, 0]
        motors = {model.joint(joint).name: i for i, joint in enumerate(joints)}
        if missing := [name for name in names if name not in motors]:
            raise ValueError(f"the scene has no motor for {', '.join(missing)}")
        self._motors = [motors[name] for name in names or motors]
        self._positions = model.jnt_qposadr[joints[self._motors]]
        self._velocities = model.jnt_dofadr[joints[self._motors]]

    def sensors(self) -> dict[str, NDArray[np.float64]]:
        qpos, qvel = self.data.qpos, self.data.qvel
        to_world = np.empty(9)
        mujoco.mju_quat2Mat(to_world, qpos[3:7])
        return {
            "joint_position": qpos[self._positions],
            "joint_velocity": qvel[self._velocities],
            "orientation": qpos[3:7],
            "angular_velocity": qvel[3:6],
            "linear_velocity": qvel[:3] @ to_world.reshape(3, 3),
        }

    def drive(self, outputs: dict[str, NDArray[np.float32]], seconds: float) -> None:
        """Runs the motors' PD loop, as a real robot's drives do."""
        for _ in range(round(seconds / self.model.opt.timestep)):
            error = outputs["joint_target"] - self.data.qpos[self._positions]
            speed = self.data.qvel[self._velocities]
            self.data.ctrl[self._motors] = outputs["kp"] * error - outputs["kd"] * speed
            mujoco.mj_step(self.model, self.data)


def walk(
    policy: reflexd.Session,
    robot: Robot,
    ports: Sequence[str],
    period: float,
    command: Sequence[float],
) -> Iterator[NDArray[np.float64]]:
    """Yields the time and the base's place after each step."""
    while True:
        sensors = robot.sensors() | {"command": np.array(command)}
        policy.step({port: sensors[port] for port in ports})
        assert policy.last is not None
        robot.drive(policy.last.outputs, period)
        yield np.array([robot.data.time, *robot.data.qpos[:3]])


def shown(
    steps: Iterator[NDArray[np.float64]], robot: Robot
) -> Iterator[NDArray[np.float64]]:
    """Plays the steps in a window and in real time, until it is closed."""
    import mujoco.viewer

    with mujoco.viewer.launch_passive(robot.model, robot.data) as viewer:
        began = time.monotonic()
        for step in steps:
            yield step
            viewer.cam.lookat[:] = step[1:]
            viewer.sync()
            time.sleep(max(began + step[0] - time.monotonic(), 0))
            if not viewer.is_running():
                return


def plot(track: NDArray[np.float64], path: Path) -> None:
    seconds, x, y, z = track.T
    figure = Figure(figsize=(8, 5), layout="constrained")
    above, height = figure.subplots(2)
    above.plot(x, y, marker="o", markevery=[0])
    above.set(title="From above: ● start", xlabel="x (m)", ylabel="y (m)")
    above.set_aspect("equal", "datalim")
    height.plot(seconds, z)
    height.set(xlabel="time (s)", ylabel="height of the base (m)")
    height.set_ylim(0, 1.2 * z.max())
    figure.savefig(path, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("scene", type=Path, help="MuJoCo's XML")
    add("policy", type=Path, help="what reflexd-convert --robot wrote")
    add("--server", help="default: $REFLEXD_SERVER, or this machine")
    add("--command", type=float, nargs=3, default=[0.5, 0, 0], help="m/s, m/s, rad/s")
    add("--seconds", type=float, default=20)
    add("--plot", type=Path, default=Path("walk.png"))
    add("--viewer", action="store_true", help="watch it; on macOS, run with mjpython")
    options = parser.parse_args()

    name, track = options.policy.stem, []
    with reflexd.Client(options.server) as client:
        version = client.models.upload(name, options.policy).version
        info = client.models.get(name, version=version)
        if "reflexd.control_period" not in info.metadata:
            parser.error("convert the policy with --robot and --control-period")
        period = float(info.metadata["reflexd.control_period"])
        names = json.loads(info.metadata.get("reflexd.elements.joint_target", "[]"))
        robot = Robot(options.scene, names)
        ports = [port.name for port in info.inputs]
        with client.session(name, version=version, timeout=30) as policy:
            steps = walk(policy, robot, ports, period, options.command)
            for step in shown(steps, robot) if options.viewer else steps:
                track.append(step)
                if step[0] + period / 2 >= options.seconds:
                    break
    plot(np.array(track), options.plot)

    (seconds, x, y, _), heights = track[-1], np.array(track)[:, 3]
    print(f"after {seconds:.0f} s it is {np.hypot(x, y):.2f} m away", end="")
    print(f", and was at least {heights.min():.2f} m high; see {options.plot}")
    return 0 if heights.min() > FALLEN * heights[0] else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (reflexd.Error, OSError, ValueError) as error:
        sys.exit(f"mujoco_walk: {error}")
