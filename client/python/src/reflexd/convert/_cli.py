"""The command reflexd-convert."""

import argparse
import logging
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reflexd.convert import ConversionError, check_extra_is_installed, convert
from reflexd.convert._options import RobotOptions


def _bound(text: str) -> list[float]:
    try:
        return [float(word) for word in re.split("[/,]", text)]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number, or numbers separated by /"
        ) from None


def _shape(text: str) -> tuple[str, list[int]]:
    name, _, lengths = text.rpartition("=")
    if not re.fullmatch(r"[1-9]\d*([,x][1-9]\d*)*", lengths):
        raise argparse.ArgumentTypeError(f"{text!r} is not like 48 or image=3,64,64")
    return name, [int(word) for word in re.split("[,x]", lengths)]


def _pair(text: str) -> tuple[str, str]:
    port, _, output = text.partition("=")
    if not port or not output:
        raise argparse.ArgumentTypeError(f"{text!r} is not like hidden=output_1")
    return port, output


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="reflexd-convert",
        description="Turns TorchScript, a .pt2, or a checkpoint of rsl_rl, rl_games, "
        "Stable-Baselines3 or LeRobot into an ONNX file that Reflexd checks at each "
        "upload. With --robot, that file takes sensors and gives joint targets.",
        allow_abbrev=False,
    )
    # Otherwise argparse takes a bound such as -1/-2 for an option.
    parser._negative_number_matcher = re.compile(r"-\.?\d")
    add = parser.add_argument
    add("source", metavar="FILE", help="the policy, checkpoint or LeRobot folder")
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("-o", "--output", metavar="FILE", help="the ONNX file to write")
    add(
        "--print-robot",
        action="store_true",
        help="print the robot's description: that of --robot, or the one in FILE",
    )
    add = parser.add_argument_group("TorchScript, .pt2 and ONNX").add_argument
    add(
        "--input-shape",
        metavar="[NAME=]SHAPE",
        type=_shape,
        action="append",
        help="one robot's input, such as 48 or image=3,64,64, if TorchScript's is open",
    )
    add(
        "--state",
        metavar="IN=OUT",
        type=_pair,
        action="append",
        help="an input, and the output that is its value at the next step",
    )
    add = parser.add_argument_group("a trainer's checkpoint").add_argument
    add("--config", metavar="FILE", help="the run's YAML or JSON, if it lies elsewhere")
    add("--activation", metavar="NAME", help="of the hidden layers, such as elu")
    add(
        "--distribution",
        metavar="NAME",
        help="of an rsl_rl actor that has no fixed noise: gaussian, beta or none",
    )
    add("--normalizer", metavar="FILE", help="a saved VecNormalize, or none")
    for end, word in (("min", "lower"), ("max", "upper")):
        add(
            f"--action-{end}",
            metavar="X",
            type=_bound,
            help=f"the environment's {word} bound: one number, or X/Y/... for each",
        )
    add = parser.add_argument_group("LeRobot's Diffusion Policy").add_argument
    add("--denoising-steps", metavar="N", type=int, help="in place of the checkpoint's")
    add("--scheduler", metavar="NAME", help="ddpm or ddim, likewise")
    add = parser.add_argument_group("the robot").add_argument
    add(
        "--robot",
        metavar="FILE",
        action="append",
        help="its description, or embedded for an ONNX policy's own; rl_sar has two",
    )
    add(
        "--joint-names",
        metavar="A,B,...",
        type=lambda text: [name.strip() for name in text.split(",")],
        help="in motor order",
    )
    add("--control-period", metavar="SECONDS", type=float, help="between two steps")
    add("--gait-period", metavar="SECONDS", type=float, help="of the gait clock")
    add(
        "--gait-threshold",
        metavar="X",
        type=float,
        help="the size of command below which the gait clock reads zero",
    )
    return parser


def _robot_text(source: str, robot: list[str] | None, **options: Any) -> str:
    check_extra_is_installed("robot")
    from reflexd.convert.robot import robot_text

    names = ("joint_names", "control_period", "gait_period", "gait_threshold")
    given = RobotOptions(robot or [], *(options[name] for name in names))
    return robot_text(Path(source), given)


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    for name in ("input_shape", "state"):
        options[name] = options[name] and dict(options[name])
    logger = logging.getLogger("reflexd.convert")
    printer, level = logging.StreamHandler(sys.stdout), logger.level
    logger.addHandler(printer)
    logger.setLevel(logging.INFO)
    # LeRobot gives the root logger a handler, which would print each line again.
    propagated, logger.propagate = logger.propagate, False
    try:
        if options.pop("print_robot"):
            print(_robot_text(**options), end="")
            return 0
        convert(**options)
    except ConversionError as error:
        print(f"reflexd-convert: {error}", file=sys.stderr)
        return 1
    except OSError as error:
        print(
            f"reflexd-convert: cannot write {options['output']!r}: {error.strerror}",
            file=sys.stderr,
        )
        return 1
    finally:
        logger.removeHandler(printer)
        logger.setLevel(level)
        logger.propagate = propagated
    print(f"Wrote {options['output']}.")
    return 0
