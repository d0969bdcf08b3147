"""The rules of reflexd-ros2, without ROS and on a clock that the tests turn."""

import math
from types import SimpleNamespace as Fields

import numpy as np
import pytest

import reflexd
from reflexd import v1
from reflexd.ros2._controller import Controller, JointCommand, State
from reflexd.ros2._interface import (
    Interface,
    UnfitError,
    interface_of,
    require_unchanged,
)
from reflexd.ros2._sensors import Sensors, StaleError
from reflexd.ros2._settings import settings_from

PERIOD = 0.02
JOINTS = ("hip", "knee")
ALL_INPUTS = (
    *("joint_position", "joint_velocity", "orientation"),
    *("angular_velocity", "linear_velocity", "command"),
)
HALF = math.sqrt(0.5)


def header(nanosec=0):
    return Fields(stamp=Fields(sec=0, nanosec=nanosec))


def xyz(x=0.0, y=0.0, z=0.0, **more):
    return Fields(x=x, y=y, z=z, **more)


def joint_state(name=JOINTS, position=(1, 2), velocity=(0, 0), stamp=0):
    return Fields(header=header(stamp), name=name, position=position, velocity=velocity)


def imu(**fields):
    usual = {
        "orientation": xyz(w=1),
        "angular_velocity": xyz(),
        "orientation_covariance": [0] * 9,
        "angular_velocity_covariance": [0] * 9,
    }
    return Fields(header=header(), **usual | fields)


def odometry(linear, attitude, frame="base_link"):
    return Fields(
        header=header(),
        child_frame_id=frame,
        pose=Fields(pose=Fields(orientation=attitude)),
        twist=Fields(twist=Fields(linear=linear)),
    )


def sensors_for(*inputs, **parameters):
    """They have the joints' state of time 0."""
    settings = settings_from({"model": "walk", **parameters})
    sensors = Sensors(Interface(JOINTS, inputs, PERIOD), settings)
    sensors.on_joint_state(joint_state(), 0)
    return sensors


class ScriptedPolicy:
    def __init__(self):
        self.target, self.error, self.absence = [5, -2], None, ""
        self.steps = self.resets = 0

    def problem(self):
        return self.absence

    def reset(self):
        self.resets += 1

    def step(self, inputs):
        if self.error:
            raise self.error
        self.steps += 1
        return JointCommand(*np.float32([self.target, [40, 50], [1, 2]]))


class Rig:
    """A controller whose robot stands at `pose`. A tick gives position, kp and kd."""

    def __init__(self, **parameters):
        settings = settings_from({"model": "walk", "blend_time": 0, **parameters})
        interface = Interface(JOINTS, ("joint_position",), PERIOD)
        self.sensors, self.policy = Sensors(interface, settings), ScriptedPolicy()
        self.controller = Controller(interface, settings, self.sensors, self.policy)
        self.now, self.pose = 100.0, [1, 2]

    def sense(self):
        self.sensors.on_joint_state(joint_state(position=self.pose), self.now)

    def enable(self):
        self.sense()
        assert self.controller.enable(self.now) == ""
        return self

    def tick(self, after=PERIOD, sensed=True):
        self.now += after
        if sensed:
            self.sense()
        command = self.controller.tick(self.now)
        return command and [part.tolist() for part in vars(command).values()]

    def positions(self, ticks):
        return [self.tick()[0] for _ in range(ticks)]


TARGET = [[5, -2], [40, 50], [1, 2]]
DAMPING = [[1, 2], [0, 0], [1, 2]]
LATE = reflexd.DeadlineExceededError("step 7 missed its deadline")


def test_it_starts_disabled_and_leaves_the_joints_to_others():
    rig = Rig()
    assert [rig.tick() for _ in range(10)] == [None] * 10
    rig.controller.disable()
    rig.controller.reset()
    assert rig.tick() is None and rig.policy.steps == 0


def test_enabling_needs_the_server_and_the_sensors():
    rig = Rig()
    assert "hip on joint_states has not arrived" in rig.controller.enable(rig.now)
    rig.sense()
    rig.policy.absence = "the server is away"
    assert rig.controller.enable(rig.now) == "the server is away"
    rig.policy.absence = ""
    assert "older than sensor_timeout" in rig.controller.enable(rig.now + 1)
    assert rig.tick() is None and rig.policy.resets == 0


def test_it_blends_in_from_the_pose_at_the_first_step():
    rig = Rig(blend_time=0.08).enable()
    assert rig.tick() == [[1, 2], [40, 50], [1, 2]]
    rig.pose = [9, 9]  # A pose that followed the robot would not hold it up.
    assert rig.positions(3) == [[2, 1], [3, 0], [4, -1]]
    assert rig.controller.state is State.BLENDING
    assert rig.tick() == TARGET and rig.controller.state is State.RUNNING


def test_a_miss_pauses_the_blend():
    rig = Rig(blend_time=0.08).enable()
    rig.positions(2)
    rig.policy.error = LATE
    assert rig.positions(2) == [[2, 1], [2, 1]]
    rig.policy.error = None
    assert rig.positions(1) == [[3, 0]]


def test_the_blend_keeps_to_a_bound_on_change_that_the_policy_keeps():
    rig = Rig(blend_time=0.08).enable()
    published = [rig.pose]
    for step in range(1, 13):
        rig.policy.target = [1 + 0.25 * min(step, 6), 2 - 0.5 * min(step, 6)]
        published += rig.positions(1)
    assert (np.abs(np.diff(published, axis=0)) <= [0.25, 0.5]).all()
    assert published[-1] == [2.5, -1] and rig.controller.state is State.RUNNING


def test_enabling_twice_does_not_disturb_the_episode():
    rig = Rig(blend_time=0.04).enable()
    rig.positions(3)
    rig.enable()
    assert rig.tick() == TARGET and rig.policy.resets == 1


def test_a_reset_starts_an_episode_and_blends_in_again():
    rig = Rig(blend_time=0.04).enable()
    rig.positions(3)
    rig.pose = [3, 0]
    rig.controller.reset()
    assert rig.positions(3) == [[3, 0], [4, -1], [5, -2]] and rig.policy.resets == 2


@pytest.mark.parametrize(
    "error", [LATE, reflexd.OutOfRangeError("knee breaks the guard action-max")]
)
def test_missed_steps_end_in_the_fallback_until_it_is_enabled_again(error):
    rig = Rig(max_missed_ticks=3).enable()
    rig.tick()
    rig.policy.error = error
    assert [rig.tick() for _ in range(3)] == [TARGET, TARGET, DAMPING]
    assert rig.controller.fault == f"missed 3 ticks: the step failed: {error}"

    rig.policy.error, rig.pose = None, [0, 1]
    assert [rig.tick() for _ in range(20)] == [[[0, 1], [0, 0], [1, 2]]] * 20
    assert rig.policy.steps == 1
    assert rig.enable().tick() == TARGET
    assert rig.controller.fault == "" and rig.policy.resets == 2


def test_stale_sensors_never_reach_the_policy():
    rig = Rig().enable()
    rig.tick()
    # Readings last for two more ticks, and the fifth miss is the last.
    assert [rig.tick(sensed=False) for _ in range(7)] == [TARGET] * 6 + [DAMPING]
    assert rig.policy.steps == 3
    assert "hip on joint_states is older than" in rig.controller.fault


@pytest.mark.parametrize("pattern, holds", [("xx...", True), ("xx.", False)])
def test_a_link_that_mostly_fails_counts_as_lost(pattern, holds):
    rig = Rig().enable()
    for mark in pattern * 20:
        rig.policy.error = LATE if mark == "x" else None
        rig.tick()
    assert rig.controller.is_enabled == holds


def test_it_stays_silent_if_no_step_ever_succeeded():
    rig = Rig().enable()
    rig.policy.error = LATE
    assert [rig.tick() for _ in range(6)] == [None] * 6
    assert "missed 5 ticks" in rig.controller.fault


def test_the_fallback_stays_until_a_step_succeeds():
    rig = Rig().enable()
    rig.tick()
    rig.controller.disable()
    assert rig.tick() == DAMPING and rig.controller.fault == ""
    rig.policy.error = LATE
    assert rig.enable().tick() == DAMPING


def test_a_reset_clears_a_fault_but_does_not_enable():
    rig = Rig().enable()
    rig.tick()
    rig.tick(after=1)
    rig.controller.reset()
    assert rig.tick() == DAMPING and rig.controller.fault == ""


def test_the_fallback_can_hold_the_pose_with_damping_of_its_own():
    rig = Rig(fallback="hold", fallback_kd=8).enable()
    rig.tick()
    rig.controller.disable()
    rig.pose = [0, 0]
    assert rig.tick() == [[1, 2], [40, 50], [8, 8]]


def test_the_fallback_never_repeats_a_nan():
    rig = Rig().enable()
    rig.tick()
    rig.pose = [math.nan, 2]
    assert [rig.tick() for _ in range(8)][-1] == DAMPING
    assert "hip on joint_states is unusable: it is not finite" in rig.controller.fault


def test_periods_without_a_tick_are_misses():
    rig = Rig().enable()
    assert [rig.tick(after=n * PERIOD) for n in (1, 1.9, 0.1)] == [TARGET] * 3
    assert rig.controller.total_misses == 0
    assert rig.tick(after=3 * PERIOD) == TARGET and rig.controller.total_misses == 2
    assert rig.tick(after=60) == DAMPING
    assert "stalled, or its clock jumped, for 60.000 s" in rig.controller.fault


def test_a_clock_that_jumps_back_disables_it_and_outdates_the_sensors():
    rig = Rig().enable()
    rig.tick()
    assert rig.tick(after=-50, sensed=False) == DAMPING
    assert rig.controller.fault == "the clock jumped back by 50.000 s"
    assert "has not arrived" in rig.controller.enable(rig.now)
    assert rig.enable().tick() == TARGET


def test_joints_are_found_by_name_across_messages():
    sensors = sensors_for("joint_position", "joint_velocity")
    sensors.on_joint_state(joint_state(["wrist", "knee"], [math.nan, 4], [9, 6]), 1)
    assert "position of hip" in sensors.problem(1)
    sensors.on_joint_state(joint_state(["hip"], [3], []), 1)
    assert "velocity of hip" in sensors.problem(1)
    sensors.on_joint_state(joint_state(["hip"], [], [5]), 1)
    inputs = {port: value.tolist() for port, value in sensors.inputs(1).items()}
    assert inputs == {"joint_position": [3, 4], "joint_velocity": [5, 6]}


@pytest.mark.parametrize(
    "message, why",
    [
        (joint_state(velocity=[]), "velocity of hip .* 0 values for 2 names"),
        (joint_state(position=[1, 2, 3]), "position of hip .* 3 values for 2 names"),
        (joint_state([*JOINTS, "knee"], [1] * 3, [0] * 3), "knee .* the joint twice"),
        (joint_state(velocity=[0, math.inf]), "velocity of knee .* not finite"),
        (joint_state(position=[1e300, 0]), "position of hip .* not finite"),
    ],
)
def test_a_bad_joint_state_does_not_count(message, why):
    sensors = sensors_for("joint_position", "joint_velocity")
    sensors.on_joint_state(message, 1)
    with pytest.raises(StaleError, match=why):
        sensors.inputs(1)


def test_only_what_the_policy_reads_is_needed():
    sensors = sensors_for("joint_position", "angular_velocity")
    sensors.on_joint_state(joint_state(velocity=[]), 1)
    sensors.on_imu(imu(orientation_covariance=[-1] * 9), 1)
    assert set(sensors.inputs(1)) == {"joint_position", "angular_velocity"}


def test_a_repeated_stamp_is_no_news_but_an_earlier_one_is():
    sensors = sensors_for("joint_position")
    for now in (1, 2):
        sensors.on_joint_state(joint_state(stamp=500), now)
    assert "its stamp does not advance" in sensors.problem(2)
    sensors.on_joint_state(joint_state(stamp=100), 2)  # The driver's clock was set.
    assert sensors.problem(2) == ""


def test_a_quaternion_is_sent_with_w_first():
    sensors = sensors_for("orientation")
    sensors.on_imu(imu(orientation=xyz(0.1, 0.3, 0.5, w=0.806226)), 0)
    assert sensors.inputs(0)["orientation"] == pytest.approx([0.806226, 0.1, 0.3, 0.5])


def test_an_imu_may_be_mounted_at_an_angle():
    # Its x axis is the base's y axis, its y the base's z, and its z the base's x.
    quarter = math.pi / 2
    sensors = sensors_for(*ALL_INPUTS[2:4], imu_rpy=[quarter, 0, quarter])
    # The base has turned left by a quarter, so they point to the world's -x, z and y.
    turned = xyz(0, HALF, HALF, w=0)
    sensors.on_imu(imu(orientation=turned, angular_velocity=xyz(1, 2, 3)), 0)
    inputs = sensors.inputs(0)
    assert inputs["orientation"] == pytest.approx([HALF, 0, 0, HALF], abs=1e-6)
    assert inputs["angular_velocity"] == pytest.approx([3, 1, 2])


@pytest.mark.parametrize(
    "fields, why",
    [
        ({"orientation_covariance": [-1] + [0] * 8}, "does not estimate it"),
        ({"angular_velocity_covariance": [-1] + [0] * 8}, "does not measure it"),
        ({"orientation": xyz(w=0)}, "not a unit quaternion"),
        ({"orientation": xyz(math.nan, w=1)}, "not a unit quaternion"),
        ({"angular_velocity": xyz(math.nan)}, "not finite"),
    ],
)
def test_a_bad_imu_does_not_count(fields, why):
    sensors = sensors_for("orientation", "angular_velocity")
    sensors.on_imu(imu(**fields), 0)
    assert why in sensors.problem(0)


@pytest.mark.parametrize("frame, seen", [("child", [1, 2, 3]), ("world", [2, -1, 3])])
def test_odometry_gives_the_velocity_in_the_bases_frame(frame, seen):
    sensors = sensors_for("linear_velocity", odometry_twist_frame=frame)
    sensors.on_odometry(odometry(xyz(1, 2, 3), xyz(z=HALF, w=HALF)), 0)
    assert sensors.inputs(0)["linear_velocity"] == pytest.approx(seen)


def test_odometry_of_another_frame_does_not_count():
    sensors = sensors_for("linear_velocity")
    sensors.on_odometry(odometry(xyz(1), xyz(w=1), "camera"), 0)
    assert "'camera', and the parameter base_frame is 'base_link'" in sensors.problem(0)


def test_a_missing_stale_or_bad_command_means_standing_still():
    sensors = sensors_for("command", sensor_timeout=10)

    def command(now):
        return sensors.inputs(now)["command"].tolist()

    walk = Fields(linear=xyz(1, 2, 9), angular=xyz(9, 9, 3))
    assert command(0) == [0, 0, 0]
    sensors.on_twist(walk, 1)
    assert command(1.5) == [1, 2, 3] and command(1.6) == [0, 0, 0]
    sensors.on_twist(walk, 2)
    sensors.on_twist(Fields(linear=xyz(math.nan), angular=xyz()), 2)
    assert command(2) == [0, 0, 0]


@pytest.mark.parametrize(
    "parameters, why",
    [
        ({"model": ""}, "model:=NAME"),
        ({"session": 7}, "session must be text, not 7"),
        ({"max_missed_ticks": 0}, "max_missed_ticks must be above 0"),
        ({"max_missed_ticks": 2.5}, "must be a whole number"),
        ({"command_timeout": math.inf}, "command_timeout must be above 0"),
        ({"blend_time": math.nan}, "blend_time must be 0 or more"),
        ({"fallback_kd": True}, "fallback_kd must be a number"),
        ({"fallback": "limp"}, "damping or hold"),
        ({"imu_rpy": [0.0]}, "a roll, a pitch and a yaw"),
        ({"joints": "hip"}, "joints must be a list"),
        ({"joints": ["hip", "hip"]}, "names 'hip' twice"),
    ],
)
def test_a_bad_parameter_is_refused_by_name(parameters, why):
    with pytest.raises(ValueError, match=why):
        settings_from({"model": "walk", **parameters})


def model(joints=JOINTS, period=PERIOD, outputs=("joint_target", "kp", "kd"), **inputs):
    def port(name):
        return v1.PortInfo(name=name, shape=[2], element_names=joints)

    others = [v1.PortInfo(name=name, shape=shape) for name, shape in inputs.items()]
    return v1.DescribePortsResponse(
        inputs=[port("joint_position"), *others],
        outputs=map(port, outputs),
        control_period=period,
    )


@pytest.mark.parametrize(
    "described, joints, why",
    [
        (model(joints=()), (), "no names for its joints; .* --joint-names$"),
        (model(period=0), (), "no control period; .* --control-period$"),
        (model((), 0), (), "--joint-names and --control-period"),
        (model(height_scan=[187]), (), "reads 'height_scan' of shape"),
        (model(command=[4]), (), r"reads 'command' of shape \[4\]"),
        (model(outputs=["action"]), (), "no output 'joint_target'; .* --robot"),
        (model(), ["hip"], "drives 2 joints and the parameter joints names 1; .* knee"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_with_the_remedy(described, joints, why):
    with pytest.raises(UnfitError, match=why):
        interface_of(described, joints)


def test_a_version_may_reorder_the_joints_and_change_nothing_else():
    first = interface_of(model())
    require_unchanged(first, interface_of(model(JOINTS[::-1])))
    for changed in (model(("hip", "toe")), model(period=0.01), model(command=[3])):
        with pytest.raises(UnfitError, match="restart the node"):
            require_unchanged(first, interface_of(changed))
