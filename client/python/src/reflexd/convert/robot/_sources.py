"""Tells the vendors' files apart by their keys, and applies the user's options."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from reflexd.convert._data_files import read_data_file, yaml_document
from reflexd.convert._errors import ConversionError
from reflexd.convert._options import RobotOptions
from reflexd.convert.robot import (
    _format,
    _mjlab,
    _rl_sar,
    _unitree_deploy,
    _unitree_gym,
)
from reflexd.convert.robot._description import Robot, Translation
from reflexd.convert.robot._fields import Field

_EMBEDDED = "embedded"


def _load(name: str) -> Field:
    try:
        file = Field(read_data_file(Path(name), yaml_document))
        file.mapping()
    except ConversionError as error:
        raise ConversionError(
            f"the description {name!r} cannot be read ({error}); mend it, or name "
            "another with --robot"
        ) from None
    return file


def _translate(files: Sequence[Field], metadata: Mapping[str, str]) -> Translation:
    if not files:
        return _mjlab.read(metadata)
    if all(map(_rl_sar.recognizes, files)):
        return _rl_sar.read(files)
    if len(files) > 1:
        raise ConversionError(
            "only rl_sar's base.yaml and config.yaml go together; give --robot once"
        )
    (file,) = files
    if file[_format.VERSION_KEY]:
        return _format.read(file)
    if _unitree_deploy.recognizes(file):
        return _unitree_deploy.read(file, from_mjlab=_mjlab.recognizes(metadata))
    if _unitree_gym.recognizes(file):
        return _unitree_gym.read(file)
    raise ConversionError(
        "it is not rl_sar's base.yaml or config.yaml, Unitree's deploy.yaml or a file "
        "of unitree_rl_gym; for another vendor, write a description of Reflexd's own, "
        f"which starts with `{_format.VERSION_KEY}: 1`"
    )


def _rename(robot: Robot, option: Field) -> None:
    names = option.names(robot.joint_count)
    for name, old in zip(names, robot.joint_names or names, strict=True):
        if name != old and name in (robot.joint_names or ()):
            option.refuse(
                f"has {name!r} where the description has {old!r}; it renames joints "
                "and does not reorder them, which a session's `joints` does"
            )
    robot.joint_names = names


def _apply(options: RobotOptions, robot: Robot) -> None:
    if names := Field(options.joint_names, "--joint-names"):
        _rename(robot, names)
    if control_period := Field(options.control_period, "--control-period"):
        robot.control_period = control_period.seconds()
    period = Field(options.gait_period, "--gait-period")
    threshold = Field(options.gait_threshold, "--gait-threshold")
    if robot.gait is None:
        if given := period or threshold:
            given.refuse("does not apply to a policy with no gait clock; leave it out")
        return
    if period:
        robot.gait.period = period.seconds()
    if threshold:
        robot.gait.threshold = threshold.non_negative()


def read_robot(options: RobotOptions, metadata: Mapping[str, str]) -> Translation:
    """`metadata` is the policy's own, if it is an ONNX file."""
    names = list(options.files)
    if _EMBEDDED in names and len(names) > 1:
        raise ConversionError(f"--robot {_EMBEDDED} takes no file too; give only one")
    files = [_load(name) for name in names if name != _EMBEDDED]
    try:
        translation = _translate(files, metadata)
        _apply(options, translation.robot)
        # Whatever a vendor's file says, the model holds a text that gives it again.
        text = _format.to_text(translation.robot)
        translation.robot = _format.read(Field(yaml_document(text))).robot
    except ConversionError as error:
        raise ConversionError(
            f"the description {' with '.join(map(repr, names))}: {error}"
        ) from None
    for option, fact in translation.constants.items():
        if getattr(options, option) is None:
            translation.assumptions.append(
                f"{fact}, as the vendor's code has it. "
                f"--{option.replace('_', '-')} sets another value."
            )
    return translation
