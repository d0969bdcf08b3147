"""Converts LeRobot's ACT and Diffusion Policy, through LeRobot's own classes.

`_folder` checks the files, and `_checkpoint` loads the policy and its processors from
them. `_act` and `_diffusion` arrange LeRobot's modules as a `Network` that can be
exported, and `_reference` has LeRobot itself make the example that this must match.
"""

import math
from pathlib import Path

from reflexd.convert._annotations import Converted
from reflexd.convert._errors import ConversionError, brief
from reflexd.convert._options import Options
from reflexd.convert.lerobot._folder import Folder, read_folder

__all__ = ["convert_folder"]


def _converted(folder: Folder, options: Options) -> Converted:
    # LeRobot takes seconds to import, so the folder was checked without it.
    from reflexd.convert.lerobot import _act, _checkpoint, _diffusion, _reference

    checkpoint = _checkpoint.load(folder)
    network = (_act.Act if folder.type == "act" else _diffusion.Diffusion)(checkpoint)
    example = _reference.checked_example(checkpoint, network)
    model = network.to_onnx(example)
    entries = {"action": "action", **network.entries}
    if options.control_period is not None:
        entries["control_period"] = repr(float(options.control_period))
    notices = [
        *(["Cameras are RGB, [height, width, 3]."] if checkpoint.cameras else []),
        *network.notices,
        "The example comes from running LeRobot's own policy and processors.",
    ]
    return Converted(model, folder.source, checkpoint.assumptions, notices, entries)


def convert_folder(path: Path, options: Options) -> Converted:
    folder = read_folder(path, options)
    period = options.control_period
    if period is not None and not 0 < period < math.inf:
        raise ConversionError("the control period must be a number of seconds above 0")
    try:
        return _converted(folder, options)
    except ConversionError:
        raise
    except ImportError as error:
        raise ConversionError(
            f"converting it needs LeRobot 0.7 ({brief(error)}); run `pip install "
            "'reflexd[lerobot]'` with Python 3.12 or later"
        ) from error
    except Exception as error:
        raise ConversionError(
            f"LeRobot cannot run it ({brief(error)}); check that its files belong "
            "together, and that the installed LeRobot is no older than the one that "
            "saved them"
        ) from error
