"""The node's parameters."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args, get_origin

_KINDS = {str: "text", bool: "true or false", int: "a whole number", float: "a number"}


@dataclass(frozen=True)
class Settings:
    """Each field is a ROS parameter, which docs/ros2.md describes.

    Any node may read another's parameters, so none of them holds a secret.
    """

    model: str = ""
    session: str = ""
    server: str = ""
    token_file: str = ""
    tls: bool = False
    tls_ca: str = ""
    tls_cert: str = ""
    tls_key: str = ""

    joints: tuple[str, ...] = ()
    imu_rpy: tuple[float, ...] = (0.0, 0.0, 0.0)
    base_frame: str = "base_link"
    odometry_twist_frame: str = "child"
    stamped_command: bool = False

    blend_time: float = 0.5
    sensor_timeout: float = 0.05
    command_timeout: float = 0.5
    step_timeout: float = 0.0
    max_missed_ticks: int = 5
    fallback: str = "damping"
    fallback_kd: float = 0.0

    def __post_init__(self) -> None:
        if not self.model:
            raise ValueError("name the model to run: --ros-args -p model:=NAME")
        for name in ("sensor_timeout", "command_timeout", "max_missed_ticks"):
            self._require(name, 0 < getattr(self, name) < math.inf, "above 0")
        for name in ("blend_time", "step_timeout", "fallback_kd"):
            self._require(name, 0 <= getattr(self, name) < math.inf, "0 or more")
        self._require(
            "fallback", self.fallback in ("damping", "hold"), "damping or hold"
        )
        self._require(
            "odometry_twist_frame",
            self.odometry_twist_frame in ("child", "world"),
            "child or world",
        )
        self._require(
            "imu_rpy",
            len(self.imu_rpy) == 3 and all(map(math.isfinite, self.imu_rpy)),
            "a roll, a pitch and a yaw in radians",
        )
        for joint in self.joints:
            if self.joints.count(joint) > 1:
                raise ValueError(f"the parameter joints names {joint!r} twice")

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(
                f"the parameter {name} must be {expected}, not {getattr(self, name)!r}"
            )


def _is_of(kind: type, value: object) -> bool:
    # ROS tells 1 from 1.0, and people do not.
    return type(value) is kind or (kind is float and type(value) is int)


def settings_from(parameters: Mapping[str, Any]) -> Settings:
    """Checks the parameters that are settings, and passes over the others."""
    values: dict[str, Any] = {}
    for field in dataclasses.fields(Settings):
        if (value := parameters.get(field.name)) is None:
            continue
        kind: Any = field.type
        if get_origin(kind) is tuple:
            kind = get_args(kind)[0]
            is_list = not isinstance(value, str | int | float)
            fits = is_list and all(_is_of(kind, element) for element in value)
            expected = f"a list, each element {_KINDS[kind]}"
        else:
            is_list, fits, expected = False, _is_of(kind, value), _KINDS[kind]
        if not fits:
            raise ValueError(
                f"the parameter {field.name} must be {expected}, not {value!r}"
            )
        values[field.name] = tuple(value) if is_list else value
    return Settings(**values)
