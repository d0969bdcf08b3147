"""Turns ROS messages into a policy's inputs, and knows how old each value is.

Ages are counted from a message's arrival, since a sensor's own clock may be wrong or
be set while the robot runs. Messages are used only through their fields.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from reflexd._tensors import Floats
from reflexd.ros2 import _rotations
from reflexd.ros2._interface import Interface
from reflexd.ros2._rotations import Vector
from reflexd.ros2._settings import Settings

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_QUATERNION_TOLERANCE = 0.05
_STAND_STILL = (0.0, 0.0, 0.0)


class StaleError(Exception):
    """A value that the policy reads is missing or too old."""


class _Reading:
    """The last good value of one quantity."""

    def __init__(self, name: str, topic: str) -> None:
        self._name, self._topic = name, topic
        self.value: Vector = ()
        self._arrival = -math.inf
        self._stamp = (0, 0)
        self._rejection = ""  # Why the latest message did not count, if it did not.

    def accept(self, value: Vector, now: float, header: Any = None) -> None:
        if not all(abs(number) <= _LARGEST_FLOAT32 for number in value):
            self.reject("it is not finite")
            return
        self.value = value
        stamp = (header.stamp.sec, header.stamp.nanosec) if header else (0, 0)
        # A driver that has lost its device may go on publishing the last message.
        if stamp == self._stamp != (0, 0):
            self.reject("its stamp does not advance")
        else:
            self._arrival, self._stamp, self._rejection = now, stamp, ""

    def reject(self, why: str) -> None:
        self._rejection = why

    def expire(self) -> None:
        self._arrival, self._stamp = -math.inf, (0, 0)

    def problem(self, now: float, timeout: float) -> str:
        """Why the value cannot be used now, or nothing."""
        if now - self._arrival <= timeout:
            return ""
        what = f"{self._name} on {self._topic}"
        if self._rejection:
            return f"{what} is unusable: {self._rejection}"
        if self._arrival == -math.inf:
            return f"{what} has not arrived"
        return f"{what} is older than sensor_timeout, {timeout:g} s"


def _xyz(vector: Any) -> Vector:
    return (vector.x, vector.y, vector.z)


def _unit_quaternion(quaternion: Any) -> Vector | None:
    wxyz = (quaternion.w, *_xyz(quaternion))
    length = math.hypot(*wxyz)
    if not abs(length - 1) <= _QUATERNION_TOLERANCE:
        return None
    return tuple(part / length for part in wxyz)


class Sensors:
    """The latest readings of one robot. Times are seconds on any one clock."""

    def __init__(self, interface: Interface, settings: Settings) -> None:
        self._interface, self._settings = interface, settings
        self._imu_mount = _rotations.from_rpy(*settings.imu_rpy)
        self._positions, self._velocities = (
            {
                j: _Reading(f"the {what} of {j}", "joint_states")
                for j in interface.joints
            }
            for what in ("position", "velocity")
        )
        self._orientation = _Reading("the orientation", "imu")
        self._angular_velocity = _Reading("the angular velocity", "imu")
        self._linear_velocity = _Reading("the linear velocity", "odom")
        self._command = _Reading("the command", "cmd_vel")
        self._ports = {
            "joint_position": list(self._positions.values()),
            "joint_velocity": list(self._velocities.values()),
            "orientation": [self._orientation],
            "angular_velocity": [self._angular_velocity],
            "linear_velocity": [self._linear_velocity],
            "command": [self._command],
        }
        # Blending and the fallback need the pose, even if the policy does not.
        needed = {"joint_position", *interface.inputs} - {"command"}
        self._needed = [r for p in self._ports if p in needed for r in self._ports[p]]

    def on_joint_state(self, message: Any, now: float) -> None:
        """A message may have any of the joints, in any order, and others too."""
        names = list(message.name)
        for readings, values in (
            (self._positions, message.position),
            (self._velocities, message.velocity),
        ):
            for index, name in enumerate(names):
                if (reading := readings.get(name)) is None:
                    continue
                if len(values) != len(names):
                    reading.reject(
                        f"the message has {len(values)} values for {len(names)} names"
                    )
                elif names.count(name) > 1:
                    reading.reject("the message names the joint twice")
                else:
                    reading.accept((values[index],), now, message.header)

    def on_imu(self, message: Any, now: float) -> None:
        # By the message's definition, this covariance marks a field as not measured.
        if message.orientation_covariance[0] == -1:
            self._orientation.reject(
                "the IMU does not estimate it; run a filter such as imu_filter_madgwick"
            )
        elif (of_imu := _unit_quaternion(message.orientation)) is None:
            self._orientation.reject("it is not a unit quaternion")
        else:
            of_base = _rotations.product(of_imu, _rotations.inverse(self._imu_mount))
            self._orientation.accept(of_base, now, message.header)

        if message.angular_velocity_covariance[0] == -1:
            self._angular_velocity.reject("the IMU does not measure it")
        else:
            in_base = _rotations.rotate(self._imu_mount, _xyz(message.angular_velocity))
            self._angular_velocity.accept(in_base, now, message.header)

    def on_odometry(self, message: Any, now: float) -> None:
        reading, base = self._linear_velocity, self._settings.base_frame
        velocity = _xyz(message.twist.twist.linear)
        if message.child_frame_id not in ("", base):
            reading.reject(
                f"it describes the frame {message.child_frame_id!r}, and the "
                f"parameter base_frame is {base!r}"
            )
        elif self._settings.odometry_twist_frame == "child":
            reading.accept(velocity, now, message.header)
        elif (attitude := _unit_quaternion(message.pose.pose.orientation)) is None:
            reading.reject("the pose's orientation is not a unit quaternion")
        else:
            in_base = _rotations.rotate(_rotations.inverse(attitude), velocity)
            reading.accept(in_base, now, message.header)

    def on_twist(self, message: Any, now: float) -> None:
        # A bad command must not leave the one before it in force.
        self._command.expire()
        self._command.accept(
            (message.linear.x, message.linear.y, message.angular.z), now
        )

    def expire(self) -> None:
        """Makes every value stale until it arrives again."""
        for readings in self._ports.values():
            for reading in readings:
                reading.expire()

    def has_command(self, now: float) -> bool:
        return not self._command.problem(now, self._settings.command_timeout)

    def problem(self, now: float) -> str:
        """Why the policy cannot be stepped now, or nothing."""
        timeout = self._settings.sensor_timeout
        problems = [p for r in self._needed if (p := r.problem(now, timeout))]
        if len(problems) > 1:
            return f"{problems[0]} (one of {len(problems)} stale values)"
        return "".join(problems)

    def inputs(self, now: float) -> dict[str, Floats]:
        """The policy's inputs. Raises StaleError, except for the command."""
        if problem := self.problem(now):
            raise StaleError(problem)
        inputs = {port: _joined(self._ports[port]) for port in self._interface.inputs}
        if "command" in inputs and not self.has_command(now):
            inputs["command"] = np.array(_STAND_STILL, np.float32)
        return inputs

    def pose(self) -> Floats:
        """The last good position of each joint, however old."""
        return _joined(self._ports["joint_position"])


def _joined(readings: Sequence[_Reading]) -> Floats:
    return np.array([x for reading in readings for x in reading.value], np.float32)
