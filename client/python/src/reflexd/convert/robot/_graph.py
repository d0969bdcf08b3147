"""Builds the nodes that go around a policy.

Each node costs a step about the same, so there are few: all terms are joined first, and
then reordered, scaled and clipped at once. None has weights, since the server finds a
normalizer only before the first weights, and would train and round them.
"""

import dataclasses
import itertools
import math
from fractions import Fraction

import numpy as np

from reflexd.convert._errors import ConversionError
from reflexd.convert.robot._builder import Builder, Row
from reflexd.convert.robot._description import JOINT_TERMS, TERMS, Bounds, Robot, Term
from reflexd.convert.robot._onnx_policy import Array, OnnxPolicy

_POLICY = "policy/"
_MAX_CLOCK_STEPS = 1 << 16


@dataclasses.dataclass
class _Piece:
    """Some elements of a source, each as clip(scale * x + shift, lower, upper)."""

    source: Row
    indices: list[int]
    scale: Array
    shift: Array
    lower: Array
    upper: Array

    @classmethod
    def of(cls, source: Row, indices: list[int] | None = None) -> "_Piece":
        indices = list(range(source.width)) if indices is None else indices
        ones = np.ones(len(indices))
        return cls(source, indices, ones, 0 * ones, -np.inf * ones, np.inf * ones)

    def clip(self, bounds: Bounds) -> None:
        self.lower = np.clip(self.lower, *bounds)
        self.upper = np.clip(self.upper, *bounds)

    def multiply(self, scale: float | list[float]) -> None:
        self.scale, self.shift = self.scale * scale, self.shift * scale
        # A factor of zero must not meet an infinite bound.
        ends = np.where(np.equal(scale, 0), 0, [self.lower, self.upper]) * scale
        self.lower, self.upper = ends.min(axis=0), ends.max(axis=0)


def _assemble(builder: Builder, pieces: list[_Piece]) -> Row:
    sources = list(dict.fromkeys(piece.source for piece in pieces))
    widths = (source.width for source in sources)
    starts = dict(zip(sources, itertools.accumulate(widths, initial=0), strict=False))
    indices = [starts[x.source] + index for x in pieces for index in x.indices]
    scale, shift, lower, upper = (
        np.concatenate([getattr(piece, name) for piece in pieces])
        for name in ("scale", "shift", "lower", "upper")
    )
    row = builder.pick(builder.join(sources), indices)
    return builder.clip(builder.scale_and_shift(row, scale, shift), lower, upper)


def _cycles_per_step(robot: Robot) -> Fraction:
    assert robot.gait is not None
    for option, value in (
        ("control", robot.control_period),
        ("gait", robot.gait.period),
    ):
        if value is None:
            raise ConversionError(
                f"its gait clock needs the {option} period, which the description "
                f"lacks; give it with --{option}-period SECONDS"
            )
    exact = Fraction(repr(robot.control_period)) / Fraction(repr(robot.gait.period))
    # Only a period that was rounded, such as that of 60 Hz, differs from this.
    cycles = exact.limit_denominator(_MAX_CLOCK_STEPS)
    if exact > Fraction(1, 2) or abs(cycles / exact - 1) > 1e-6:
        raise ConversionError(
            f"a gait period of {robot.gait.period} s does not fit a control period of "
            f"{robot.control_period} s: a cycle must take at least 2 steps, and repeat "
            f"within {_MAX_CLOCK_STEPS}; check --gait-period and --control-period"
        )
    return cycles


class _Wrapping:
    def __init__(self, robot: Robot, policy: OnnxPolicy) -> None:
        self._robot = robot
        self._policy = policy
        self.builder = builder = Builder(policy.opset)
        widths = robot.input_widths()
        self._sources = {port: builder.input(port, widths[port]) for port in widths}
        if robot.has("last_action"):
            count = len(robot.action.joints)
            # Exported and read again, a state named "..._action" becomes an output too.
            state = builder.state("action_memory", np.zeros((1, count), np.float32))
            self._sources["last_action"] = Row(state, count)
        if robot.has("gait_phase"):
            self._sources["gait_phase"] = self._gait_phase()
        if robot.has("gravity"):
            self._sources["gravity"] = self._gravity_less_one()

    def _gait_phase(self) -> Row:
        """Counts steps in whole numbers until the phase repeats, so it never drifts."""
        builder, gait = self.builder, self._robot.gait
        cycles = _cycles_per_step(self._robot)
        assert gait is not None
        steps = np.arange(cycles.denominator, dtype=np.int64)
        phases = (steps + gait.first_step) * cycles.numerator % cycles.denominator
        angles = phases * math.tau / cycles.denominator
        clock = builder.state("gait_step", np.zeros(1, np.int64))
        following = builder.constant(np.roll(steps, -1), np.int64)
        builder.set_next(clock, builder.node("Gather", following, clock))
        table = builder.constant(np.stack([np.sin(angles), np.cos(angles)], axis=1))
        phase = builder.node("Gather", table, clock)
        if gait.threshold > 0:
            command = builder.clip(self._sources["command"], *self._robot.command_clip)
            squares = builder.node("Mul", command.name, command.name)
            length = builder.node("Sqrt", builder.sum(squares, 1, keep=True))
            stands = builder.node("Less", length, builder.constant(gait.threshold))
            phase = builder.node("Where", stands, builder.constant(0), phase)
        return Row(phase, 2)

    def _gravity_less_one(self) -> Row:
        """Gravity less (0, 0, 1) is a sum over the products of w, x, y and z."""
        builder, orientation = self.builder, self._sources["orientation"].name
        w, x, y, z = range(4)
        factors = np.zeros((3, 4, 4))
        factors[0, w, y] = 2
        factors[0, x, z] = factors[1, y, z] = factors[1, w, x] = -2
        factors[2, w, w] = factors[2, z, z] = -2
        products = builder.node(
            "Mul",
            builder.reshape(orientation, [1, 4, 1]),
            builder.reshape(orientation, [1, 1, 4]),
        )
        summands = builder.node(
            "Mul",
            builder.reshape(products, [1, 1, 16]),
            builder.constant(factors.reshape(3, 16)),
        )
        return Row(builder.sum(summands, 2, keep=False), 3)

    def _piece(self, term: Term) -> _Piece:
        robot = self._robot
        if term.kind in JOINT_TERMS:
            joints = robot.joints_of(term)
            piece = _Piece.of(self._sources[str(TERMS[term.kind])], joints)
            if term.kind == "relative_joint_position":
                piece.shift -= np.take(robot.default_position, joints)
        else:
            piece = _Piece.of(self._sources[term.kind])
        if term.kind == "gravity":
            piece.shift[2] = 1
        if term.kind == "command":
            piece.clip(robot.command_clip)
        piece.clip(term.clip)
        piece.multiply(term.scale)
        piece.clip(term.scaled_clip)
        return piece

    def _with_past(self, frame: Row, count: int) -> Row:
        """This step's frame, and then `count` earlier ones, newest first."""
        builder, width = self.builder, count * frame.width
        past = state = builder.state("history", np.zeros((1, width), np.float32))
        if self._robot.history_start == "first":
            started = builder.state("history_started", np.zeros(1, bool))
            builder.set_next(started, builder.constant([True], bool))
            stacked = builder.reshape(state, [count, frame.width])
            filled = builder.node("Where", started, stacked, frame.name)
            past = builder.reshape(filled, [1, width])
        frames = builder.join([frame, Row(past, width)])
        builder.set_next(state, builder.pick(frames, range(width)).name)
        return frames

    def observation(self) -> Row:
        robot = self._robot
        frames = frame = _assemble(self.builder, list(map(self._piece, robot.terms)))
        if robot.oldest_age:
            frames = self._with_past(frame, robot.oldest_age)
        starts = [0, *itertools.accumulate(map(robot.width_of, robot.terms))]
        indices = [
            age * frame.width + index
            for term, age in robot.layout()
            for index in range(starts[term], starts[term + 1])
        ]
        return self.builder.pick(frames, indices)

    def action(self, observation: Row) -> Row:
        builder, policy = self.builder, self._policy
        port = policy.observation
        typed = builder.cast(observation.name, np.float32, port.dtype)
        builder.assign(_POLICY + port.name, builder.reshape(typed, port.shape))
        names = [builder.state(x.port.name, x.initial) for x in policy.states]
        for name, state in zip(names, policy.states, strict=True):
            builder.assign(_POLICY + state.port.name, name)
        builder.include(policy.model, _POLICY)
        for name, state in zip(names, policy.states, strict=True):
            builder.set_next(name, _POLICY + state.output)
        count = len(self._robot.action.joints)
        floats = builder.cast(_POLICY + policy.action.name, policy.action.dtype, "f4")
        output = Row(builder.reshape(floats, [1, count]), count)
        action = builder.clip(output, *self._robot.action.clip)
        if "last_action" in self._sources:
            builder.set_next(self._sources["last_action"].name, action.name)
        return action

    def targets(self, action: Row) -> Row:
        builder, robot = self.builder, self._robot
        joints, offset = robot.action.joints, robot.action.offset
        if offset is None:
            offset = [robot.default_position[joint] for joint in joints]
        moved = builder.scale_and_shift(action, robot.action.scale, offset)
        rows = [builder.clip(moved, *robot.action.target_clip)]
        if held := sorted(set(range(robot.joint_count)) - set(joints)):
            rows.append(builder.constant_row([robot.default_position[x] for x in held]))
        return builder.pick(builder.join(rows), np.argsort([*joints, *held]).tolist())


def build(robot: Robot, policy: OnnxPolicy) -> Builder:
    wrapping = _Wrapping(robot, policy)
    builder = wrapping.builder
    action = wrapping.action(wrapping.observation())
    builder.output("joint_target", wrapping.targets(action))
    builder.output("kp", builder.constant_row(robot.kp))
    builder.output("kd", builder.constant_row(robot.kd))
    return builder
