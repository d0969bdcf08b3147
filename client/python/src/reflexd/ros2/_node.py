"""Connects the controller to ROS 2: parameters, topics, services and timers."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from geometry_msgs.msg import Twist, TwistStamped
from nav_msgs.msg import Odometry
from rcl_interfaces.msg import SetParametersResult
from rclpy.clock import Clock, ClockType
from rclpy.duration import Duration
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.subscription import Subscription
from sensor_msgs.msg import Imu, JointState
from std_msgs.msg import Header
from std_srvs.srv import Trigger

from reflexd.ros2._controller import Controller, JointCommand
from reflexd.ros2._interface import Interface
from reflexd.ros2._policy import ServedPolicy
from reflexd.ros2._sensors import Sensors
from reflexd.ros2._settings import Settings, settings_from

_SUPERVISION_SECONDS = 0.1
_DIAGNOSTICS_SECONDS = 1.0
_FAREWELL_SECONDS = 1
_ROS_PARAMETERS = {"use_sim_time", "start_type_description_service"}


class PolicyNode(Node):
    """For a single-threaded executor. It raises ValueError for a bad parameter.

    It has no timer for ticks and no subscriptions until the server has described
    the model, since both depend on that.
    """

    def __init__(self, **options: Any) -> None:
        # Declaring every override is the only public way to see a misspelled one.
        super().__init__(
            "reflexd", automatically_declare_parameters_from_overrides=True, **options
        )
        try:
            self._settings = self._read_settings()
            is_simulated = self.get_parameter("use_sim_time").value
            self._policy = ServedPolicy(self._settings, is_simulated)
        except Exception:
            self.destroy_node()
            raise
        self.add_on_set_parameters_callback(_refuse_change)

        # The system's clock can be set while the robot runs, so it only gives stamps.
        steady_clock = Clock(clock_type=ClockType.STEADY_TIME)
        self._tick_clock = self.get_clock() if is_simulated else steady_clock
        self._controller: Controller | None = None
        self._sensor_subscriptions: list[Subscription] = []
        self._reported: tuple[bytes, str] | None = None
        self._logged: tuple[bytes, str] | None = None
        self._reported_at = self._logged_at = -math.inf

        # A reliable publisher suits subscribers of either kind.
        self._targets = self.create_publisher(JointState, "joint_targets", 1)
        self._gains = self.create_publisher(JointState, "joint_gains", 1)
        self._diagnostics = self.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self._serve("enable", lambda controller: controller.enable(self._now()))
        self._serve("disable", self._disable)
        self._serve("reset", lambda controller: controller.reset())
        self.create_timer(_SUPERVISION_SECONDS, self._supervise, clock=steady_clock)

    def close(self) -> None:
        """Leaves the robot in the fallback. ROS must still be running."""
        if self._controller is not None:
            self._controller.disable("the node has stopped")
            self._publish(self._controller.command())
            self._report()
            for publisher in (self._gains, self._targets, self._diagnostics):
                publisher.wait_for_all_acked(Duration(seconds=_FAREWELL_SECONDS))
        self._policy.close()
        self.destroy_node()

    def _read_settings(self) -> Settings:
        given = {n: p.value for n, p in self.get_parameters_by_prefix("").items()}
        settings = settings_from(given)
        values = dataclasses.asdict(settings)
        # Not an error, since one file may hold parameters for several nodes.
        if unknown := sorted(given.keys() - values.keys() - _ROS_PARAMETERS):
            self.get_logger().warning(f"unknown parameters: {', '.join(unknown)}")
        for name, value in values.items():
            if name not in given and value != ():  # So that ROS's tools show defaults.
                self.declare_parameter(name, value)
        return settings

    def _now(self) -> float:
        return float(self._tick_clock.now().nanoseconds / 1e9)

    def _serve(self, name: str, act: Callable[[Controller], str | None]) -> None:
        """Offers a service. `act` returns why it refuses, if it does."""

        def answer(_: Any, response: Any) -> Any:
            refusal = None
            if self._controller is not None:
                refusal = act(self._controller)
            elif name == "enable":
                refusal = self._why_unattached()
            response.success = not refusal
            response.message = refusal or self._summary()[1]
            self._report()
            return response

        self.create_service(Trigger, f"~/{name}", answer)

    def _disable(self, controller: Controller) -> None:
        controller.disable()
        self._publish(controller.command())

    def _supervise(self) -> None:
        interface = self._policy.interface
        if self._controller is None and interface and not self._policy.problem():
            self._attach(interface)
        self._report()

    def _why_unattached(self) -> str:
        return self._policy.problem() or "the node is still starting"

    def _attach(self, interface: Interface) -> None:
        self._joints = list(interface.joints)
        sensors = self._sensors = Sensors(interface, self._settings)
        self._controller = Controller(interface, self._settings, sensors, self._policy)

        def subscribe(
            kind: type, topic: str, take: Callable[[Any, float], None], depth: int = 1
        ) -> None:
            # A best-effort subscriber suits publishers of either kind.
            qos = QoSProfile(depth=depth, reliability=ReliabilityPolicy.BEST_EFFORT)
            self._sensor_subscriptions.append(
                self.create_subscription(
                    kind, topic, lambda m: take(m, self._now()), qos
                )
            )

        # Each joint may have a message of its own, and other joints share the topic.
        depth = len(interface.joints) + 5
        subscribe(JointState, "joint_states", sensors.on_joint_state, depth)
        if {"orientation", "angular_velocity"} & set(interface.inputs):
            subscribe(Imu, "imu", sensors.on_imu)
        if "linear_velocity" in interface.inputs:
            subscribe(Odometry, "odom", sensors.on_odometry)
        if "command" in interface.inputs and self._settings.stamped_command:
            subscribe(
                TwistStamped, "cmd_vel", lambda m, t: sensors.on_twist(m.twist, t)
            )
        elif "command" in interface.inputs:
            subscribe(Twist, "cmd_vel", sensors.on_twist)
        self.create_timer(interface.period, self._tick, clock=self._tick_clock)

    def _take_waiting_messages(self) -> None:
        """The executor takes one message at a time, oldest first, after the timers."""
        for subscription in self._sensor_subscriptions:
            for _ in range(subscription.qos_profile.depth):
                with subscription.handle:
                    taken = subscription.handle.take_message(
                        subscription.msg_type, False
                    )
                if taken is None:
                    break
                subscription.callback(taken[0])

    def _tick(self) -> None:
        assert self._controller is not None
        self._take_waiting_messages()
        before = self._controller.state
        self._publish(self._controller.tick(self._now()))
        if self._controller.state is not before:
            self._report()

    def _header(self) -> Header:
        return Header(stamp=self.get_clock().now().to_msg())

    def _publish(self, command: JointCommand | None) -> None:
        if command is None:
            return
        shared = {"header": self._header(), "name": self._joints}
        kp, kd = command.kp.tolist(), command.kd.tolist()
        self._gains.publish(JointState(position=kp, velocity=kd, **shared))
        self._targets.publish(JointState(position=command.position.tolist(), **shared))

    def _summary(self) -> tuple[bytes, str]:
        """The level and the message of the diagnostics."""
        controller = self._controller
        if controller is None:
            return (
                DiagnosticStatus.WARN,
                f"disabled, not ready: {self._why_unattached()}",
            )
        if not controller.is_enabled:
            obstacle = controller.obstacle(self._now())
            if controller.fault:
                return DiagnosticStatus.ERROR, f"disabled: {controller.fault}"
            if obstacle:
                return DiagnosticStatus.WARN, f"disabled, not ready: {obstacle}"
            return DiagnosticStatus.OK, "disabled, ready"
        if controller.recent_misses:
            message = f"{controller.state.value}, missing ticks: {controller.last_miss}"
            return DiagnosticStatus.WARN, message
        return DiagnosticStatus.OK, controller.state.value

    def _details(self) -> dict[str, object]:
        details: dict[str, object] = {"state": "disabled", **self._policy.details()}
        if (controller := self._controller) is not None:
            has_command = self._sensors.has_command(self._now())
            details |= {
                "state": controller.state.value,
                "command": "fresh" if has_command else "none",
                "missed_ticks": controller.total_misses,
                "last_miss": controller.last_miss,
            }
        return details

    def _log(self, summary: tuple[bytes, str], now: float) -> None:
        level, message = summary
        # Warnings can change at every tick, so each waits its turn.
        must_wait = now - self._logged_at < _DIAGNOSTICS_SECONDS
        if summary == self._logged or (level == DiagnosticStatus.WARN and must_wait):
            return
        self._logged, self._logged_at = summary, now
        # rclpy allows each line of code only one severity.
        if level == DiagnosticStatus.OK:
            self.get_logger().info(message)
        elif level == DiagnosticStatus.WARN:
            self.get_logger().warning(message)
        else:
            self.get_logger().error(message)

    def _report(self) -> None:
        """Publishes the diagnostics if they have changed or are due."""
        summary, now = self._summary(), time.monotonic()
        self._log(summary, now)
        if summary == self._reported and now - self._reported_at < _DIAGNOSTICS_SECONDS:
            return
        level, message = summary
        self._reported, self._reported_at = summary, now
        status = DiagnosticStatus(
            level=level,
            name=self.get_fully_qualified_name(),
            message=message,
            hardware_id=self._policy.session_id,
            values=[KeyValue(key=k, value=str(v)) for k, v in self._details().items()],
        )
        self._diagnostics.publish(
            DiagnosticArray(header=self._header(), status=[status])
        )


def _refuse_change(parameters: Sequence[Any]) -> SetParametersResult:
    reason = f"{parameters[0].name} is read only at the start; restart the node"
    return SetParametersResult(successful=False, reason=reason)
