"""What the node needs to know of a model, and whether it can run it."""

from collections.abc import Sequence
from dataclasses import dataclass

from reflexd import v1

_SENSOR_SHAPES = {
    "orientation": [4],
    "angular_velocity": [3],
    "linear_velocity": [3],
    "command": [3],
}
_JOINT_INPUTS = ("joint_position", "joint_velocity")
_JOINT_OUTPUTS = ("joint_target", "kp", "kd")


class UnfitError(Exception):
    """The node cannot run this version of the model."""


@dataclass(frozen=True)
class Interface:
    joints: tuple[str, ...]
    """In the order in which they are sent and published."""
    inputs: tuple[str, ...]
    period: float


def interface_of(
    model: v1.DescribePortsResponse, joints: Sequence[str] = ()
) -> Interface:
    """`joints` chooses their order, which is otherwise the model's."""
    inputs = {port.name: port for port in model.inputs}
    outputs = {port.name: port for port in model.outputs}
    remedy = "convert the policy with reflexd-convert --robot"
    for name, port in inputs.items():
        if name not in _JOINT_INPUTS and list(port.shape) != _SENSOR_SHAPES.get(name):
            raise UnfitError(
                f"reads {name!r} of shape {list(port.shape)}, which no topic "
                f"supplies; {remedy}"
            )
    for name in _JOINT_OUTPUTS:
        if name not in outputs:
            raise UnfitError(f"has no output {name!r}; {remedy}")

    named = tuple(outputs["joint_target"].element_names)
    lacks = {}
    if not named:
        lacks["names for its joints"] = "--joint-names"
    if not model.control_period > 0:
        lacks["control period"] = "--control-period"
    if lacks:
        raise UnfitError(
            f"has no {' and no '.join(lacks)}; {remedy} and "
            f"{' and '.join(lacks.values())}"
        )
    for port in (*inputs.values(), *outputs.values()):
        if port.name in (*_JOINT_INPUTS, *_JOINT_OUTPUTS):
            _require_same(port.element_names, named, f"its port {port.name!r}")
    if joints:
        _require_same(joints, named, "the parameter joints")
    return Interface(
        tuple(joints or named), tuple(sorted(inputs)), model.control_period
    )


def require_unchanged(started_with: Interface, current: Interface) -> None:
    """The subscriptions and the timer are made once. Joints may change order."""
    aspects = {
        "joints": (sorted(current.joints), sorted(started_with.joints)),
        "inputs": (list(current.inputs), list(started_with.inputs)),
        "control period": (current.period, started_with.period),
    }
    for aspect, (new, old) in aspects.items():
        if new != old:
            raise UnfitError(
                f"has the {aspect} {new}, but the node started with {old}; restart "
                "the node, or roll the model back"
            )


def _require_same(given: Sequence[str], driven: Sequence[str], where: str) -> None:
    if odd := sorted(set(given) ^ set(driven)):
        raise UnfitError(
            f"drives {len(driven)} joints and {where} names {len(given)}; only one "
            f"of the two has {', '.join(odd)}"
        )
