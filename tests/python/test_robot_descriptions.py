"""ONNX policies in each vendor's description, through a server and without PyTorch."""

import functools
import itertools
import json
import logging
import math
import sys

import numpy as np
import onnx
import pytest
import yaml

import reflexd
import robot_vendors as vendors
from converter import convert_arguments
from harness import PATIENCE, ROOT, reflexctl, run
from manual_pages import blocks
from onnx_text import model_of, runtime_of
from reflexd.convert._cli import main
from reflexd.convert.robot._onnx_policy import OnnxPolicy
from robot_support import assert_case_matches, assert_refused, load_case, served_outputs

STEPS, ROBOTS = 14, 2
# A bare cell has no output but its state, so it is no policy.
EXPORTS = sorted(
    x for x in ROOT.glob("tests/data/onnx/states/*.onnx") if "bare" not in x.stem
)
_numbers = itertools.count()


def uploaded(client, file):
    name = f"m{next(_numbers)}"
    client.models.upload(name, file)
    return name


def write_policy(folder, graph, metadata=None, opset=17):
    model = onnx.load_from_string(model_of(graph, opset))
    onnx.helper.set_model_props(model, metadata or {})
    onnx.save(model, folder / "policy.onnx")
    return folder / "policy.onnx"


def dense(width, actions=4):
    """Every value of the observation moves every action."""
    return f"""(float[batch, {width}] obs) => (float[batch, {actions}] actions) {{
        sums = MatMul(obs, w({width}, {actions}))
        actions = Tanh(sums) }}"""


def write_yaml(folder, values, name="robot.yaml"):
    text = values if isinstance(values, str) else yaml.dump(values, sort_keys=False)
    (folder / name).write_text(text)
    return folder / name


def rl_sar_files(folder, config, base=None):
    return [
        write_yaml(folder, {"bot": base or vendors.rl_sar_base()}, "base.yaml"),
        write_yaml(folder, {"bot/walk": config}, "config.yaml"),
    ]


def draw_sensors(joints, steps=STEPS):
    generator = np.random.default_rng(3)
    widths = {"joint_position": joints, "joint_velocity": joints, "orientation": 4}
    widths |= {"angular_velocity": 3, "linear_velocity": 3, "command": 3}
    sensors = {k: generator.normal(size=(steps, ROBOTS, n)) for k, n in widths.items()}
    sensors["orientation"] /= np.linalg.norm(sensors["orientation"], axis=2)[..., None]
    sensors["command"][1::3] *= [0.02, 1, 0.02]  # The robot is told to stand.
    return sensors


def runner(policy, states=None):
    """One episode of the policy in ONNX Runtime. `states` is {input: output}."""
    runtime = runtime_of(policy.read_bytes())
    shapes = {
        x.name: [n if type(n) is int else 1 for n in x.shape]
        for x in runtime.get_inputs()
    }
    feed = {name: np.zeros(shapes[name], np.float32) for name in states or {}}

    def step(observation):
        feed["obs"] = observation.astype(np.float32).reshape(shapes["obs"])
        action, *after = runtime.run(["actions", *(states or {}).values()], feed)
        feed.update(zip(states or {}, after, strict=True))
        return action.ravel().astype(float)

    return step


def assert_follows(client, loop, policy, joints=4, states=None, **options):
    """`loop(policy, steps)` is the vendor's. Returns the served model's ModelInfo."""
    name = uploaded(client, reflexd.convert(policy, **options))
    info, sensors = client.models.get(name), draw_sensors(joints)
    served = served_outputs(
        client, name, {x.name: sensors[x.name] for x in info.inputs}
    )
    for robot in range(ROBOTS):
        steps = [
            {k: x[step, robot] for k, x in sensors.items()} for step in range(STEPS)
        ]
        expected = np.array(list(loop(runner(policy, states), steps)))
        assert len(np.unique(expected[:, 0])) > STEPS, "a constant would pass"
        for number, port in enumerate(("joint_target", "kp", "kd")):
            np.testing.assert_allclose(
                served[port][:, robot], expected[:, number], atol=2e-5
            )
    return info


@pytest.mark.parametrize("name", ["mjlab_anymal_embedded", "unitree_mjlab_g1"])
def test_a_case_matches_at_every_step(name, client, tmp_path, capsys):
    assert_case_matches(name, client, tmp_path, capsys)


def test_wrapping_onnx_imports_no_pytorch(tmp_path):
    arguments = [
        *convert_arguments("unitree_mjlab_g1"),
        "-o",
        str(tmp_path / "g1.onnx"),
    ]
    script = "import sys; sys.modules['torch'] = sys.modules['onnxruntime'] = None\n"
    script += f"from reflexd.convert._cli import main; sys.exit(main({arguments}))"
    assert "joint_target [29]" in run(sys.executable, "-c", script).stdout
    onnx.checker.check_model(tmp_path / "g1.onnx", full_check=True)
    again = reflexd.convert(arguments[0], robot=arguments[2])
    assert again == (tmp_path / "g1.onnx").read_bytes()


@pytest.mark.parametrize(
    "changes, width",
    [
        ({}, 21),
        ({"clip_actions_lower": [], "clip_actions_upper": []}, 21),
        ({"observations_history": [3, 2, 1, 0]}, 84),
        (
            {
                "observations_history": [0, 5, 2],
                "observations_history_priority": "term",
            },
            63,
        ),
        (
            {"observations": ["g1_phase", "lin_vel", "dof_pos"], "num_observations": 9},
            9,
        ),
    ],
)
def test_rl_sar(changes, width, client, tmp_path):
    config = vendors.rl_sar_config() | changes
    loop = functools.partial(vendors.rl_sar, config)
    files = rl_sar_files(tmp_path, config)[::-1]  # Their order does not matter.
    info = assert_follows(
        client, loop, write_policy(tmp_path, dense(width)), robot=files
    )
    assert info.metadata["reflexd.control_period"] == "0.02"
    for port in "joint_position", "joint_target", "kp", "kd":
        assert json.loads(info.metadata[f"reflexd.elements.{port}"]) == vendors.NAMES
    # The description's own offsets and scales are no statistics to update.
    assert "standardize" not in [layer.type for layer in info.layers]


def test_rl_sar_with_a_policy_for_some_joints(client, tmp_path):
    config = vendors.rl_sar_config()
    base = vendors.rl_sar_base() | {"num_of_dofs": 6}
    base["joint_names"] = ["waist", *vendors.NAMES, "neck"]
    files = rl_sar_files(tmp_path, config | {"joint_mapping": [3, 1, 4, 2]}, base)
    loop = functools.partial(vendors.rl_sar, config)
    info = assert_follows(client, loop, write_policy(tmp_path, dense(21)), robot=files)
    assert json.loads(info.metadata["reflexd.elements.kp"]) == vendors.NAMES


def test_the_map_of_an_older_rl_sar_is_not_passed_over(tmp_path):
    config = vendors.rl_sar_config()
    config["state_mapping"] = config.pop("joint_mapping")
    base = vendors.rl_sar_base() | {"joint_mapping": [0, 1, 2, 3]}
    policy, files = (
        write_policy(tmp_path, dense(21)),
        rl_sar_files(tmp_path, config, base),
    )
    assert_refused("state_mapping.*give it a joint_mapping", policy, robot=files)


SOME_JOINTS = {"params": {"asset_cfg": {"joint_ids": [3, 0]}}}
CLOCK = {"gait_phase": vendors.deploy_term(2, params={"period": 0.15})}
DEPLOYED = {
    "clip_then_scale": (vendors.deploy_terms(clip=[-0.4, 0.7]), 21),
    "scale_first": ({"scale_first": True} | vendors.deploy_terms(clip=[-0.4, 0.7]), 21),
    "history": (vendors.deploy_terms(history_length=3), 63),
    "history_of_one_term": (
        vendors.deploy_terms()
        | {"last_action": vendors.deploy_term(4, history_length=4)},
        33,
    ),
    "gym_history": (
        {"obs": {"use_gym_history": True} | vendors.deploy_terms(history_length=3)},
        63,
    ),
    "some_joints": (
        {
            "joint_pos": vendors.deploy_term(4),
            "joint_pos_rel": vendors.deploy_term(2, **SOME_JOINTS),
            "joint_vel_rel": vendors.deploy_term(2, **SOME_JOINTS),
        },
        8,
    ),
    "gait_phase": (vendors.deploy_terms() | CLOCK, 23),
}


@pytest.mark.parametrize("name", DEPLOYED)
def test_unitrees_deploy_yaml(name, client, tmp_path):
    observations, width = DEPLOYED[name]
    file = vendors.deploy_yaml() | {"observations": observations}
    loop = functools.partial(vendors.unitree_deploy, file)
    policy = write_policy(tmp_path, dense(width))
    info = assert_follows(client, loop, policy, robot=write_yaml(tmp_path, file))
    assert "reflexd.elements.joint_target" not in info.metadata


def test_the_clock_of_unitree_rl_mjlab_stops_with_the_command(client, tmp_path):
    file = vendors.deploy_yaml()
    file["observations"] |= CLOCK
    robot = write_yaml(tmp_path, file)
    stops = functools.partial(vendors.unitree_deploy, file, stops_clock=True)
    runs = functools.partial(vendors.unitree_deploy, file)
    policy = write_policy(tmp_path, dense(23), vendors.mjlab_metadata())
    assert_follows(client, stops, policy, robot=robot)
    assert_follows(client, runs, policy, robot=robot, gait_threshold=0)
    policy = write_policy(tmp_path, dense(23))
    assert_follows(client, stops, policy, robot=robot, gait_threshold=0.1)
    notices = assert_follows(client, runs, policy, robot=robot).notices
    assert any("unitree_rl_mjlab's needs --gait-threshold 0.1" in x for x in notices)


def test_a_deploy_yaml_with_empty_places_on_the_motor_bus(client, tmp_path):
    file = vendors.deploy_yaml() | {"joint_ids_map": [5, 0, 3, 1]}
    file |= {"stiffness": [1, 2, 0, 4, 0, 6], "damping": [6, 5, 0, 3, 0, 1]}
    loop = functools.partial(vendors.unitree_deploy, file)
    policy = write_policy(tmp_path, dense(21))
    assert_follows(client, loop, policy, joints=6, robot=write_yaml(tmp_path, file))


@pytest.mark.parametrize("empty", [{13, 14, 20, 21}, {14, 20, 21}], ids=["g1", "r1"])
def test_a_deploy_yaml_with_no_gains_for_its_empty_places(empty, client, tmp_path):
    places = sorted(set(range(27)) - empty)
    count = len(places)
    order = np.random.default_rng(0).permutation(count)
    gains = list(range(1, count + 1))
    file = vendors.deploy_yaml() | {
        "joint_ids_map": [places[joint] for joint in order],
        "stiffness": gains,
        "damping": gains[::-1],
        "default_joint_pos": [0] * count,
        "actions": {"JointPositionAction": {"scale": 1, "offset": 0}},
        "observations": {"joint_pos_rel": {"params": {}}},
    }

    def loop(policy, steps):
        for sensors in steps:
            targets = policy(sensors["joint_position"][order])
            yield vendors.scattered(targets, order, count), gains, gains[::-1]

    policy = write_policy(tmp_path, dense(count, count))
    robot = write_yaml(tmp_path, file)
    info = assert_follows(client, loop, policy, joints=count, robot=robot)
    assert any("14, 20, 21" in notice for notice in info.notices)

    file["joint_ids_map"] = [*range(count - 1), 26]  # No robot of Unitree's has this.
    robot = write_yaml(tmp_path, file)
    assert_refused(f"is 26, but there are {count} joints", policy, robot=robot)


def test_python_tags_are_data(tmp_path):
    policy, file = write_policy(tmp_path, dense(21)), vendors.deploy_yaml()
    plain = reflexd.convert(policy, robot=write_yaml(tmp_path, file))
    everything = "joint_ids: !!python/object/apply:builtins.slice [null, null, null]"
    text = yaml.dump(file, sort_keys=False).replace("joint_ids: null", everything)
    text += f"note: !!python/object/apply:os.mkdir ['{tmp_path}/made']\n"
    assert everything in text
    assert reflexd.convert(policy, robot=write_yaml(tmp_path, text)) == plain
    assert not (tmp_path / "made").exists()
    robot = write_yaml(tmp_path, text.replace("null, null, null", "0, 3, 1"))
    assert_refused(r"joint_ids is slice\(0, 3, 1\)", policy, robot=robot)


def test_unitree_rl_gyms_deploy_real(client, tmp_path, caplog):
    file = vendors.gym_real_yaml()
    policy, robot = write_policy(tmp_path, dense(23)), write_yaml(tmp_path, file)
    loop = functools.partial(vendors.unitree_gym, file)
    assert_follows(client, loop, policy, joints=6, robot=robot)
    (warning,) = (x.message for x in caplog.records if x.levelno == logging.WARNING)
    assert "0.8 s" in warning and "--gait-period" in warning

    names = [f"joint {number}" for number in range(6)]
    options = {"gait_period": 0.13, "control_period": 1 / 60, "joint_names": names}
    loop = functools.partial(
        vendors.unitree_gym, file | {"control_dt": 1 / 60}, period=0.13
    )
    info = assert_follows(client, loop, policy, joints=6, robot=robot, **options)
    assert float(info.metadata["reflexd.control_period"]) == 1 / 60
    assert json.loads(info.metadata["reflexd.elements.joint_velocity"]) == names
    assert not any("0.8 s" in notice for notice in info.notices)


def test_the_h1_has_an_empty_place_and_its_imu_on_the_torso(client, tmp_path):
    held = [x for x in range(20) if x not in (4, 0, 5, 2, 9)]
    file = vendors.gym_real_yaml() | {"msg_type": "go", "imu_type": "torso"}
    file |= {
        f"arm_waist_{x}": held for x in ("joint2motor_idx", "kps", "kds", "target")
    }
    loop = functools.partial(vendors.unitree_gym, file)
    policy, robot = write_policy(tmp_path, dense(23)), write_yaml(tmp_path, file)
    info = assert_follows(client, loop, policy, joints=20, robot=robot)
    assert any("torso" in notice for notice in info.notices)


def test_mjlabs_scales_clips_and_histories(client, tmp_path):
    metadata = vendors.mjlab_metadata()
    policy = write_policy(tmp_path, dense(24), metadata)
    loop = functools.partial(vendors.mjlab, metadata)
    info = assert_follows(client, loop, policy, robot="embedded")
    assert [x.name for x in info.inputs] == [
        "joint_position",
        "linear_velocity",
        "command",
    ]
    assert not {"reflexd.control_period", "reflexd.quaternion"} & set(info.metadata)


def test_mjlabs_histories_that_are_not_flattened(client, tmp_path):
    metadata = vendors.mjlab_metadata()
    metadata["observation_terms_history_length"] = "2.000,2.000,2.000,2.000"
    metadata["observation_terms_flatten_history_dim"] = "0.000,0.000,0.000,0.000"
    graph = """(float[1, 2, 14] obs) => (float[1, 4] actions) {
        flat = Flatten(obs)
        actions = MatMul(flat, w(28, 4)) }"""
    policy = write_policy(tmp_path, graph, metadata, opset=9)
    loop = functools.partial(vendors.mjlab, metadata)
    assert_follows(client, loop, policy, robot="embedded")


def own_description(**changes):
    return {
        "reflexd_robot": 1,
        "joint_names": vendors.NAMES,
        "default_position": vendors.POSE,
        "kp": vendors.KP,
        "kd": vendors.KD,
        "observation": [{"term": "gravity"}, {"term": "joint_velocity", "scale": 0.5}],
        "action": {"joints": ["toe", "hip"], "scale": 0.25},
    } | changes


def own_loop(policy, steps):
    for sensors in steps:
        speeds = sensors["joint_velocity"][[3, 0]] * 0.5
        toe, hip = policy(np.append(vendors.gravity(sensors["orientation"]), speeds))
        yield np.add(vendors.POSE, [hip / 4, 0, 0, toe / 4]), vendors.KP, vendors.KD


def test_the_clock_is_exact_after_thousands_of_cycles(client, tmp_path):
    description = own_description(
        control_period=0.02,
        gait={"period": 0.07},
        observation=[{"term": "gait_phase"}, {"term": "joint_position", "joints": [0]}],
    )
    graph = """(float[1, 3] obs) => (float[1, 2] actions) <int64[2] clock = {0, 1}> {
        actions = Gather<axis = 1>(obs, clock) }"""
    policy, robot = write_policy(tmp_path, graph), write_yaml(tmp_path, description)
    name = uploaded(client, reflexd.convert(policy, robot=robot))
    targets = client.evaluate(name, np.zeros((7 * 1500, 1, 4)))[:, 0]
    # The bits repeat, so no error grows with time.
    np.testing.assert_equal(targets[7:], targets[:-7])
    sines = np.sin(math.tau * np.arange(7) * 0.02 / 0.07)
    np.testing.assert_allclose(targets[:7, 3], 0.3 + sines / 4, atol=1e-7)


def lstm_cell(h, c, next_h, next_c):
    return f"""(float[1, 5] obs, float[1, 6] {c}, float[1, 6] {h})
        => (float[1, 6] {next_h}, float[1, 6] {next_c}, float[1, 2] actions) {{
        from_obs = MatMul(obs, w(5, 24))
        from_h = MatMul({h}, w(6, 24))
        sums = Add(from_obs, from_h)
        i, f, g, o = Split<axis = 1>(sums)
        si = Sigmoid(i)  sf = Sigmoid(f)  tg = Tanh(g)  so = Sigmoid(o)
        kept = Mul(sf, {c})  added = Mul(si, tg)
        {next_c} = Add(kept, added)
        squashed = Tanh({next_c})
        {next_h} = Mul(so, squashed)
        actions = MatMul({next_h}, w(6, 2)) }}"""


def recurrent_node(inputs, outputs, node):
    return f"""(float[batch, 5] obs {inputs}) => (float[batch, 2] actions {outputs})
        <int64[1] zero = {{0}}, int64[2] row = {{-1, 6}}> {{
        x = Unsqueeze(obs, zero)
        {node}
        features = Reshape(y, row)
        actions = MatMul(features, w(6, 2)) }}"""


LSTM = "LSTM<hidden_size = 6>(x, w(1, 24, 5), w(1, 24, 6), w(1, 48)"
GRU = "GRU<hidden_size=6, linear_before_reset=1>(x, w(1,18,5), w(1,18,6), w(1,36)"
RECURRENT = {
    "lstm_node": (
        recurrent_node(
            ", float[1, batch, 6] a, float[1, batch, 6] b",
            ", float[1, batch, 6] p, float[1, batch, 6] q",
            f'y, q, p = {LSTM}, "", a, b)',
        ),
        {"a": "q", "b": "p"},
    ),
    "gru_node": (
        recurrent_node(
            ", float[1, 1, 6] h_in",
            ", float[1, 1, 6] h_out",
            f'y, h_out = {GRU}, "", h_in)',
        ),
        {"h_in": "h_out"},
    ),
    "written_out_cell": (lstm_cell("a", "b", "p", "q"), {"a": "p", "b": "q"}),
    "names_of_our_own": (
        lstm_cell("kp", "orientation", "kd", "next_kp"),
        {"kp": "kd", "orientation": "next_kp"},
    ),
    "history": (
        """(float[1, 5] obs, float[1, 10] a) => (float[1, 2] actions, float[1, 10] p) {
        frames = Concat<axis = 1>(a, obs)
        starts = Constant<value_ints = [5]>()  ends = Constant<value_ints = [15]>()
        axes = Constant<value_ints = [1]>()
        p = Slice(frames, starts, ends, axes)
        actions = MatMul(frames, w(15, 2)) }""",
        {"a": "p"},
    ),
}


@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_policy_keeps_its_state(name, client, tmp_path):
    graph, states = RECURRENT[name]
    policy, robot = (
        write_policy(tmp_path, graph),
        write_yaml(tmp_path, own_description()),
    )
    info = assert_follows(client, own_loop, policy, states=states, robot=robot)
    assert len(info.states) == len(states)


def test_state_that_only_its_shape_suggests_must_be_named(client, tmp_path):
    graph = """(float[1, 5] obs, float[1, 3] a)
        => (float[1, 2] actions, float[1, 3] p) {
        both = Concat<axis = 1>(obs, a)
        p = MatMul(both, w(8, 3))
        actions = MatMul(both, w(8, 2)) }"""
    policy, robot = (
        write_policy(tmp_path, graph),
        write_yaml(tmp_path, own_description()),
    )
    assert_refused("2 inputs that are not state.*'a'.*--state", policy, robot=robot)
    assert_refused("shapes", policy, robot=robot, state={"a": "actions"})
    assert_refused("does not name", policy, robot=robot, state={"b": "p"})
    states = {"a": "p"}
    assert_follows(client, own_loop, policy, states=states, robot=robot, state=states)


LOST = {
    "node": recurrent_node("", "", f'y = {GRU}, "", w(1, 1, 6))'),
    "node_with_no_start": recurrent_node("", "", f"y = {LSTM})"),
    "cell": lstm_cell("w(1, 6)", "w(1, 6)", "p", "q").replace(
        ", float[1, 6] w(1, 6)", ""
    ),
    "history": """(float[1, 5] obs) => (float[1, 2] actions) {
        frames = Concat<axis = 1>(w(1, 10), obs)
        actions = MatMul(frames, w(15, 2)) }""",
}


@pytest.mark.parametrize("name", LOST)
def test_memory_that_the_export_lost_is_not_hidden(name, tmp_path):
    policy = write_policy(tmp_path, LOST[name])
    robot = write_yaml(tmp_path, own_description())
    assert_refused(
        "lost the policy's memory.*--hidden-state carry", policy, robot=robot
    )


@pytest.mark.parametrize("file", EXPORTS, ids=lambda file: file.stem)
def test_real_exports_have_the_state_that_the_server_finds(file, client):
    model = onnx.load(file)
    try:
        info = client.models.get(uploaded(client, file))
    except reflexd.InvalidArgumentError as refusal:
        assert "hidden-state" in str(refusal)
        with pytest.raises(reflexd.ConversionError, match="lost the policy's memory"):
            OnnxPolicy(model, {})
        return
    if len(info.inputs) > 1:
        with pytest.raises(reflexd.ConversionError, match="not state"):
            OnnxPolicy(model, {})
        return
    policy = OnnxPolicy(model, {})
    observations = np.random.default_rng(0).normal(size=(5, 1, *info.inputs[0].shape))
    state, served = policy.initial_state(), info.outputs[0].name
    actions = client.evaluate(info.name, observations, output=served)
    for observation, expected in zip(observations, actions, strict=True):
        action, state = policy.step(observation, state)
        np.testing.assert_allclose(action, expected.ravel(), atol=1e-5)


@pytest.mark.parametrize(
    "graph, cause",
    [
        (  # A planner's action that the policy corrects is no state.
            """(float[1, 5] obs, float[1, 2] base) => (float[1, 2] y) {
            correction = MatMul(obs, w(5, 2))
            y = Add(base, correction) }""",
            "2 inputs that are not state",
        ),
        (
            """(float[1, 5] obs) => (float[1, 2] y) {
            mean = MatMul(obs, w(5, 2))
            noise = RandomNormalLike(mean)
            y = Add(mean, noise) }""",
            "'y' is sampled at random",
        ),
        ("(float[1, 5] obs) => (int64[1, 1] y) { y = ArgMax<axis=1>(obs) }", "int64"),
        ("(float[1, 5] obs) => (float[1, 5] y) { y = ms.Gelu(obs) }", "cannot run it"),
    ],
    ids=["second_input", "random", "discrete", "foreign_operator"],
)
def test_a_policy_that_cannot_be_wrapped_is_refused(graph, cause, tmp_path):
    robot = write_yaml(tmp_path, own_description())
    assert_refused(cause, write_policy(tmp_path, graph), robot=robot)


def test_the_remedy_for_lost_memory_works(client, tmp_path):
    lost = write_policy(tmp_path, recurrent_node("", "", f"y = {GRU})"))
    carried, robot = tmp_path / "carried.onnx", write_yaml(tmp_path, own_description())
    reflexctl(
        "convert", lost, "--hidden-state", "carry", "--format=onnx", "-o", carried
    )
    graph, states = RECURRENT["gru_node"]  # The same weights, with the state as ports.
    whole = runner(write_policy(tmp_path, graph), states)
    sensors = {k: draw_sensors(4)[k] for k in ("joint_velocity", "orientation")}
    steps = [{k: x[step, 0] for k, x in sensors.items()} for step in range(STEPS)]
    name = uploaded(client, reflexd.convert(carried, robot=robot))
    expected = [targets for targets, _, _ in own_loop(whole, steps)]
    np.testing.assert_allclose(
        client.evaluate(name, sensors)[:, 0], expected, atol=1e-5
    )


def test_a_policys_normalizer_stays_one(client, tmp_path):
    policy, _, robot = convert_arguments("unitree_mjlab_g1")
    bare = client.models.get_normalization(uploaded(client, policy))
    name = uploaded(client, reflexd.convert(policy, robot=robot))
    wrapped = client.models.get_normalization(name)
    assert len(bare.mean) == 96
    assert (wrapped.mean, wrapped.stddev) == (bare.mean, bare.stddev)


def test_a_bad_sensor_is_refused_by_name(client):
    policy, _, robot = convert_arguments("unitree_mjlab_g1")
    names = [f"joint_{number}" for number in range(29)]
    name = uploaded(client, reflexd.convert(policy, robot=robot, joint_names=names))
    features = json.loads(client.models.get(name).metadata["reflexd.features"])
    assert features[9] == "relative_joint_position/joint_0" and len(features) == 96
    client.models.update(name, max_input_deviation=50, on_violation="refuse")
    sensors = {k: x[0, 0] for k, x in load_case("unitree_mjlab_g1")["inputs"].items()}
    with client.session(name, timeout=PATIENCE) as session:
        session.step(sensors)
        with pytest.raises(reflexd.InvalidArgumentError, match="orientation"):
            session.step(sensors | {"orientation": sensors["orientation"] / 2})
        with pytest.raises(reflexd.OutOfRangeError, match="joint_7.*joint_position"):
            session.step(sensors | {"joint_position": np.eye(29)[7] * 1000})


def test_a_robot_may_use_its_own_order_of_joints(client):
    case = load_case("mjlab_anymal_embedded")
    policy = convert_arguments("mjlab_anymal_embedded")[0]
    name = uploaded(client, reflexd.convert(policy, robot="embedded"))
    order = np.random.default_rng(0).permutation(12)
    sensors = {k: x[0, 0] for k, x in case["inputs"].items()}
    sensors |= {k: x[order] for k, x in sensors.items() if k.startswith("joint_")}
    joints = [case["joint_names"][joint] for joint in order]
    with client.session(name, joints=joints, timeout=PATIENCE) as session:
        expected = case["outputs"]["joint_target"][0, 0, order]
        np.testing.assert_allclose(session.step(sensors), expected, atol=case["atol"])


def test_features_are_named_in_the_policys_order(client, tmp_path):
    terms = [{"term": "joint_velocity", "history": [2, 0]}] * 2
    description = own_description(
        observation=terms, history_order="frame", history_start="zeros"
    )
    policy, robot = (
        write_policy(tmp_path, dense(8, 2)),
        write_yaml(tmp_path, description),
    )
    info = client.models.get(uploaded(client, reflexd.convert(policy, robot=robot)))
    assert json.loads(info.metadata["reflexd.features"]) == [
        f"{second}joint_velocity/{joint}{age}"
        for age in ("@-2", "")
        for second in ("", "2:")
        for joint in ("toe", "hip")
    ]


def test_the_manuals_description_is_what_the_command_prints(tmp_path, capsys):
    (shown,) = (x for kind, x in blocks("docs/robot-description.md") if kind == "yaml")
    policy, robot = write_policy(tmp_path, dense(36, 3)), write_yaml(tmp_path, shown)
    reflexd.convert(policy, tmp_path / "wrapped.onnx", robot=robot)
    assert main([str(tmp_path / "wrapped.onnx"), "--print-robot"]) == 0
    assert yaml.safe_load(capsys.readouterr().out) == yaml.safe_load(shown)


def test_the_example_covers_the_wrapping(client, tmp_path):
    policy = write_policy(tmp_path, dense(63))
    file = vendors.deploy_yaml() | {"observations": DEPLOYED["history"][0]}
    model = onnx.load_from_string(
        reflexd.convert(policy, robot=write_yaml(tmp_path, file))
    )
    (digest,) = (x for x in model.metadata_props if x.key == "reflexd.example.weights")
    model.metadata_props.remove(digest)  # So that the replay has to notice.
    ours = [x for x in model.graph.initializer if x.name.startswith("robot/")]
    vectors = [x for x in ours if x.dims and x.dims[-1] >= 4]
    assert len(vectors) > 8
    for tensor in vectors:
        original = onnx.numpy_helper.to_array(tensor)
        tensor.raw_data = np.roll(original, 1, axis=-1).tobytes()
        with pytest.raises(reflexd.InvalidArgumentError, match="own example"):
            uploaded(client, model.SerializeToString())
        tensor.raw_data = original.tobytes()


def changed(file, path, value):
    """A copy with another value at a path of keys. `...` removes the key."""
    copy = inner = json.loads(json.dumps(file))
    *keys, last = path.split("/")
    for key in keys:
        inner = inner[key]
    inner[last] = value
    if value is ...:
        del inner[last]
    return copy


ACTION = "actions/JointPositionAction"
BAD_FILES = [
    (
        "deploy",
        "observations/height_scan",
        {"params": {}},
        "unknown term 'height_scan'",
    ),
    ("deploy", "observations/last_action", ..., "takes 21 values.*add up to 17"),
    ("deploy", "observations/last_action/scale", [1] * 3, "scale has 3 .* needs 4"),
    ("deploy", "observations/last_action/clip", [1, -1], "lower bound 1 .* bound -1"),
    ("deploy", "observations/last_action/skip", 2, "unknown key 'skip'"),
    ("deploy", "observations/last_action/history_length", 10**9, "0 to 1024"),
    ("deploy", "observations", {"a": {"x": {}}, "b": {}}, "groups .'a', 'b'."),
    ("deploy", "observations", {}, "no terms"),
    ("deploy", "joint_ids_map", [2, 0, 2, 1], "joint 2 2 times.* 4 .* only 3"),
    ("deploy", "joint_ids_map", [2, 0, 4, 1], r"joint_ids_map\[2\] is 4.* 4 joints"),
    ("deploy", "joint_ids_map", [2, 0, -1, 1], "is -1"),
    ("deploy", "joint_ids_map", [2, 0, 1.5, 3], "is 1.5.*whole"),
    ("deploy", "joint_ids_map", [2, 0, 1], "joint_ids_map has 3 .* needs 4"),
    ("deploy", "stiffness", [1] * 5, "4 joints and stiffness has 5.*motor 4"),
    ("deploy", "damping", [1, 1, math.nan, 1], r"damping\[2\] is nan"),
    ("deploy", "damping", [1, 1, -1, 1], "0 or more"),
    ("deploy", "step_dt", 0, "step_dt is 0"),
    ("deploy", "actions/JointVelocityAction", {}, "'JointVelocityAction'"),
    ("deploy", f"{ACTION}/joint_ids", [0, 1], "2 of the 4 joints"),
    ("deploy", f"{ACTION}/offset", "zero", "offset is 'zero'"),
    ("deploy", "commands", ..., "lin_vel_x is missing"),
    ("rl_sar", "wheel_indices", [3], r"wheel_indices is \[3\].*velocity"),
    ("rl_sar", "observations", ["dof_pos", "phase"], "unknown term 'phase'"),
    ("rl_sar", "num_observations", 22, "is 22.* add up to 21"),
    ("rl_sar", "observations_history", [0, 1], "takes 21 values.*add up to 42"),
    ("rl_sar", "observations_history_priority", "frame", "one of time, term"),
    ("rl_sar", "joint_mapping", [0, 1, 1, 3], "joint_mapping has the joint 1 2 times"),
    ("rl_sar", "joint_mapping", ..., "joint_mapping is missing"),
    ("rl_sar", "joint_names", ["a", "b", "c"], "joint_names has 3 .* needs 4"),
    ("rl_sar", "joint_names", ["a", "b", "c", "a"], "'a' 2 times"),
    ("rl_sar", "dof_vel_scale", ..., "dof_vel_scale is missing"),
    ("gym", "num_obs", 21, "num_obs is 21.* 23"),
    ("gym", "arm_waist_joint2motor_idx", [3, 0], "joint 0 2 times"),
    ("gym", "arm_waist_joint2motor_idx", [3, 7], "is 7, but there are 6 joints"),
    ("gym", "kps", [1] * 5, "kps has 5 .* needs 4"),
    ("own", "reflexd_robot", 2, "is 2.* only version 1; upgrade"),
    ("own", "stiffness", [], "unknown key 'stiffness'"),
    ("own", "action/joints", ["toe", "heel"], "'heel', which joint_names"),
    ("own", "action/joints", ["toe", 3], "'toe' 2 times"),
    (
        "own",
        "observation",
        [{"term": "gravity", "history": 7}],
        "history_order is missing",
    ),
    ("own", "observation", [{"term": "gravity"}] * 7, "gives 4 values.* 2 joints"),
    ("own", "gait", {"period": 1}, "no term is gait_phase"),
]


@pytest.mark.parametrize("kind, path, value, cause", BAD_FILES)
def test_a_bad_description_is_refused_by_name(kind, path, value, cause, tmp_path):
    make = {"deploy": vendors.deploy_yaml, "rl_sar": vendors.rl_sar_config}
    make |= {"gym": vendors.gym_real_yaml, "own": own_description}
    file = changed(make[kind](), path, value)
    robot = (rl_sar_files if kind == "rl_sar" else write_yaml)(tmp_path, file)
    assert_refused(cause, write_policy(tmp_path, dense(21)), robot=robot)


@pytest.mark.parametrize(
    "changes, cause",
    [
        (
            {"observation_names": "joint_pos,height_scan,actions,command"},
            "'height_scan'",
        ),
        ({"command_names": "motion"}, "command_names is .'motion'."),
        ({"joint_stiffness": "1,2,3"}, "joint_stiffness has 3 .* needs 4"),
        ({"joint_names": "a,b,c,c"}, "'c' 2 times"),
        ({"observation_terms_scale": "1,1,1"}, "has 3 .* needs 4.*each term"),
        ({"observation_terms_flatten_history_dim": "1,1,0,1"}, "only some histories"),
        ({"observation_terms_flatten_history_dim": "0,0,0,0"}, "1 and 3 frames"),
    ],
)
def test_bad_metadata_is_refused_by_name(changes, cause, tmp_path):
    policy = write_policy(tmp_path, dense(24), vendors.mjlab_metadata() | changes)
    assert_refused(cause, policy, robot="embedded")


def test_what_a_clock_lacks_is_named_by_its_option(client, tmp_path):
    metadata = {k: x for k, x in vendors.mjlab_metadata().items() if "terms" not in k}
    metadata["observation_names"] = "phase,joint_vel"
    policy, options = write_policy(tmp_path, dense(6), metadata), {"robot": "embedded"}
    assert_refused("--control-period", policy, **options)
    options["control_period"] = 0.02
    assert_refused("--gait-period", policy, **options)
    assert_refused("at least 2 steps", policy, gait_period=0.03, **options)

    def loop(policy, steps):
        for number, sensors in enumerate(steps):
            walks = np.linalg.norm(sensors["command"]) >= 0.9
            phase = vendors.sine_and_cosine(number * 0.02 / 0.6) * walks
            actions = policy(np.append(phase, sensors["joint_velocity"]))
            yield actions * 0.5 + vendors.POSE, vendors.KP, vendors.KD

    assert_follows(client, loop, policy, gait_period=0.6, gait_threshold=0.9, **options)


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"joint_names": ["a", "b"]}, "--joint-names has 2 .* needs 4"),
        ({"joint_names": ["knee", "hip", "ankle", "toe"]}, "does not reorder"),
        ({"control_period": math.inf}, "--control-period is inf"),
        ({"gait_period": 0.8}, "--gait-period does not apply"),
        ({"activation": "elu"}, "activation does not apply"),
        ({"robot": "embedded"}, "observation_names"),
        ({"robot": "nothing.yaml"}, "'nothing.yaml' cannot be read"),
        ({"robot": None, "gait_period": 1}, "name that with --robot"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, cause, tmp_path):
    options = {"robot": write_yaml(tmp_path, own_description())} | options
    assert_refused(cause, write_policy(tmp_path, dense(5, 2)), **options)


@pytest.mark.parametrize(
    "text, cause",
    [
        ("", "empty"),
        ("[1, 2]", "must be a mapping"),
        ("a: 1", "not rl_sar's"),
        ("a: [", "line 1"),
        ("step_dt: 1\nstep_dt: 2", "line 2: 'step_dt' is given twice"),
        ("step_dt: !!float many", "cannot be read"),
        ("- " * 2000 + "1", "cannot be read"),
        ("bot: {dt: 0.005, decimation: 4}", "base.yaml, and once for the policy's"),
        (
            "a0: &a0 {x: 1}\n"
            + "".join(
                f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40)
            ),
            "the description",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_is_no_description_is_refused(text, cause, tmp_path):
    policy = write_policy(tmp_path, dense(5, 2))
    assert_refused(cause, policy, robot=write_yaml(tmp_path, text))


def test_files_that_do_not_belong_together_are_refused(tmp_path):
    policy, own = (
        write_policy(tmp_path, dense(21)),
        write_yaml(tmp_path, own_description()),
    )
    base, config = rl_sar_files(tmp_path, vendors.rl_sar_config())
    assert_refused("go together", policy, robot=[own, config])
    with pytest.raises(
        reflexd.ConversionError, match="replace the robot's description"
    ):
        reflexd.convert(policy, config, robot=[base, config])
    reflexd.convert(policy, tmp_path / "once.onnx", robot=[base, config])
    assert_refused("wrapped .* already", tmp_path / "once.onnx", robot=[base, config])
    write_yaml(tmp_path, {"other": vendors.rl_sar_base()}, "base.yaml")
    assert_refused("'other' and 'bot'", policy, robot=[base, config])
    policy.write_bytes(policy.read_bytes()[:200])
    assert_refused("cannot be read as ONNX", policy, robot=own)


def test_the_command_prints_a_translation_with_its_options(tmp_path, capsys):
    policy, _, robot = convert_arguments("unitree_gym_g1")
    names = [f"j{number}" for number in range(12)]
    options = ["--joint-names", ",".join(names), "--gait-period", "0.7"]
    assert main([policy, "--robot", robot, *options, "--print-robot"]) == 0
    printed = yaml.safe_load(capsys.readouterr().out)
    assert printed["joint_names"] == names and printed["control_period"] == 0.02
    assert printed["gait"] == {"period": 0.7, "first_step": 1}
    assert main([policy, "--print-robot"]) == 1
    assert "--robot" in capsys.readouterr().err
