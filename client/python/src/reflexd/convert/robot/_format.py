"""A description as the YAML that users write, print and find in a wrapped model."""

import dataclasses
from typing import Any

import yaml

from reflexd.convert.robot._description import (
    JOINT_TERMS,
    MAX_AGE,
    TERMS,
    Action,
    Bounds,
    Gait,
    Robot,
    Term,
    Translation,
    oldest_first,
    term_width,
)
from reflexd.convert.robot._fields import Field

VERSION_KEY = "reflexd_robot"
_VERSION = 1


def _read_action(field: Field, count: int, names: list[str] | None) -> Action:
    field.allow_only("joints", "clip", "scale", "offset", "target_clip")
    joints = field["joints"].otherwise(list(range(count))).joints(count, names)
    return Action(
        joints=joints,
        scale=field["scale"].numbers(len(joints)),
        offset=field["offset"].numbers(len(joints)) if field["offset"] else None,
        clip=field["clip"].bounds(len(joints)),
        target_clip=field["target_clip"].bounds(len(joints)),
    )


def _read_history(field: Field) -> list[int]:
    if field.is_list():
        return [age.whole(0, MAX_AGE) for age in field.items()]
    return oldest_first(field.otherwise(1).whole(1, MAX_AGE + 1))


def _read_term(field: Field, count: int, names: list[str] | None, actions: int) -> Term:
    kind = field["term"].term(TERMS)
    keys = ["term", "clip", "scale", "scaled_clip", "history"]
    field.allow_only(*keys, *(["joints"] if kind in JOINT_TERMS else []))
    joints = field["joints"].joints(count, names) if field["joints"] else None
    width = term_width(kind, len(joints) if joints else actions, actions)
    return Term(
        kind=kind,
        joints=joints,
        clip=field["clip"].bounds(width),
        scale=field["scale"].otherwise(1).numbers(width),
        scaled_clip=field["scaled_clip"].bounds(width),
        history=_read_history(field["history"]),
    )


def _read_gait(field: Field) -> Gait:
    field.allow_only("period", "first_step", "threshold")
    return Gait(
        period=field["period"].seconds() if field["period"] else None,
        first_step=field["first_step"].otherwise(0).whole(0, 1 << 24),
        threshold=field["threshold"].otherwise(0).non_negative(),
    )


def read(file: Field) -> Translation:
    version = file[VERSION_KEY].whole(1, 1 << 24)
    if version > _VERSION:
        file[VERSION_KEY].refuse(
            f"is {version}, and this converter reads only version {_VERSION}; upgrade "
            "the package reflexd"
        )
    file.allow_only(
        *(VERSION_KEY, "control_period", "joint_names", "default_position", "kp", "kd"),
        *("command_clip", "gait", "history_order", "history_start"),
        *("observation", "action"),
    )
    default_position = file["default_position"].vector()
    count = len(default_position)
    names = file["joint_names"].names(count) if file["joint_names"] else None
    action = _read_action(file["action"], count, names)
    robot = Robot(
        default_position=default_position,
        kp=file["kp"].gains(count),
        kd=file["kd"].gains(count),
        terms=[
            _read_term(term, count, names, len(action.joints))
            for term in file["observation"].items()
        ],
        action=action,
        joint_names=names,
        command_clip=file["command_clip"].bounds(3),
    )
    if file["control_period"]:
        robot.control_period = file["control_period"].seconds()
    if robot.has("gait_phase"):
        robot.gait = _read_gait(file["gait"])
    elif file["gait"]:
        file["gait"].refuse("is given, but no term is gait_phase; leave it out")
    # Vendors differ in both, so neither has a default.
    if _has_history(robot) or file["history_order"] or file["history_start"]:
        robot.history_order = file["history_order"].choice(("term", "frame"))
        robot.history_start = file["history_start"].choice(("zeros", "first"))
    return Translation(robot, "Reflexd")


def _has_history(robot: Robot) -> bool:
    return any(term.history != [0] for term in robot.terms)


def _plain(robot: Robot, part: Term | Action | Gait, **defaults: Any) -> dict[str, Any]:
    """The fields of `part` that say something, with joints by name."""
    fields = {}
    for field in dataclasses.fields(part):
        value = getattr(part, field.name)
        if value is None or value == Bounds() or value == defaults.get(field.name):
            continue
        if field.name == "joints" and robot.joint_names:
            value = [robot.joint_names[joint] for joint in value]
        key = "term" if field.name == "kind" else field.name
        fields[key] = list(value) if isinstance(value, Bounds) else value
    return fields


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def to_text(robot: Robot) -> str:
    history = _has_history(robot)
    has_limits = robot.command_clip != Bounds()
    document = {
        VERSION_KEY: _VERSION,
        "control_period": robot.control_period,
        "joint_names": robot.joint_names,
        "default_position": robot.default_position,
        "kp": robot.kp,
        "kd": robot.kd,
        "command_clip": list(robot.command_clip) if has_limits else None,
        "gait": robot.gait and _plain(robot, robot.gait, threshold=0),
        "history_order": robot.history_order if history else None,
        "history_start": robot.history_start if history else None,
        "observation": [
            _plain(robot, term, scale=1, history=[0], joints=robot.action.joints)
            for term in robot.terms
        ],
        "action": _plain(robot, robot.action, joints=list(range(robot.joint_count))),
    }
    text: str = yaml.dump(
        {key: value for key, value in document.items() if value is not None},
        Dumper=_Dumper,
        default_flow_style=None,
        sort_keys=False,
        allow_unicode=True,
    )
    return text
