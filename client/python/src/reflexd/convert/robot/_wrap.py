"""Checks that a policy and a description fit, and makes one model of them."""

import collections
import json
import math
from collections.abc import Mapping

import numpy as np
import onnx

from reflexd.convert._annotations import (
    PREFIX,
    Converted,
    annotate_example,
    annotate_states,
    entries_under,
)
from reflexd.convert._errors import ConversionError
from reflexd.convert.robot._description import (
    JOINT_TERMS,
    PORTS,
    Robot,
    Term,
    Translation,
    in_motor_order,
)
from reflexd.convert.robot._format import to_text
from reflexd.convert.robot._graph import build
from reflexd.convert.robot._onnx_policy import OnnxPolicy
from reflexd.convert.robot._reference import make_example

_OUTPUTS = ("joint_target", "kp", "kd")
# The policy's entries that are as true of the wrapped model.
_KEPT = ("normalizer.", "attachment.critic")
_MAX_HISTORY_VALUES = 1 << 20
# More names than this could pass the server's limit on metadata.
_MAX_FEATURE_NAMES = 8192


def _check_fit(robot: Robot, policy: OnnxPolicy) -> None:
    lengths = sorted({len(term.history) for term in robot.terms})
    if robot.history_order == "frame" and len(lengths) > 1:
        raise ConversionError(
            f"the description's history goes frame by frame, but its terms have "
            f"{lengths[0]} and {lengths[-1]} frames; give all terms one length"
        )
    widths = [robot.width_of(term) for term in robot.terms]
    if (remembered := robot.oldest_age * sum(widths)) > _MAX_HISTORY_VALUES:
        raise ConversionError(
            f"the description's history holds {remembered} values, and the "
            f"limit is {_MAX_HISTORY_VALUES}; shorten it"
        )
    terms = list(zip(robot.terms, widths, strict=True))
    given = sum(len(term.history) * width for term, width in terms)
    wanted = math.prod(policy.observation.shape)
    if given != wanted:
        parts = ", ".join(
            f"{term.kind} {width}"
            + (f" x {len(term.history)}" if len(term.history) > 1 else "")
            for term, width in terms
        )
        raise ConversionError(
            f"the policy takes {wanted} values, but the description's terms add up to "
            f"{given} ({parts}); check that the two belong together"
        )
    outputs, joints = math.prod(policy.action.shape), len(robot.action.joints)
    if outputs != joints:
        raise ConversionError(
            f"the policy gives {outputs} values, but the description's action has "
            f"{joints} joints; check that the two belong together"
        )
    if not robot.input_widths():
        raise ConversionError("the description reads no sensor; add the policy's terms")


def _element_names(robot: Robot, term: Term) -> list[str]:
    if term.kind in (*JOINT_TERMS, "last_action"):
        names = robot.joint_names or list(map(str, range(robot.joint_count)))
        return [names[joint] for joint in robot.joints_of(term)]
    if term.kind == "gait_phase":
        return ["sine", "cosine"]
    return PORTS.get(term.kind) or ["x", "y", "z"]


def _feature_names(robot: Robot) -> list[str]:
    """Of the policy's observation, by which the server reports a normalizer's drift."""
    names, seen = [], collections.Counter[str]()
    for number, age in robot.layout():
        term = robot.terms[number]
        for element in _element_names(robot, term):
            name = f"{term.kind}/{element}" + (f"@-{age}" if age else "")
            seen[name] += 1
            names.append(f"{seen[name]}:{name}" if seen[name] > 1 else name)
    return names


def _robot_entries(robot: Robot) -> dict[str, str]:
    """What the server and the clients read of the description."""
    entries = {"action": _OUTPUTS[0], "robot": to_text(robot)}
    for port in (*robot.input_widths(), *_OUTPUTS):
        if names := PORTS.get(port) or robot.joint_names:
            entries[f"elements.{port}"] = json.dumps(names, ensure_ascii=False)
    if len(features := _feature_names(robot)) <= _MAX_FEATURE_NAMES:
        entries["features"] = json.dumps(features, ensure_ascii=False)
    if robot.control_period is not None:
        entries["control_period"] = np.format_float_positional(
            robot.control_period, trim="0"
        )
    if robot.has("gravity"):
        entries["quaternion"] = "orientation"
    return entries


def _noise_of_targets(robot: Robot, text: str) -> str | None:
    """A fixed Gaussian on the policy's output is one on the targets. Others are not."""
    try:
        noise = json.loads(text)
        if noise["distribution"] != "gaussian" or noise.get("rescaled"):
            return None
        ones = np.ones(len(robot.action.joints))
        std = np.abs(ones * noise["std"] * robot.action.scale).tolist()
    except (ValueError, TypeError, KeyError):
        return None
    by_motor = in_motor_order(std, robot.action.joints, robot.joint_count)
    return json.dumps({"distribution": "gaussian", "std": by_motor})


def _notices(robot: Robot, policy: OnnxPolicy) -> list[str]:
    notices = []
    if robot.joint_names is None:
        notices.append("The joints have no names. --joint-names gives them some.")
    if robot.control_period is None:
        notices.append("The control period is not known. --control-period sets it.")
    if held := robot.joint_count - len(robot.action.joints):
        notices.append(
            f"The policy does not drive {held} of the {robot.joint_count} joints, "
            "whose target is their default position."
        )
    if policy.unused_outputs:
        notices.append(
            f"The action is the output {policy.action.name!r}, and these are left out: "
            f"{', '.join(policy.unused_outputs)}."
        )
    notices.append(
        "The wrapped model's example comes from running the description in NumPy "
        "around the policy."
    )
    return notices


def _build_model(robot: Robot, policy: OnnxPolicy) -> onnx.ModelProto:
    builder = build(robot, policy)
    model = builder.finish(like=policy.model)
    annotate_example(model, *make_example(robot, policy))
    annotate_states(model, builder.initial_states)
    model.metadata_props.extend(
        x for x in policy.model.metadata_props if not x.key.startswith(PREFIX)
    )
    return model


def wrap(
    bare: Converted, translation: Translation, states: Mapping[str, str] | None = None
) -> Converted:
    """`states` pairs inputs with outputs, as the option of that name does."""
    robot, policy = translation.robot, OnnxPolicy(bare.model, states or {})
    _check_fit(robot, policy)
    inherited = entries_under(bare.model) | bare.entries
    entries = {key: text for key, text in inherited.items() if key.startswith(_KEPT)}
    notices = [*entries_under(bare.model, "notice.").values(), *bare.notices]
    if "noise" in inherited:
        if noise := _noise_of_targets(robot, inherited["noise"]):
            entries["noise"] = noise
        else:
            notices.append("The trainer's noise does not fit targets, and is left out.")
    return Converted(
        _build_model(robot, policy),
        f"{bare.source}, in a description of {translation.vendor}'s",
        [*bare.assumptions, *translation.assumptions],
        [*notices, *translation.notices, *_notices(robot, policy)],
        entries | _robot_entries(robot),
    )
