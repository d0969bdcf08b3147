"""A robot's side of the topics and services of reflexd-ros2."""

import collections
import os
import time
import uuid
from pathlib import Path

import pytest
import rclpy
from builtin_interfaces.msg import Time
from diagnostic_msgs.msg import DiagnosticArray
from geometry_msgs.msg import Quaternion, Twist, Vector3
from nav_msgs.msg import Odometry
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import qos_profile_sensor_data
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Imu, JointState
from std_msgs.msg import Header
from std_srvs.srv import Trigger

from harness import PATIENCE
from reflexd.ros2._node import PolicyNode

PERIOD_NS = 20_000_000


def converted(name):
    """A model that test_ros2.py has made. Skips if it could not."""
    path = Path(os.environ.get("CONVERTED_MODELS", ""), f"{name}.onnx")
    if not path.exists():
        pytest.skip(f"test_ros2.py has not made {path.name}")
    return path


def vector(values):
    return Vector3(**dict(zip("xyz", map(float, values), strict=True)))


def quaternion(wxyz):
    return Quaternion(**dict(zip("wxyz", map(float, wxyz), strict=True)))


class Robot:
    """Its namespace is its own, so nothing else on this computer is heard."""

    def __init__(self, command_type=Twist):
        self.namespace = f"/test_{uuid.uuid4().hex}"
        self.node = rclpy.create_node(
            "robot", namespace=self.namespace, start_parameter_services=False
        )
        self.executor = SingleThreadedExecutor()
        self.executor.add_node(self.node)
        # Drivers publish with either kind of reliability.
        self.publishers = {
            topic: self.node.create_publisher(kind, topic, qos)
            for topic, kind, qos in [
                ("joint_states", JointState, 10),
                ("imu", Imu, qos_profile_sensor_data),
                ("odom", Odometry, qos_profile_sensor_data),
                ("cmd_vel", command_type, 10),
                ("clock", Clock, 10),
            ]
        }
        self.targets, self.gains, self.statuses = [], [], []
        self.reported_at = None
        subscribe = self.node.create_subscription
        self.subscriptions = [
            subscribe(JointState, "joint_targets", self.targets.append, 100),
            subscribe(JointState, "joint_gains", self.gains.append, 100),
            subscribe(DiagnosticArray, "diagnostics", self._on_diagnostics, 100),
        ]

    def _on_diagnostics(self, array):
        self.statuses += array.status
        self.reported_at = array.header.stamp

    def arguments(self, **parameters):
        """The command line of a node for this robot."""
        words = ["--ros-args", "-r", f"__ns:={self.namespace}"]
        for topic in ("clock", "diagnostics"):
            words += ["-r", f"/{topic}:={self.namespace}/{topic}"]
        for name, value in parameters.items():
            words += ["-p", f"{name}:={value}"]
        return words

    def spin_until(self, what, condition, meanwhile=None, every=0.2):
        """Calls `meanwhile` now and then, since messages before discovery are lost."""
        start = repeated = time.monotonic()
        while not (value := condition()):
            self.executor.spin_once(0.05)
            now = time.monotonic()
            if now - start > PATIENCE:
                pytest.fail(f"waited for {what}; last heard {self.statuses[-1:]}")
            if meanwhile and now - repeated > every and not condition():
                meanwhile()
                repeated = time.monotonic()
        return value

    def await_status(self, text, meanwhile=None):
        def found():
            return self.statuses and text in self.statuses[-1].message

        self.spin_until(repr(text), found, meanwhile)
        return self.statuses[-1]

    def call(self, service, kind=Trigger, **fields):
        client = self.node.create_client(kind, f"reflexd/{service}")
        self.spin_until(f"the service {service}", client.service_is_ready)
        futures = []

        def ask():
            futures.append(client.call_async(kind.Request(**fields)))

        def reply():
            return next((future.result() for future in futures if future.done()), None)

        # A reply is lost if the node has not yet discovered this client.
        ask()
        answer = self.spin_until(f"the reply of {service}", reply, ask, every=5)
        self.node.destroy_client(client)
        return answer

    def enable(self):
        reply = self.call("enable")
        assert reply.success, reply.message

    def close(self):
        self.executor.shutdown()
        self.node.destroy_node()


def sensor_messages(readings, joints, stamp=None):
    """The topics and messages for the ports' values, with the joints in two parts."""
    header = Header(stamp=stamp or Time())
    for part in (slice(0, None, 2), slice(1, None, 2)):
        state = JointState(
            header=header,
            name=[*joints[part], "gripper"],
            position=[*map(float, readings["joint_position"][part]), 9.0],
            velocity=[*map(float, readings["joint_velocity"][part]), 9.0],
        )
        yield "joint_states", state
    if "orientation" in readings:
        imu = Imu(header=header, orientation=quaternion(readings["orientation"]))
        imu.angular_velocity = vector(readings["angular_velocity"])
        yield "imu", imu
    if "linear_velocity" in readings:
        odometry = Odometry(header=header, child_frame_id="base_link")
        odometry.twist.twist.linear = vector(readings["linear_velocity"])
        yield "odom", odometry
    if "command" in readings:
        x, y, turn = readings["command"]
        yield "cmd_vel", Twist(linear=vector([x, y, 0]), angular=vector([0, 0, turn]))


class LockStep(Robot):
    """Runs the node in this process, on simulated time that waits for it.

    Messages still travel through the middleware. ROS does not order those of
    different topics, so each is sent only when the node has taken the one before.
    """

    def __init__(self, command_type=Twist, **parameters):
        super().__init__(command_type)
        usual = {"use_sim_time": "true", "step_timeout": PATIENCE}
        self.policy_node = PolicyNode(cli_args=self.arguments(**usual | parameters))
        self.executor.add_node(self.policy_node)
        self.nanoseconds = 0
        self._calls = collections.Counter()

    def attach(self):
        """Waits until the node knows its model, and then has the timer for ticks."""
        node = self.policy_node
        self.spin_until("the model's description", lambda: len(list(node.timers)) == 2)
        for subscription in node.subscriptions:
            self._count(subscription, subscription.topic_name.rpartition("/")[2])
        self._count(list(node.timers)[1], "tick")
        self.spin_until(
            "discovery",
            lambda: (
                all(s.get_publisher_count() for s in self.subscriptions)
                and all(
                    p.get_subscription_count()
                    for p in node.publishers
                    if "/joint_" in p.topic_name
                )
            ),
        )
        self.set_clock(10**9)
        return self

    def _count(self, entity, name):
        callback = entity.callback

        def counted(*arguments):
            callback(*arguments)
            self._calls[name] += 1

        entity.callback = counted

    @property
    def stamp(self):
        return Time(sec=self.nanoseconds // 10**9, nanosec=self.nanoseconds % 10**9)

    def deliver(self, topic, message):
        before = self._calls[topic]

        def publish():
            self.publishers[topic].publish(message)

        publish()
        self.spin_until(
            f"{topic} to arrive", lambda: self._calls[topic] > before, publish
        )

    def sense(self, readings, joints):
        for topic, message in sensor_messages(readings, joints, self.stamp):
            self.deliver(topic, message)

    def set_clock(self, nanoseconds):
        """Returns once the node has ticked, if time has gone forward."""
        ticks, is_forward = self._calls["tick"], nanoseconds > self.nanoseconds
        self.nanoseconds = nanoseconds
        self.deliver("clock", Clock(clock=self.stamp))
        if is_forward:
            self.spin_until("a tick", lambda: self._calls["tick"] > ticks)

    def tick(self):
        self.set_clock(self.nanoseconds + PERIOD_NS)

    def command(self, joints):
        """This tick's targets, kp and kd, in that order of joints."""

        def is_here():
            latest = self.targets[-1:] + self.gains[-1:]
            return [message.header.stamp for message in latest] == [self.stamp] * 2

        self.spin_until("targets and gains", is_here)
        target, gains = self.targets[-1], self.gains[-1]
        return [
            [values[message.name.index(joint)] for joint in joints]
            for message, values in [
                (target, target.position),
                (gains, gains.position),
                (gains, gains.velocity),
            ]
        ]

    def details(self):
        """The diagnostics' values, from after the last tick."""
        self.nanoseconds += 1  # A stamp that only later diagnostics can have.
        self.deliver("clock", Clock(clock=self.stamp))
        self.spin_until("diagnostics", lambda: self.reported_at == self.stamp)
        return {pair.key: pair.value for pair in self.statuses[-1].values}

    def close(self):
        self.executor.remove_node(self.policy_node)
        self.policy_node.close()
        super().close()
