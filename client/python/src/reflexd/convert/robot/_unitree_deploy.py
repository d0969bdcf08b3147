"""The deploy.yaml of unitree_rl_lab and unitree_rl_mjlab, as their C++ reads it."""

from reflexd.convert.robot._description import (
    JOINT_TERMS,
    MAX_AGE,
    Action,
    Bounds,
    Gait,
    Robot,
    Term,
    Translation,
    in_motor_order,
    oldest_first,
    term_width,
)
from reflexd.convert.robot._fields import Field, shown
from reflexd.convert.robot._mjlab import GAIT_THRESHOLD

_TERMS = {
    "base_ang_vel": "angular_velocity",
    "base_lin_vel": "linear_velocity",
    "projected_gravity": "gravity",
    "velocity_commands": "command",
    "keyboard_velocity_commands": "command",
    "joint_pos": "joint_position",
    "joint_pos_rel": "relative_joint_position",
    "joint_vel_rel": "joint_velocity",
    "last_action": "last_action",
    "gait_phase": "gait_phase",
}
_SWITCHES = ("scale_first", "use_gym_history")
_ACTION = "JointPositionAction"
# Unitree's clock advances whenever it is read, and a reset reads it once.
_FIRST_STEP = 2


def recognizes(file: Field) -> bool:
    return bool(file["joint_ids_map"] or file["step_dt"])


def _selected(ids: Field, motors: list[int]) -> list[int]:
    """The motors of joint_ids, which counts in the policy's order."""
    if ids.value in (None, [], slice(None), "slice(None, None, None)"):
        return motors
    return [motors[joint] for joint in ids.joints(len(motors))]


def _action(actions: Field, motors: list[int]) -> Action:
    for name in actions.mapping():
        if name != _ACTION:
            actions.refuse(
                f"has the term {shown(name)}, but joint_target holds only the "
                f"positions of a {_ACTION}; serve this policy without --robot"
            )
    field = actions[_ACTION]
    field.mapping()
    field.allow_only("clip", "joint_names", "scale", "offset", "joint_ids")
    joints = _selected(field["joint_ids"], motors)
    if len(joints) != len(motors):
        field["joint_ids"].refuse(
            f"has {len(joints)} of the {len(motors)} joints, and nothing gives the "
            "others a target; write a description of Reflexd's own, which holds them "
            "at their default position"
        )
    clip = field["clip"]
    return Action(
        joints,
        scale=field["scale"].otherwise(1).numbers(len(joints)),
        offset=field["offset"].otherwise(0).numbers(len(joints)),
        target_clip=clip.bounds_of(clip.items(len(joints))) if clip else Bounds(),
    )


def _group(observations: Field) -> Field:
    """The terms, which may stand under the name of the policy's input."""
    entries = {k: v for k, v in observations.mapping().items() if k not in _SWITCHES}
    if not entries:
        observations.refuse("has no terms; list the policy's")
    name, first = next(iter(entries.items()))
    if name in _TERMS or not isinstance(first, dict) or "params" in first:
        return observations
    if len(observations.mapping()) > 1:
        observations.refuse(
            f"has the groups {shown(list(observations.mapping()))}, but only a policy "
            "with one observation can be wrapped; serve it without --robot"
        )
    return observations[name]


def _term(field: Field, kind: str, motors: list[int], scale_first: bool) -> Term:
    field.allow_only("params", "clip", "scale", "history_length")
    term = Term(kind)
    if kind in JOINT_TERMS:
        term.joints = _selected(field["params"]["asset_cfg"]["joint_ids"], motors)
    width = term_width(kind, len(term.joints or ()), len(motors))
    term.scale = field["scale"].otherwise(1).numbers(width)
    clip = field["clip"].bounds(width)
    term.clip, term.scaled_clip = (Bounds(), clip) if scale_first else (clip, Bounds())
    length = field["history_length"].otherwise(1).whole(0, MAX_AGE + 1)
    term.history = oldest_first(length)
    return term


def _terms(group: Field, motors: list[int]) -> list[Term]:
    terms, scale_first = [], False
    for name in group.mapping():
        if name == "scale_first":  # It holds for the terms that follow it.
            scale_first = group[name].flag()
        elif name not in _SWITCHES:
            kind = _TERMS[Field(name, group.path).term(_TERMS)]
            terms.append(_term(group[name], kind, motors, scale_first))
    return terms


def _gait(params: Field, from_mjlab: bool) -> tuple[Gait, str]:
    """The file is the same for both projects, but only mjlab's clock stops."""
    params.allow_only("period", "command_name")
    gait = Gait(params["period"].seconds() if params["period"] else None, _FIRST_STEP)
    if not from_mjlab:
        return gait, "The gait clock also runs at a command of zero (unitree_rl_lab)"
    gait.threshold = GAIT_THRESHOLD
    return gait, (
        f"The gait clock reads zero at a command below {GAIT_THRESHOLD} "
        "(unitree_rl_mjlab)"
    )


def read(file: Field, from_mjlab: bool) -> Translation:
    kp = file["stiffness"].gains()
    count = len(kp)
    default_position = file["default_joint_pos"].vector()
    mapping = file["joint_ids_map"]
    mapping.items(len(default_position), "entry of default_joint_pos")
    motors = mapping.joints(count)
    # A robot with fewer joints than its motor bus has places has gains of 0 there.
    for motor in sorted(set(range(count)) - set(motors)):
        if kp[motor] != 0:
            mapping.refuse(
                f"has {len(motors)} joints and stiffness has {count}, so nothing gives "
                f"motor {motor} a target; list each motor once"
            )
    group = _group(file["observations"])
    by_frame = group["use_gym_history"].otherwise(False).flag()
    robot = Robot(
        in_motor_order(default_position, motors, count),
        kp=kp,
        kd=file["damping"].gains(count),
        terms=_terms(group, motors),
        action=_action(file["actions"], motors),
        control_period=file["step_dt"].seconds() if file["step_dt"] else None,
        history_order="frame" if by_frame else "term",
        history_start="first",
    )
    if robot.has("command"):
        ranges = file["commands"]["base_velocity"]["ranges"]
        axes = ("lin_vel_x", "lin_vel_y", "ang_vel_z")
        robot.command_clip = ranges.bounds_of([ranges[axis] for axis in axes])
    translation = Translation(robot, "Unitree")
    if robot.has("gait_phase"):
        robot.gait, translation.constants["gait_threshold"] = _gait(
            group["gait_phase"]["params"], from_mjlab
        )
    return translation
