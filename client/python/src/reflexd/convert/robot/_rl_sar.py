"""rl_sar's base.yaml and config.yaml, as its rl_sdk.cpp reads them."""

from collections.abc import Sequence

from reflexd.convert._errors import ConversionError
from reflexd.convert.robot._description import (
    MAX_AGE,
    MAX_JOINTS,
    Action,
    Bounds,
    Gait,
    Robot,
    Term,
    Translation,
    in_motor_order,
    term_width,
)
from reflexd.convert.robot._fields import Field, product_of_decimals, shown

# Each term's kind, and the key of its scale.
_TERMS = {
    "lin_vel": ("linear_velocity", "lin_vel_scale"),
    "ang_vel": ("angular_velocity", "ang_vel_scale"),
    "ang_vel_body": ("angular_velocity", "ang_vel_scale"),
    "gravity_vec": ("gravity", None),
    "commands": ("command", "commands_scale"),
    "dof_pos": ("relative_joint_position", "dof_pos_scale"),
    "dof_vel": ("joint_velocity", "dof_vel_scale"),
    "actions": ("last_action", None),
    "g1_phase": ("gait_phase", None),
}
_GAIT_PERIOD = 0.8


def recognizes(file: Field) -> bool:
    """Each file has one key, such as go2 or go2/himloco, with all else under it."""
    sections = list(file.mapping().values())
    return (
        len(sections) == 1
        and isinstance(sections[0], dict)
        and not {"num_of_dofs", "observations", "decimation"}.isdisjoint(sections[0])
    )


def _base_and_config(files: Sequence[Field]) -> tuple[Field, Field]:
    sections = [next(iter(file.mapping().items())) for file in files]
    robots = [str(key).partition("/")[0] for key, _ in sections]
    if len(set(robots)) > 1:
        raise ConversionError(
            f"they describe the robots {' and '.join(map(shown, robots))}; give the "
            "base.yaml of the policy's own robot"
        )
    configs = [values for _, values in sections if "observations" in values]
    bases = [values for _, values in sections if "observations" not in values]
    if len(configs) != 1 or len(bases) > 1:
        raise ConversionError(
            f"{len(configs)} of {len(files)} files have observations; give --robot "
            "once for rl_sar's base.yaml, and once for the policy's config.yaml"
        )
    base = bases[0] if bases else {}
    return Field(base), Field(base | configs[0])


def _motors(base: Field, config: Field) -> tuple[list[int], list[str] | None]:
    """The motor of each of the policy's joints, and the motors' names."""
    count = config["num_of_dofs"].whole(1, MAX_JOINTS)
    mapping, names = config["joint_mapping"], config["joint_names"]
    if not names:
        return mapping.permutation(count), None
    all_count = base["num_of_dofs"].otherwise(count).whole(1, MAX_JOINTS)
    if all_count <= count or len(names.items()) != all_count:
        return mapping.permutation(count), names.names(count)
    # The policy drives a part of the robot, such as a humanoid's legs.
    mapping.items(count)
    motors, all_names = mapping.joints(all_count), names.names()
    driven = sorted(motors)
    return [driven.index(x) for x in motors], [all_names[x] for x in driven]


def _terms(config: Field, count: int) -> list[Term]:
    limit = config["clip_obs"].number(finite=False)
    if limit <= 0:
        config["clip_obs"].refuse(f"is {limit:g}; it must be above 0")
    ages = config["observations_history"]
    history = [x.whole(0, MAX_AGE) for x in ages.items()] if ages.value else [0]
    terms = []
    for name in config["observations"].items():
        kind, scale = _TERMS[name.term(_TERMS)]
        term = Term(kind, scaled_clip=Bounds(-limit, limit), history=history)
        if scale is not None:
            term.scale = config[scale].numbers(term_width(kind, count, count))
        terms.append(term)
    return terms


def _action_clip(config: Field, count: int) -> Bounds:
    lower, upper = config["clip_actions_lower"], config["clip_actions_upper"]
    if any(end.value in (None, []) for end in (lower, upper)):
        return Bounds()  # rl_sar clips only if it has both.
    return lower.bounds_up_to(upper, count)


def read(files: Sequence[Field]) -> Translation:
    base, config = _base_and_config(files)
    if wheels := config["wheel_indices"].value:
        config["wheel_indices"].refuse(
            f"is {shown(wheels)}, but a wheel takes a velocity target, and "
            "joint_target holds only positions; serve this policy without --robot"
        )
    motors, names = _motors(base, config)
    count = len(motors)
    priority = config["observations_history_priority"].otherwise("time")
    robot = Robot(
        in_motor_order(config["default_dof_pos"].vector(count), motors, count),
        kp=in_motor_order(config["rl_kp"].gains(count), motors, count),
        kd=in_motor_order(config["rl_kd"].gains(count), motors, count),
        terms=_terms(config, count),
        action=Action(
            motors,
            config["action_scale"].numbers(count),
            clip=_action_clip(config, count),
        ),
        joint_names=names,
        history_order="term"
        if priority.choice(("time", "term")) == "term"
        else "frame",
        history_start="zeros",
    )
    width = sum(map(robot.width_of, robot.terms))
    stated = config["num_observations"].otherwise(width)
    if stated.number() != width:
        stated.refuse(
            f"is {shown(stated.value)}, but the terms in observations add up to "
            f"{width}; check that list"
        )
    if config["dt"] or config["decimation"]:
        robot.control_period = product_of_decimals(
            config["dt"].seconds(), config["decimation"].whole(1, 1 << 20)
        )
    translation = Translation(robot, "rl_sar")
    if robot.has("gait_phase"):
        robot.gait = Gait(_GAIT_PERIOD, first_step=1)
        translation.constants["gait_period"] = f"The gait period is {_GAIT_PERIOD} s"
    if names and len(names) < len(config["joint_names"].value):
        translation.notices.append(
            f"The policy drives {count} of {len(config['joint_names'].value)} joints, "
            "and the ports hold only those."
        )
    return translation
