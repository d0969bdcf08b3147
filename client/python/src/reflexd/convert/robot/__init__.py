"""Wraps a policy in its robot's description: sensors go in, joint targets come out.

`_sources` hands each vendor's file to its reader (`_rl_sar`, `_unitree_deploy`,
`_unitree_gym`, `_mjlab`), which translates it into a `Robot`. `_format` reads and
writes that as text. `_graph` builds the ONNX nodes around the policy from a `Robot`
alone, and `_reference` computes the same in plain NumPy for the example. Nothing here
needs PyTorch.
"""

from pathlib import Path

from reflexd.convert._annotations import PREFIX, Converted, metadata_of
from reflexd.convert._errors import ConversionError
from reflexd.convert._kinds import is_onnx
from reflexd.convert._options import Options, RobotOptions
from reflexd.convert.robot._format import to_text
from reflexd.convert.robot._onnx_policy import load_onnx
from reflexd.convert.robot._sources import read_robot
from reflexd.convert.robot._wrap import wrap

__all__ = ["read_robot", "robot_text", "wrap", "wrap_onnx"]

_STORED = PREFIX + "robot"


def wrap_onnx(path: Path, options: Options, robot: RobotOptions) -> Converted:
    options.allow("an ONNX policy", "state")
    model = load_onnx(path)
    metadata = metadata_of(model)
    if _STORED in metadata:
        raise ConversionError(
            "it is wrapped in a robot's description already; wrap the original policy"
        )
    policy = Converted(model, metadata.get(PREFIX + "source", "ONNX"), [], [], {})
    return wrap(policy, read_robot(robot, metadata), options.state)


def robot_text(path: Path, robot: RobotOptions) -> str:
    """The description that would wrap the policy, or the one that already does."""
    metadata = metadata_of(load_onnx(path)) if is_onnx(path) else {}
    if robot.files:
        return to_text(read_robot(robot, metadata).robot)
    if _STORED not in metadata:
        raise ConversionError(
            f"{str(path)!r} is not a model that --robot has wrapped; name the robot's "
            "description with --robot"
        )
    return metadata[_STORED]
