"""The command reflexd-ros2."""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

LAUNCH_FILE = Path(__file__).with_name("policy_launch.py")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="reflexd-ros2",
        description="A ROS 2 node that drives a robot's joints with a policy that "
        "Reflexd serves. It starts disabled.",
        epilog="example: reflexd-ros2 --ros-args -p model:=walk -r imu:=imu/data",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--launch-file", action="store_true", help="print the launch file's path"
    )
    parser.add_argument(
        "--ros-args",
        nargs=argparse.REMAINDER,
        help="parameters and remappings, as for any node",
    )
    return parser


def _fail(message: object) -> int:
    print(f"reflexd-ros2: {message}", file=sys.stderr)
    return 1


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    # argparse would not pass over the `--` with which ROS ends its arguments.
    own = words[: words.index("--ros-args")] if "--ros-args" in words else words
    if _parser().parse_args(own).launch_file:
        print(LAUNCH_FILE)
        return 0
    try:
        import rclpy
        from rclpy.signals import SignalHandlerOptions

        from reflexd.ros2._node import PolicyNode
    except ImportError as error:
        return _fail(
            f"{error}. Source your ROS 2 installation's setup.bash, and install "
            "reflexd for the Python that ROS uses."
        )

    # rclpy's own handlers would shut ROS down before the fallback is published.
    stops: list[int] = []
    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        signals.append(signal.SIGHUP)
    for number in signals:
        signal.signal(number, lambda caught, _: stops.append(caught))

    try:
        rclpy.init(
            args=["reflexd-ros2", *words],
            signal_handler_options=SignalHandlerOptions.NO,
        )
        node = PolicyNode()
    except (ValueError, OSError, RuntimeError) as error:
        return _fail(error)
    executor = rclpy.get_global_executor()
    executor.add_node(node)
    try:
        while not stops:
            executor.spin_once()  # The node's diagnostics timer bounds the wait.
    finally:
        node.close()
        rclpy.shutdown()
    return 0
