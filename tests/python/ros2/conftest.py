"""These tests need rclpy, so test_ros2.py runs them in an environment with it."""

import importlib.util
import os

import pytest

HAS_ROS = importlib.util.find_spec("rclpy") is not None
collect_ignore_glob = [] if HAS_ROS else ["test_*.py"]


@pytest.fixture(scope="session", autouse=True)
def _ros_on_loopback(tmp_path_factory):
    import rclpy
    from rclpy.signals import SignalHandlerOptions

    # A developer's own settings could lead the tests' targets to a real robot.
    for name in list(os.environ):
        if name.startswith(("ROS_", "RMW_", "FASTDDS_", "FASTRTPS_", "CYCLONEDDS_")):
            del os.environ[name]
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    os.environ["ROS_LOG_DIR"] = str(tmp_path_factory.mktemp("ros-log"))
    rclpy.init(args=[], signal_handler_options=SignalHandlerOptions.NO)
    yield
    rclpy.shutdown()
