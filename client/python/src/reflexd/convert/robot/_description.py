"""Reflexd's description of a robot. docs/robot-description.md explains each field."""

import dataclasses
import math
from typing import NamedTuple, TypeAlias

# One number for all elements, or one for each.
Numbers: TypeAlias = float | list[float]

MAX_JOINTS = 1024
MAX_AGE = 1023

# The input ports in their order, and the names of the elements that are not joints.
PORTS = {
    "joint_position": None,
    "joint_velocity": None,
    "orientation": ["w", "x", "y", "z"],
    "angular_velocity": ["x", "y", "z"],
    "linear_velocity": ["x", "y", "z"],
    "command": ["forward", "sideways", "turning"],
}
# The port that each kind of term reads.
TERMS = {
    "angular_velocity": "angular_velocity",
    "linear_velocity": "linear_velocity",
    "gravity": "orientation",
    "command": "command",
    "joint_position": "joint_position",
    "relative_joint_position": "joint_position",
    "joint_velocity": "joint_velocity",
    "last_action": None,
    "gait_phase": None,
}
JOINT_TERMS = ("joint_position", "relative_joint_position", "joint_velocity")


def term_width(kind: str, joints: int, actions: int) -> int:
    if kind in JOINT_TERMS:
        return joints
    return {"last_action": actions, "gait_phase": 2}.get(kind, 3)


class Bounds(NamedTuple):
    lower: Numbers = -math.inf
    upper: Numbers = math.inf


@dataclasses.dataclass
class Term:
    """A part of the policy's observation. It is clipped, scaled and clipped again."""

    kind: str
    joints: list[int] | None = None  # Motors. None stands for the action's.
    clip: Bounds = Bounds()
    scale: Numbers = 1.0
    scaled_clip: Bounds = Bounds()
    # The ages of the values that the policy reads, where 0 is this step.
    history: list[int] = dataclasses.field(default_factory=lambda: [0])


@dataclasses.dataclass
class Action:
    """How the policy's output, in its own order, becomes targets."""

    joints: list[int]  # The motor of each output.
    scale: Numbers
    offset: Numbers | None = None  # None stands for the default position.
    clip: Bounds = Bounds()
    target_clip: Bounds = Bounds()


@dataclasses.dataclass
class Gait:
    period: float | None
    first_step: int = 0  # How many steps the clock shows at an episode's first.
    threshold: float = 0.0  # It reads zero while the command is shorter than this.


@dataclasses.dataclass
class Robot:
    # These three, and the names, are in motor order.
    default_position: list[float]
    kp: list[float]
    kd: list[float]
    terms: list[Term]
    action: Action
    joint_names: list[str] | None = None
    control_period: float | None = None
    command_clip: Bounds = Bounds()
    history_order: str = "term"  # Or "frame".
    history_start: str = "zeros"  # Or "first".
    gait: Gait | None = None

    @property
    def joint_count(self) -> int:
        return len(self.default_position)

    def joints_of(self, term: Term) -> list[int]:
        return self.action.joints if term.joints is None else term.joints

    def width_of(self, term: Term) -> int:
        """Of one step's value."""
        joints, actions = len(self.joints_of(term)), len(self.action.joints)
        return term_width(term.kind, joints, actions)

    def layout(self) -> list[tuple[int, int]]:
        """The observation's parts in their order, each as a term's index and an age."""
        parts = [
            (place if self.history_order == "frame" else 0, number, age)
            for number, term in enumerate(self.terms)
            for place, age in enumerate(term.history)
        ]
        return [(number, age) for _, number, age in sorted(parts, key=lambda x: x[0])]

    @property
    def oldest_age(self) -> int:
        return max(age for term in self.terms for age in term.history)

    def has(self, kind: str) -> bool:
        return any(term.kind == kind for term in self.terms)

    def input_widths(self) -> dict[str, int]:
        """Of the ports that the policy reads."""
        read = {TERMS[term.kind] for term in self.terms}
        if self.gait is not None and self.gait.threshold > 0:
            read.add("command")
        return {
            port: len(elements) if elements else self.joint_count
            for port, elements in PORTS.items()
            if port in read
        }


@dataclasses.dataclass
class Translation:
    """A description, and what its user should know of how it came about."""

    robot: Robot
    vendor: str
    notices: list[str] = dataclasses.field(default_factory=list)
    # What the vendor's code fixes, by the option that replaces it.
    constants: dict[str, str] = dataclasses.field(default_factory=dict)
    assumptions: list[str] = dataclasses.field(default_factory=list)


def in_motor_order(values: list[float], motors: list[int], count: int) -> list[float]:
    """Values that are given for `motors`, with zero for each other motor."""
    by_motor = dict(zip(motors, values, strict=True))
    return [by_motor.get(motor, 0.0) for motor in range(count)]


def oldest_first(length: int) -> list[int]:
    return list(reversed(range(max(length, 1))))
