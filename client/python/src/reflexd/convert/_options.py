"""What the user says about a source."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from reflexd.convert._errors import ConversionError

Bound: TypeAlias = float | Sequence[float]
# By the input's name, which is empty for a module's only input.
Shapes: TypeAlias = Mapping[str, Sequence[int]]


@dataclasses.dataclass(frozen=True)
class Options:
    """The keywords of `convert`. One that is not given is None."""

    example_inputs: Any = None
    input_shape: Shapes | None = None
    state: Mapping[str, str] | None = None
    config: Path | None = None
    activation: str | None = None
    distribution: str | None = None
    normalizer: Path | None = None
    action_min: Bound | None = None
    action_max: Bound | None = None
    denoising_steps: int | None = None
    scheduler: str | None = None
    control_period: float | None = None  # Of a source that takes no robot.

    def allow(self, source: str, *names: str) -> None:
        """Refuses any other option, since ignoring it would mislead its user."""
        for name, value in vars(self).items():
            if value is not None and name not in names:
                raise ConversionError(
                    f"the option {name.replace('_', '-')} does not apply to {source}; "
                    "leave it out"
                )


@dataclasses.dataclass(frozen=True)
class RobotOptions:
    """The files that describe a robot, and what replaces or completes their values."""

    files: Sequence[str] = ()
    joint_names: Sequence[str] | None = None
    control_period: float | None = None
    gait_period: float | None = None
    gait_threshold: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not self.files and name != "files" and value is not None:
                raise ConversionError(
                    f"the option {name.replace('_', '-')} completes a robot's "
                    "description; name that with --robot, or leave the option out"
                )
