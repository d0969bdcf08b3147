"""What a description means, step by step in NumPy. The example comes from here.

It shares no arithmetic with `_graph`, so the server's replay of the example shows that
the graph does what the description says.
"""

import math

import numpy as np

from reflexd.convert._errors import ConversionError
from reflexd.convert.robot._description import Robot, Term
from reflexd.convert.robot._onnx_policy import Array, OnnxPolicy

_STEPS, _MAX_STEPS = 16, 128
# Each robot's readings, in stddevs. Calm ones keep an action off its bounds, and wild
# ones reach the clamps.
_SPREADS = (1.0, 0.1, 0.5, 4.0)
_STDDEVS = {
    "joint_position": 0.15,
    "joint_velocity": 1.0,
    "orientation": 0.1,
    "angular_velocity": 0.5,
    "linear_velocity": 0.3,
    "command": 0.4,
}


class _Episode:
    def __init__(self, robot: Robot, policy: OnnxPolicy) -> None:
        self._robot = robot
        self._policy = policy
        self._state = policy.initial_state()
        self._last_action = np.zeros(len(robot.action.joints))
        self._frames: list[list[Array]] = []  # For each step, each term's value.

    def _gait_phase(self, sensors: dict[str, Array]) -> Array:
        gait, period = self._robot.gait, self._robot.control_period
        assert gait is not None and gait.period is not None and period is not None
        if gait.threshold and np.linalg.norm(sensors["command"]) < gait.threshold:
            return np.zeros(2)
        angle = math.tau * (len(self._frames) + gait.first_step) * period / gait.period
        return np.array([math.sin(angle), math.cos(angle)])

    def _reading(self, term: Term, sensors: dict[str, Array]) -> Array:
        joints = self._robot.joints_of(term)
        match term.kind:
            case "gravity":
                w, x, y, z = sensors["orientation"]
                return np.array(
                    [2 * (w * y - x * z), -2 * (y * z + w * x), 1 - 2 * (w * w + z * z)]
                )
            case "relative_joint_position":
                default = np.array(self._robot.default_position)
                return np.take(sensors["joint_position"] - default, joints)
            case "joint_position" | "joint_velocity":
                return np.take(sensors[term.kind], joints)
            case "last_action":
                return self._last_action
            case "gait_phase":
                return self._gait_phase(sensors)
        return sensors[term.kind]

    def _past(self, term: int, age: int) -> Array:
        if age < len(self._frames):
            return self._frames[-1 - age][term]
        first = self._frames[0][term]
        return first if self._robot.history_start == "first" else np.zeros_like(first)

    def _observe(self, sensors: dict[str, Array]) -> Array:
        robot = self._robot
        if "command" in sensors:
            sensors["command"] = np.clip(sensors["command"], *robot.command_clip)
        frame = []
        for term in robot.terms:
            scaled = np.clip(self._reading(term, sensors), *term.clip) * term.scale
            frame.append(np.clip(scaled, *term.scaled_clip))
        self._frames.append(frame)
        histories = [
            [self._past(number, age) for age in term.history]
            for number, term in enumerate(robot.terms)
        ]
        if robot.history_order == "frame":
            histories = [list(values) for values in zip(*histories, strict=True)]
        return np.concatenate([value for values in histories for value in values])

    def step(self, sensors: dict[str, Array]) -> Array:
        """The targets, in motor order."""
        action = self._robot.action
        output, self._state = self._policy.step(self._observe(sensors), self._state)
        self._last_action = np.clip(output.astype(float), *action.clip)
        targets = np.array(self._robot.default_position)
        offset = targets[action.joints] if action.offset is None else action.offset
        moved = self._last_action * action.scale + offset
        targets[action.joints] = np.clip(moved, *action.target_clip)
        return targets


def _draw_sensors(robot: Robot, steps: int) -> dict[str, Array]:
    generator = np.random.RandomState(0)  # Its numbers are the same in every NumPy.
    means = {"joint_position": robot.default_position, "orientation": [1, 0, 0, 0]}
    sensors = {}
    for port, width in robot.input_widths().items():
        noise = generator.standard_normal((steps, len(_SPREADS), width))
        values = noise * np.array(_SPREADS)[:, None] * _STDDEVS[port]
        values += np.array(means.get(port, 0))
        if port == "orientation":
            values /= np.linalg.norm(values, axis=-1, keepdims=True)
        sensors[port] = values.astype(np.float32)
    return sensors


def make_example(
    robot: Robot, policy: OnnxPolicy
) -> tuple[dict[str, Array], dict[str, Array]]:
    """The inputs and the outputs, as [steps, robots, ...] for each port."""
    steps = min(max(_STEPS, robot.oldest_age + 2), _MAX_STEPS)
    sensors = _draw_sensors(robot, steps)
    targets = np.empty((steps, len(_SPREADS), robot.joint_count))
    for row in range(len(_SPREADS)):
        episode = _Episode(robot, policy)
        for step in range(steps):
            readings = {port: x[step, row].astype(float) for port, x in sensors.items()}
            targets[step, row] = episode.step(readings)
    if not (np.abs(targets) <= np.finfo(np.float32).max).all():
        raise ConversionError(
            "its targets are NaN or infinite; check the description's scales, or if "
            "its training diverged, wrap an earlier checkpoint"
        )
    return sensors, {
        "joint_target": targets,
        "kp": np.broadcast_to(robot.kp, targets.shape),
        "kd": np.broadcast_to(robot.kd, targets.shape),
    }
