"""The metadata that mjlab's exporter puts into an ONNX policy."""

from collections.abc import Mapping

from reflexd.convert._errors import ConversionError
from reflexd.convert.robot._description import (
    MAX_AGE,
    Action,
    Gait,
    Robot,
    Term,
    Translation,
    oldest_first,
    term_width,
)
from reflexd.convert.robot._fields import Field, shown

# The names are the user's labels. These are the velocity task's, and those of the
# functions behind them.
_TERMS = {
    "base_lin_vel": "linear_velocity",
    "base_ang_vel": "angular_velocity",
    "projected_gravity": "gravity",
    "joint_pos": "relative_joint_position",
    "joint_pos_rel": "relative_joint_position",
    "joint_vel": "joint_velocity",
    "joint_vel_rel": "joint_velocity",
    "actions": "last_action",
    "last_action": "last_action",
    "command": "command",
    "velocity_commands": "command",
    "phase": "gait_phase",  # unitree_rl_mjlab adds it.
}
_VELOCITY_COMMANDS = ("twist", "base_velocity")
GAIT_THRESHOLD = 0.1


def recognizes(metadata: Mapping[str, str]) -> bool:
    return "observation_names" in metadata


class _Metadata:
    """Commas part a list, and semicolons part a list within one."""

    def __init__(self, entries: Mapping[str, str]) -> None:
        self._entries = entries

    def __getitem__(self, key: str) -> Field:
        if not self._entries.get(key):
            return Field(None, key)
        words = (word.strip() for word in self._entries[key].split(","))
        return Field([x.split(";") if ";" in x else x for x in words], key)

    def for_each_term(self, key: str, default: object) -> list[Field]:
        count = len(self["observation_names"].items())
        return self[key].otherwise([default] * count).items(count, "term")


def _terms(metadata: _Metadata, count: int) -> list[Term]:
    lengths = "observation_terms_history_length"
    if not metadata[lengths]:
        lengths = "observation_history_lengths"  # As BeyondMimic has it.
    kinds = [_TERMS[x.term(_TERMS)] for x in metadata["observation_names"].items()]
    terms = []
    for kind, scale, clip, length in zip(
        kinds,
        metadata.for_each_term("observation_terms_scale", 1),
        metadata.for_each_term("observation_terms_clip", None),
        metadata.for_each_term(lengths, 0),
        strict=True,
    ):
        width = term_width(kind, count, count)
        history = oldest_first(length.whole(0, MAX_AGE + 1))
        terms.append(
            Term(kind, None, clip.bounds(width), scale.numbers(width), history=history)
        )
    return terms


def _history_order(metadata: _Metadata, terms: list[Term]) -> str:
    """Histories that are not flattened are joined on their last axis."""
    key = "observation_terms_flatten_history_dim"
    flags = [flag.whole(0, 1) for flag in metadata.for_each_term(key, 1)]
    flat = {x for x, term in zip(flags, terms, strict=True) if term.history != [0]}
    if len(flat) > 1:
        metadata[key].refuse(
            "flattens only some histories, which gives no single observation; export "
            "the policy with one setting for all terms"
        )
    return "frame" if flat == {0} else "term"


def read(entries: Mapping[str, str]) -> Translation:
    if not recognizes(entries):
        raise ConversionError(
            "the policy is not an ONNX file with mjlab's observation_names in its "
            "metadata; name a file that describes the robot"
        )
    metadata = _Metadata(entries)
    names = metadata["joint_names"].names()
    count = len(names)
    terms = _terms(metadata, count)
    scale = metadata["action_scale"]
    if len(scale.items()) == 1:
        (scale,) = scale.items()
    robot = Robot(
        metadata["default_joint_pos"].vector(count),
        kp=metadata["joint_stiffness"].gains(count),
        kd=metadata["joint_damping"].gains(count),
        terms=terms,
        action=Action(list(range(count)), scale.numbers(count)),
        joint_names=names,
        history_order=_history_order(metadata, terms),
        history_start="first",
    )
    commands = metadata["command_names"].otherwise([])
    if robot.has("command") and not any(
        x in commands.value for x in _VELOCITY_COMMANDS
    ):
        commands.refuse(
            f"is {shown(commands.value)}, but the port command holds only a velocity, "
            f"as {' and '.join(_VELOCITY_COMMANDS)} do; if yours is one, write a "
            "description of Reflexd's own"
        )
    translation = Translation(robot, "mjlab")
    translation.notices.append(
        "mjlab's metadata has three decimals, and its term names are labels, which are "
        "read as in its velocity task."
    )
    if robot.has("gait_phase"):
        robot.gait = Gait(period=None, threshold=GAIT_THRESHOLD)
        translation.constants["gait_threshold"] = (
            f"The gait clock reads zero at a command below {GAIT_THRESHOLD}"
        )
    return translation
