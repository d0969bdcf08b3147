"""Each vendor's file for a made-up robot, and its control loop as its own code has it.

A loop takes the file's values, a policy and one robot's sensors for each step. It
yields the targets, the stiffness and the damping in motor order.
"""

import collections
import math

import numpy as np

# No joint is in its own place, and the map is not its own inverse.
MAP = [2, 0, 3, 1]
NAMES = ["hip", "knee", "ankle", "toe"]
POSE, SCALES = [0.1, -0.8, 1.5, 0.3], [0.25, 0.5, -0.125, 1.0]
KP, KD = [10.0, 20.0, 30.0, 40.0], [1.0, 2.0, 3.0, 4.0]


def gravity(quaternion):
    """(0, 0, -1) in the base's frame, by rotating it with the inverse."""
    w, axis, down = quaternion[0], quaternion[1:], np.array([0, 0, -1])
    twice = 2 * np.cross(axis, down)
    return down - w * twice + np.cross(axis, twice)


def sine_and_cosine(cycles):
    return np.array([math.sin(math.tau * cycles), math.cos(math.tau * cycles)])


def scattered(values, motors, count):
    result = np.zeros(count)
    result[motors] = values
    return result


def rl_sar_base():
    return {"dt": 0.005, "decimation": 4, "num_of_dofs": 4, "joint_names": NAMES}


def rl_sar_config():
    return {
        "num_observations": 21,
        "observations": ["commands", "ang_vel", "gravity_vec"]
        + ["dof_pos", "dof_vel", "actions"],
        "observations_history": [],
        "clip_obs": 1.5,
        "clip_actions_lower": [-0.5, -0.4, -0.3, -9],
        "clip_actions_upper": [0.3, 0.4, 0.5, 9],
        "rl_kp": KP,
        "rl_kd": KD,
        "num_of_dofs": 4,
        "action_scale": SCALES,
        "wheel_indices": [],
        "lin_vel_scale": 2.0,
        "ang_vel_scale": 0.25,
        "dof_pos_scale": 0.9,
        "dof_vel_scale": 0.05,
        "commands_scale": [2.0, 1.0, 0.25],
        "default_dof_pos": POSE,
        "joint_mapping": MAP,
    }


def rl_sar(config, policy, steps):
    motors, actions = config["joint_mapping"], np.zeros(4)
    ids = config["observations_history"] or [0]
    buffer = collections.deque(maxlen=max(ids) + 1)
    for count, sensors in enumerate(steps, 1):
        terms = {
            "lin_vel": sensors["linear_velocity"] * config["lin_vel_scale"],
            "ang_vel": sensors["angular_velocity"] * config["ang_vel_scale"],
            "gravity_vec": gravity(sensors["orientation"]),
            "commands": sensors["command"] * config["commands_scale"],
            "dof_pos": (sensors["joint_position"][motors] - config["default_dof_pos"])
            * config["dof_pos_scale"],
            "dof_vel": sensors["joint_velocity"][motors] * config["dof_vel_scale"],
            "actions": actions,
            "g1_phase": sine_and_cosine(count * 0.02 / 0.8),
        }
        limit = config["clip_obs"]
        frame = [terms[name].clip(-limit, limit) for name in config["observations"]]
        buffer.extend([[0 * x for x in frame]] * (buffer.maxlen - len(buffer)))
        buffer.appendleft(frame)
        if config.get("observations_history_priority") == "term":
            parts = [buffer[i][term] for term in range(len(frame)) for i in ids]
        else:
            parts = [part for i in ids for part in buffer[i]]
        actions = policy(np.concatenate(parts))
        if config["clip_actions_lower"]:
            lower, upper = config["clip_actions_lower"], config["clip_actions_upper"]
            actions = actions.clip(lower, upper)
        targets = actions * config["action_scale"] + config["default_dof_pos"]
        yield [scattered(x, motors, 4) for x in (targets, KP, KD)]


def deploy_term(width, **changes):
    scale = np.linspace(-0.5, 2, width).tolist()
    return {"params": {}, "clip": None, "scale": scale, "history_length": 1} | changes


def deploy_terms(**changes):
    widths = {"base_ang_vel": 3, "projected_gravity": 3, "velocity_commands": 3}
    widths |= {"joint_pos_rel": 4, "joint_vel_rel": 4, "last_action": 4}
    return {name: deploy_term(width, **changes) for name, width in widths.items()}


def deploy_yaml():
    ranges = {"lin_vel_x": [-0.5, 1], "lin_vel_y": [0, 0], "ang_vel_z": [-0.3, 0.3]}
    action = {"clip": [[-1, 0.2], [-1, 0], [0, 1.45], [-9, 9]], "joint_names": [".*"]}
    action |= {"scale": SCALES, "offset": [0.2, -0.7, 1.4, 0.0], "joint_ids": None}
    return {
        "joint_ids_map": MAP,
        "step_dt": 0.02,
        "stiffness": KP,
        "damping": KD,
        "default_joint_pos": POSE,
        "commands": {"base_velocity": {"ranges": ranges | {"heading": None}}},
        "actions": {"JointPositionAction": action},
        "observations": deploy_terms(),
    }


def unitree_deploy(file, policy, steps, stops_clock=False):
    motors, last, phase = file["joint_ids_map"], np.zeros(4), 0.0
    group = file["observations"].get("obs", file["observations"])
    terms = {name: term for name, term in group.items() if isinstance(term, dict)}
    ranges = np.array(list(file["commands"]["base_velocity"]["ranges"].values())[:3])

    def value(name, sensors):
        nonlocal phase
        term, command = terms[name], sensors["command"].clip(*ranges.T)
        if name == "gait_phase":
            phase += file["step_dt"] / term["params"]["period"]
        stands = stops_clock and np.linalg.norm(command) < 0.1
        position = sensors["joint_position"][motors]
        x = {
            "base_ang_vel": sensors["angular_velocity"],
            "projected_gravity": gravity(sensors["orientation"]),
            "velocity_commands": command,
            "joint_pos": position,
            "joint_pos_rel": position - file["default_joint_pos"],
            "joint_vel_rel": sensors["joint_velocity"][motors],
            "last_action": last,
            "gait_phase": sine_and_cosine(phase) * (not stands),
        }[name][term["params"].get("asset_cfg", {}).get("joint_ids", slice(None))]
        clip = term["clip"] or (-np.inf, np.inf)
        if group.get("scale_first"):
            return np.clip(x * term["scale"], *clip)
        return np.clip(x, *clip) * term["scale"]

    buffers = {
        name: collections.deque([value(name, steps[0])] * length, length)
        for name, length in ((k, x["history_length"]) for k, x in terms.items())
    }
    action = file["actions"]["JointPositionAction"]
    for sensors in steps:
        for name, buffer in buffers.items():
            buffer.append(value(name, sensors))
        rows = buffers.values()
        if group.get("use_gym_history"):
            rows = zip(*rows, strict=True)
        last = policy(np.concatenate([x for row in rows for x in row]))
        targets = last * action["scale"] + action["offset"]
        targets = targets.clip(*np.transpose(action["clip"]))
        count = len(file["stiffness"])
        yield scattered(targets, motors, count), file["stiffness"], file["damping"]


def gym_real_yaml():
    return {
        "control_dt": 0.02,
        "msg_type": "hg",
        "imu_type": "pelvis",
        "leg_joint2motor_idx": [4, 0, 5, 2],
        "kps": KP,
        "kds": KD,
        "default_angles": POSE,
        "arm_waist_joint2motor_idx": [3, 1],
        "arm_waist_kps": [300, 100],
        "arm_waist_kds": [7, 8],
        "arm_waist_target": [0.4, -0.6],
        "ang_vel_scale": 0.25,
        "dof_pos_scale": 1.0,
        "dof_vel_scale": 0.05,
        "action_scale": 0.25,
        "cmd_scale": [2.0, 2.0, 0.25],
        "num_actions": 4,
        "num_obs": 23,
        "max_cmd": [0.8, 0.5, 1.57],
    }


def unitree_gym(file, policy, steps, period=0.8):
    legs, action = file["leg_joint2motor_idx"], np.zeros(4)
    motors = legs + file["arm_waist_joint2motor_idx"]
    for counter, sensors in enumerate(steps, 1):
        joystick = np.clip(sensors["command"] / file["max_cmd"], -1, 1)
        observation = [
            sensors["angular_velocity"] * file["ang_vel_scale"],
            gravity(sensors["orientation"]),
            joystick * file["cmd_scale"] * file["max_cmd"],
            sensors["joint_position"][legs] - file["default_angles"],
            sensors["joint_velocity"][legs] * file["dof_vel_scale"],
            action,
            sine_and_cosine(counter * file["control_dt"] % period / period),
        ]
        action = policy(np.concatenate(observation))
        targets = file["default_angles"] + action * file["action_scale"]
        pairs = (targets, "target"), (file["kps"], "kps"), (file["kds"], "kds")
        yield [
            scattered([*x, *file[f"arm_waist_{key}"]], motors, max(motors) + 1)
            for x, key in pairs
        ]


def mjlab_metadata():
    def listed(values):
        return ",".join(f"{value:.3f}" for value in values)

    return {
        "joint_names": ",".join(NAMES),
        "joint_stiffness": listed(KP),
        "joint_damping": listed(KD),
        "default_joint_pos": listed(POSE),
        "command_names": "twist",
        "observation_names": "base_lin_vel,joint_pos,actions,command",
        "action_scale": "0.5",
        "observation_terms_scale": "1.000;-2.000;0.000,0.500,1.000,2.000",
        "observation_terms_clip": "-0.300;0.200,-0.100;inf,-inf;inf,-inf;inf",
        "observation_terms_history_length": "3.000,0.000,2.000,0.000",
        "observation_terms_flatten_history_dim": "1.000,1.000,1.000,1.000",
    }


def mjlab(metadata, policy, steps):
    """For the terms, scales and clips of `mjlab_metadata`."""
    lengths = metadata["observation_terms_history_length"].split(",")
    buffers = [collections.deque(maxlen=max(int(float(x)), 1)) for x in lengths]
    actions = np.zeros(4)
    for sensors in steps:
        values = (
            sensors["linear_velocity"].clip(-0.3, 0.2) * [1, -2, 0],
            np.maximum(sensors["joint_position"] - POSE, -0.1) * 0.5,
            actions,
            sensors["command"] * 2,
        )
        for buffer, value in zip(buffers, values, strict=True):
            buffer.extend([value] * (1 if buffer else buffer.maxlen))
        if metadata["observation_terms_flatten_history_dim"].startswith("0"):
            observation = np.concatenate([np.array(x) for x in buffers], axis=-1)
        else:
            observation = np.concatenate([np.ravel(x) for x in buffers])
        actions = policy(observation)
        yield actions * 0.5 + POSE, KP, KD
