"""reflexd-ros2 with a real rclpy and a real server. test_ros2.py makes the models."""

import contextlib
import runpy
import signal
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from diagnostic_msgs.msg import DiagnosticStatus
from geometry_msgs.msg import Twist, TwistStamped
from rcl_interfaces.srv import SetParameters
from rclpy.parameter import Parameter
from ros2_support import LockStep, Robot, converted, sensor_messages, vector

import reflexd
from authority import Authority
from harness import PATIENCE, background, run
from reflexd.ros2._cli import LAUNCH_FILE

COMMAND = (sys.executable, "-m", "reflexd.ros2")
JOINTS = ["hip", "knee", "ankle"]
KP, KD = [10, 20, 30], [1, 2, 3]
POSE = [0.25, 0.5, 0.75]
READINGS = {
    "joint_position": POSE,
    "joint_velocity": [1, 2, 4],
    "orientation": [0.5**0.5, 0.5**0.5, 0, 0],  # Rolled, so gravity is (0, -1, 0).
    "angular_velocity": [0.5, 0.25, 1],
    "linear_velocity": [-1, 1, 2],
    "command": [1, 2, 3],
}
# The policy adds up its terms, the nth of them n times. The seventh is its last action.
FIRST_TARGET = np.dot(
    range(1, 7),
    [POSE, [1, 2, 4], [0, -1, 0], [0.5, 0.25, 1], [-1, 1, 2], [1, 2, 3]],
)
DAMPING = [POSE, [0, 0, 0], KD]


@pytest.fixture
def server(serve):
    return serve("--model", f"leg={converted('leg')}")


@pytest.fixture
def operator(server):
    with reflexd.Client(server.address) as client:
        yield client.models


@pytest.fixture
def start(server):
    with contextlib.ExitStack() as stack:

        def start(**parameters):
            usual = {"model": "leg", "server": server.address, "blend_time": 0}
            robot = LockStep(**usual | parameters)
            return stack.enter_context(contextlib.closing(robot))

        yield start


def enabled(robot):
    robot.attach().sense(READINGS, JOINTS)
    robot.enable()
    return robot


def step(robot):
    robot.sense(READINGS, JOINTS)
    robot.tick()
    return robot.command(JOINTS)


def assert_starts_an_episode(robot):
    target, kp, kd = step(robot)
    assert target == pytest.approx(FIRST_TARGET, abs=1e-5) and (kp, kd) == (KP, KD)


def test_the_services_and_every_sensor(start):
    robot = start().attach()
    robot.await_status("not ready: the position of hip on joint_states has not arrived")
    refusal = robot.call("enable")
    assert not refusal.success and "has not arrived" in refusal.message
    robot.sense(READINGS, JOINTS)
    robot.tick()
    robot.enable()
    assert_starts_an_episode(robot)
    assert len(robot.targets) == 1  # It was silent while it was disabled.
    assert step(robot)[0] == pytest.approx(8 * FIRST_TARGET, abs=1e-4)

    assert robot.call("reset").success
    assert_starts_an_episode(robot)
    assert robot.call("disable").success
    assert step(robot) == DAMPING
    robot.enable()
    assert_starts_an_episode(robot)

    change = Parameter("use_sim_time", value=False).to_parameter_msg()
    (result,) = robot.call("set_parameters", SetParameters, parameters=[change]).results
    assert not result.successful and "restart the node" in result.reason


def test_stale_sensors_and_a_clock_that_jumps_back(start):
    robot = enabled(start(max_missed_ticks=2))
    step(robot)
    for _ in range(3):
        robot.sense({port: READINGS[port] for port in list(READINGS)[:2]}, JOINTS)
        robot.tick()
    assert robot.command(JOINTS) == DAMPING
    status = robot.await_status("disabled: missed 2 ticks: the orientation on imu is")
    assert status.level == DiagnosticStatus.ERROR
    assert step(robot) == DAMPING

    robot.enable()
    assert_starts_an_episode(robot)
    robot.set_clock(10**8)
    robot.tick()
    assert robot.command(JOINTS) == DAMPING
    robot.await_status("disabled: the clock jumped back")


def test_a_tick_reads_the_newest_of_the_messages_that_wait(start):
    robot = enabled(start())
    for readings in [READINGS | {"joint_position": [9, 9, 9]}] * 3 + [READINGS]:
        for topic, message in sensor_messages(readings, JOINTS):
            robot.publishers[topic].publish(message)  # Delivered before it returns.
    robot.tick()
    assert robot.command(JOINTS)[0] == pytest.approx(FIRST_TARGET, abs=1e-5)


def test_a_stamped_command(start):
    robot = start(command_type=TwistStamped, stamped_command="true").attach()
    robot.sense({port: READINGS[port] for port in list(READINGS)[:-1]}, JOINTS)
    twist = Twist(linear=vector([1, 2, 0]), angular=vector([0, 0, 3]))
    robot.deliver("cmd_vel", TwistStamped(twist=twist))
    robot.enable()
    robot.tick()
    assert robot.command(JOINTS)[0] == pytest.approx(FIRST_TARGET, abs=1e-5)


def test_guards_that_clamp_and_then_refuse(start, operator):
    operator.update("leg", max_action_change=0.125)
    robot = enabled(start(blend_time=0.08, max_missed_ticks=2))
    targets = [POSE] + [step(robot)[0] for _ in range(8)]
    assert np.abs(np.diff(targets, axis=0)).max() == 0.125
    assert robot.details()["clamped_steps"] == "8"

    operator.update("leg", on_violation="refuse")
    assert step(robot)[0] == targets[-1]
    assert step(robot) == DAMPING
    assert "max-action-change" in robot.await_status("missed 2 ticks").message


def test_an_episode_survives_a_crash_between_ticks(start, server):
    robot = enabled(start())
    step(robot)
    server.kill()
    server.start()
    assert step(robot)[0] == pytest.approx(8 * FIRST_TARGET, abs=1e-4)


def test_a_server_that_stays_away(start, server):
    robot = start(step_timeout=0.2, max_missed_ticks=2).attach()

    def drive():
        """On a busy computer, a step may miss this deadline with the server there."""
        robot.sense(READINGS, JOINTS)
        robot.call("enable")
        robot.tick()

    def is_driving():
        return robot.gains and list(robot.gains[-1].position) == KP

    robot.spin_until("a target", is_driving, drive)
    server.kill()
    step(robot)
    assert step(robot) == DAMPING
    robot.await_status("missed its deadline")
    robot.call("reset")
    robot.await_status("not ready: cannot look up the model 'leg'")
    assert not robot.call("enable").success

    server.start()
    robot.await_status("disabled, ready")
    assert step(robot) == DAMPING
    robot.spin_until("a target", is_driving, drive)


def test_new_versions(start, operator):
    robot = enabled(start(max_missed_ticks=1))
    step(robot)
    operator.upload("leg", converted("reordered"), allow_port_change=True)
    robot.call("reset")
    assert_starts_an_episode(robot)
    assert robot.details()["version"] == "2"

    operator.upload("leg", converted("faster"), allow_port_change=True)

    def try_an_episode():
        robot.call("reset")
        step(robot)

    why = "version 3 of 'leg' has the control period 0.01, but the node started with"
    status = robot.await_status("disabled: missed 1 tick", meanwhile=try_an_episode)
    assert why in status.message and robot.command(JOINTS) == DAMPING
    robot.call("reset")
    robot.await_status(f"not ready: {why}")
    assert why in robot.call("enable").message


def test_a_model_without_names_or_a_period(start, operator):
    operator.upload("bare", converted("unnamed"))
    robot = start(model="bare")
    robot.await_status("--joint-names and --control-period")
    assert "--joint-names" in robot.call("enable").message
    operator.upload("bare", converted("leg"), allow_port_change=True)
    assert_starts_an_episode(enabled(robot))


def test_the_command_in_real_time_with_a_robots_token(serve, tmp_path):
    authority = Authority(tmp_path, "authority")
    cert, key = authority.issue("server")
    (tmp_path / "tokens").write_text(f"leg robot {'r' * 20}\n")
    (tmp_path / "token").write_text("r" * 20)
    server = serve(
        *("--model", f"leg={converted('leg')}", "--tokens", tmp_path / "tokens"),
        *("--tls-cert", cert, "--tls-key", key),
    )
    server.kill()
    robot = Robot()
    arguments = robot.arguments(
        **{"model": "leg", "server": server.address, "session": "leg-7"},
        **{"tls_ca": authority.cert, "token_file": tmp_path / "token"},
        # Nothing here depends on the computer's speed, and it blends for ever.
        **{"sensor_timeout": 10**6, "max_missed_ticks": 10**6, "blend_time": 10**6},
        step_timeout=PATIENCE,
    )

    def sense():
        for topic, message in sensor_messages(READINGS, JOINTS):
            robot.publishers[topic].publish(message)

    with (
        contextlib.closing(robot),
        background([*COMMAND, *arguments, "--"], tmp_path / "log") as node,
    ):
        robot.await_status("cannot look up the model 'leg'")
        assert not robot.call("enable").success
        server.start()
        assert robot.await_status("disabled, ready", sense).hardware_id == "leg-7"
        robot.enable()
        robot.spin_until("targets", lambda: robot.targets and robot.gains)
        assert list(robot.gains[0].position) == KP

        node.send_signal(signal.SIGTERM)
        robot.await_status("disabled: the node has stopped")
        robot.spin_until("the fallback", lambda: not any(robot.gains[-1].position))
        assert list(robot.gains[-1].velocity) == KD
        assert node.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    "words, why",
    [
        (["-p", "fallback:=limp"], "fallback must be damping or hold, not 'limp'"),
        (["-p", "token_file:=/no/such/file"], "/no/such/file"),
    ],
)
def test_the_command_refuses_bad_arguments(words, why):
    result = run(*COMMAND, "--ros-args", "-p", "model:=leg", *words, check=False)
    assert result.returncode == 1
    assert why in result.stderr and "Traceback" not in result.stderr


def test_the_launch_file_passes_on_only_what_it_is_given(monkeypatch):
    """PyPI has no launch or launch_ros, so plain records stand for their classes."""
    modules = {
        "launch": SimpleNamespace(LaunchContext=object, LaunchDescription=list),
        "launch.actions": SimpleNamespace(
            DeclareLaunchArgument=lambda name, default_value, **_: (
                name,
                default_value,
            ),
            OpaqueFunction=lambda function: function,
        ),
        "launch_ros.actions": SimpleNamespace(Node=SimpleNamespace),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    *defaults, launch = runpy.run_path(LAUNCH_FILE)["generate_launch_description"]()
    given = {
        "model": "walk",
        "params_file": "go2.yaml",
        "use_sim_time": "True",
        "imu": "imu/data",
    }
    (node,) = launch(SimpleNamespace(launch_configurations=dict(defaults) | given))
    assert node.executable == "reflexd-ros2" and node.namespace is None
    assert node.parameters == ["go2.yaml", {"model": "walk", "use_sim_time": True}]
    assert node.remappings == [("imu", "imu/data")]
