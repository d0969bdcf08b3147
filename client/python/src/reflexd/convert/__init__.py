"""Turns a PyTorch policy or a trainer's checkpoint into ONNX that checks itself.

A reader makes a `Policy` of the source (`_modules`, `_torchscript`, `_pt2`, `_rsl_rl`,
`_rl_games`, `_sb3`). `_pipeline` then treats all policies alike: it runs one for an
example, records a step as a pure program, and exports that. `lerobot` exports LeRobot's
folders, whose steps need no recording. `robot` wraps a policy in a robot's description.
Importing this package does not import PyTorch, nor does wrapping an ONNX policy.
"""

import importlib.util
import logging
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reflexd._endpoint import FilePath
from reflexd.convert._errors import ConversionError
from reflexd.convert._kinds import is_lerobot, is_onnx
from reflexd.convert._options import Bound, Options, RobotOptions, Shapes

if TYPE_CHECKING:
    from reflexd.convert._annotations import Converted

__all__ = ["ConversionError", "convert"]

_LOGGER = logging.getLogger("reflexd.convert")
_EXTRAS = {
    "convert": ("torch", "onnx", "yaml"),
    # LeRobot itself is looked for later, so that a broken folder is refused without it.
    "lerobot": ("torch", "onnx", "yaml"),
    "robot": ("onnx", "yaml"),
}


def convert(
    source: Any,
    output: FilePath | None = None,
    *,
    example_inputs: Any = None,
    input_shape: Shapes | Sequence[int] | int | None = None,
    state: Mapping[str, str] | None = None,
    config: FilePath | None = None,
    activation: str | None = None,
    distribution: str | None = None,
    normalizer: FilePath | None = None,
    action_min: Bound | None = None,
    action_max: Bound | None = None,
    denoising_steps: int | None = None,
    scheduler: str | None = None,
    robot: FilePath | Sequence[FilePath] | None = None,
    joint_names: Sequence[str] | None = None,
    control_period: float | None = None,
    gait_period: float | None = None,
    gait_threshold: float | None = None,
) -> bytes:
    """Returns a policy as an ONNX file to upload. It needs `reflexd[convert]`.

    What was decided goes to the logger "reflexd.convert", and what had to be assumed
    goes there as a warning. The same source always gives the same bytes.

    Args:
        source: A `torch.nn.Module`, or the path of TorchScript, a `.pt2`, or a
            checkpoint of rsl_rl, rl_games or Stable-Baselines3, or the folder of a
            LeRobot policy, which needs `reflexd[lerobot]`. With `robot`, also the path
            of an ONNX policy.
        output: Where to write the file too. A failure leaves that path as it was.
        example_inputs: What a module takes: a tensor, a tuple or a mapping of them.
        input_shape: One robot's input, or each input's by name, if it cannot be
            inferred.
        state: For a module that returns its state, the output that feeds each input.
        config: The run's YAML or JSON file, if it is not beside the checkpoint.
        activation: The hidden layers' function, if no configuration gives it.
        distribution: What an rsl_rl actor's last layer describes, likewise.
        normalizer: Stable-Baselines3's saved `VecNormalize`, or "none".
        action_min: The environment's lower bound, for all actions or for each.
        action_max: Its upper bound.
        denoising_steps: Those of a Diffusion Policy, in place of the checkpoint's.
        scheduler: Its sampler, "ddpm" or "ddim", likewise.
        robot: The robot's description, as one file or several, or "embedded" for an
            ONNX policy's own metadata. The model then takes sensors and gives joint
            targets.
        joint_names: The joints' names in motor order, in place of the description's.
        control_period: The seconds between two steps, likewise. For a LeRobot policy,
            those between two frames of its dataset.
        gait_period: The seconds in a cycle of the gait clock, likewise.
        gait_threshold: The size of command below which that clock reads zero.

    Raises:
        ConversionError: The source cannot be converted. The message says what to do.
    """
    if isinstance(input_shape, int):
        input_shape = [input_shape]
    if isinstance(input_shape, Sequence):
        input_shape = {"": input_shape}
    is_path = isinstance(source, str | os.PathLike)
    is_folder = is_path and is_lerobot(Path(source))
    options = Options(
        example_inputs=example_inputs,
        input_shape=input_shape,
        state=state,
        config=None if config is None else Path(config),
        activation=activation,
        distribution=distribution,
        normalizer=None if normalizer is None else Path(normalizer),
        action_min=action_min,
        action_max=action_max,
        denoising_steps=denoising_steps,
        scheduler=scheduler,
        control_period=control_period if is_folder else None,
    )
    files = [robot] if isinstance(robot, str | os.PathLike) else robot or []
    robot_options = RobotOptions(
        files=[os.fspath(file) for file in files],
        joint_names=joint_names,
        control_period=None if is_folder else control_period,
        gait_period=gait_period,
        gait_threshold=gait_threshold,
    )
    try:
        if is_path and output is not None and _would_replace(Path(source), output):
            raise ConversionError("the output would replace it; name another file")
        if output is not None and any(_is_same_file(file, output) for file in files):
            raise ConversionError(
                "the output would replace the robot's description; name another file"
            )
        converted = _run(Path(source) if is_path else source, options, robot_options)
        converted.report(_LOGGER)
        data = converted.finish()
    except ConversionError as error:
        if is_path:
            error.args = (f"{os.fspath(source)!r}: {error}",)
        raise
    if output is not None:
        _write(data, Path(output))
    return data


def _run(source: object, options: Options, robot: RobotOptions) -> "Converted":
    if robot.files and isinstance(source, Path) and is_onnx(source):
        check_extra_is_installed("robot")
        from reflexd.convert.robot import wrap_onnx

        return wrap_onnx(source, options, robot)
    is_folder = isinstance(source, Path) and is_lerobot(source)
    if is_folder and robot.files:
        raise ConversionError(
            "the option robot does not apply to a LeRobot policy; leave it out"
        )
    check_extra_is_installed("lerobot" if is_folder else "convert")
    from reflexd.convert.robot import read_robot, wrap

    # A mistake in the description is refused before PyTorch takes seconds to load.
    translation = read_robot(robot, {}) if robot.files else None
    from reflexd.convert._pipeline import run

    converted = run(source, options)
    return converted if translation is None else wrap(converted, translation)


def _is_same_file(a: FilePath, b: FilePath) -> bool:
    return os.path.exists(a) and os.path.exists(b) and os.path.samefile(a, b)


def _would_replace(source: Path, output: FilePath) -> bool:
    parts = [source]
    if is_lerobot(source):
        for folder in (source, source / "pretrained_model"):
            parts += [*folder.glob("*.json"), *folder.glob("*.safetensors")]
    return any(_is_same_file(part, output) for part in parts)


def check_extra_is_installed(extra: str) -> None:
    for package in _EXTRAS[extra]:
        if importlib.util.find_spec(package) is None:
            raise ConversionError(
                f"converting needs the package {package!r}; run `pip install "
                f"'reflexd[{extra}]'` here, or run reflexd-convert where that is "
                "installed and bring the ONNX file"
            )


def _write(data: bytes, path: Path) -> None:
    if path.exists() and not path.is_file():  # Such as a pipe.
        path.write_bytes(data)
        return
    target = path.resolve()
    with tempfile.TemporaryDirectory(prefix=".reflexd-", dir=target.parent) as folder:
        partial = Path(folder, target.name)
        partial.write_bytes(data)
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
