"""unitree_rl_gym's YAML, as its deploy_mujoco.py and deploy_real.py read it."""

from reflexd.convert.robot._description import (
    MAX_JOINTS,
    Action,
    Bounds,
    Gait,
    Robot,
    Term,
    Translation,
    in_motor_order,
)
from reflexd.convert.robot._fields import Field, product_of_decimals, shown

_GAIT_PERIOD = 0.8
# The H1, which alone has the message type "go", leaves one of its 20 places empty.
_H1_PLACES, _H1_EMPTY_PLACE = 20, 9


def recognizes(file: Field) -> bool:
    return bool(file["default_angles"] or file["kps"])


def _control_period(file: Field) -> float | None:
    if file["control_dt"]:
        return file["control_dt"].seconds()
    if file["simulation_dt"] or file["control_decimation"]:
        return product_of_decimals(
            file["simulation_dt"].seconds(),
            file["control_decimation"].whole(1, 1 << 20),
        )
    return None


def _motors(file: Field, actions: int) -> tuple[list[int], int]:
    """Those that the policy drives, then those that are held, and the robot's count."""
    legs = file["leg_joint2motor_idx"].otherwise(list(range(actions)))
    others = file["arm_waist_joint2motor_idx"]
    items = [*legs.items(actions), *(others.items() if others.value else [])]
    path = f"{legs.path} with {others.path}" if others.value else legs.path
    both = Field([item.value for item in items], path)
    is_h1 = file["msg_type"].value == "go" and len(items) == _H1_PLACES - 1
    count = _H1_PLACES if is_h1 and _H1_EMPTY_PLACE not in both.value else len(items)
    return both.joints(count), count


def read(file: Field) -> Translation:
    actions = file["num_actions"].whole(1, MAX_JOINTS)
    motors, count = _motors(file, actions)
    held = len(motors) - actions

    def by_motor(driven: list[float], held_key: str) -> list[float]:
        others = file[held_key].vector(held) if held else []
        return in_motor_order(driven + others, motors, count)

    robot = Robot(
        by_motor(file["default_angles"].vector(actions), "arm_waist_target"),
        kp=by_motor(file["kps"].gains(actions), "arm_waist_kps"),
        kd=by_motor(file["kds"].gains(actions), "arm_waist_kds"),
        terms=[
            Term("angular_velocity", scale=file["ang_vel_scale"].numbers(3)),
            Term("gravity"),
            Term("command", scale=file["cmd_scale"].numbers(3)),
            Term(
                "relative_joint_position", scale=file["dof_pos_scale"].numbers(actions)
            ),
            Term("joint_velocity", scale=file["dof_vel_scale"].numbers(actions)),
            Term("last_action"),
            Term("gait_phase"),
        ],
        action=Action(motors[:actions], file["action_scale"].numbers(actions)),
        control_period=_control_period(file),
        gait=Gait(_GAIT_PERIOD, first_step=1),
    )
    width = sum(map(robot.width_of, robot.terms))
    if file["num_obs"].number() != width:
        file["num_obs"].refuse(
            f"is {shown(file['num_obs'].value)}, but unitree_rl_gym's code makes "
            f"{width} values for {actions} joints; if yours makes others, write a "
            "description of Reflexd's own"
        )
    translation = Translation(robot, "unitree_rl_gym")
    translation.constants["gait_period"] = f"The gait period is {_GAIT_PERIOD} s"
    if file["max_cmd"]:
        # Unitree multiplies a joystick's position by this, and our command is a speed.
        limits = [x.non_negative() for x in file["max_cmd"].items(3, "element")]
        robot.command_clip = Bounds([-limit for limit in limits], limits)
        translation.notices.append("The command is a speed, clipped to max_cmd.")
    if file["imu_type"].otherwise("pelvis").choice(("pelvis", "torso")) == "torso":
        translation.assumptions.append(
            "This robot's IMU is on its torso, but orientation and angular_velocity "
            "are those of its base, the pelvis. Take the waist's yaw out of the IMU's "
            "readings before you send them."
        )
    return translation
