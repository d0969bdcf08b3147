"""Starts reflexd-ros2: ros2 launch "$(reflexd-ros2 --launch-file)" model:=walk"""

from launch import LaunchContext, LaunchDescription
from launch.actions import DeclareLaunchArgument, OpaqueFunction
from launch_ros.actions import Node

TOPICS = ("joint_states", "imu", "odom", "cmd_vel", "joint_targets", "joint_gains")
PARAMETERS = {
    "model": "The model's name on the server",
    "server": "HOST:PORT or unix:PATH",
    "session": "This robot's name on the server",
}
ARGUMENTS = {
    **PARAMETERS,
    "params_file": "A YAML file with any of the node's parameters",
    "use_sim_time": "true to follow /clock",
    "namespace": "The node's namespace",
    **{topic: f"The topic to use for {topic}" for topic in TOPICS},
}


def _node(context: LaunchContext) -> list[Node]:
    # An argument that is left out must not override the file.
    values = context.launch_configurations
    given = {name: values[name] for name in ARGUMENTS if values[name]}
    parameters = [given["params_file"]] if "params_file" in given else []
    overrides = {name: given[name] for name in PARAMETERS if name in given}
    if "use_sim_time" in given:
        overrides["use_sim_time"] = given["use_sim_time"].lower() in ("true", "1")
    # pip installs the program, so it is on PATH and in no ROS package.
    node = Node(
        executable="reflexd-ros2",
        namespace=given.get("namespace"),
        parameters=[*parameters, overrides] if overrides else parameters,
        remappings=[(topic, given[topic]) for topic in TOPICS if topic in given],
        output="screen",
    )
    return [node]


def generate_launch_description() -> LaunchDescription:
    arguments = [
        DeclareLaunchArgument(name, default_value="", description=description)
        for name, description in ARGUMENTS.items()
    ]
    return LaunchDescription([*arguments, OpaqueFunction(function=_node)])
