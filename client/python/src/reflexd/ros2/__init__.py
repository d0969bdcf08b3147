"""reflexd-ros2, a ROS 2 node that drives a robot's joints with a served policy.

Only `_node` and `_cli` use rclpy. The rules are in `_controller`, which is given the
time and so can be tested without ROS.
"""
