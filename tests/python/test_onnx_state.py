"""Which ports of an ONNX file become session state, and which stay ports."""

import json
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pytest

import reflexd
from export_cases import array, recorded_case
from harness import ROOT, corpus, reflexctl
from reflexd import v1

EXPORTS = ROOT / "tests/data/onnx/states"
STEPS, ROWS = 6, 2

Arrays = dict[str, Any]
Pairs = Mapping[str, str]

_names = (f"m{i}" for i in count())


def fault(name: str) -> Path:
    return corpus(f"faults/{name}.onnx")


def written(graph: str, **weights: tuple[int, ...]) -> bytes:
    """A model in ONNX's text syntax, with random weights of those shapes."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 23]> policy {graph}'
    )
    random = np.random.default_rng(1)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(random.normal(size=shape).astype("f"), name)
        for name, shape in weights.items()
    )
    return model.SerializeToString()


def upload(client: reflexd.Client, file: Path | bytes, **options: Any) -> str:
    name = next(_names)
    client.models.upload(name, file, onnx=v1.OnnxOptions(**options))
    return name


def ports(client: reflexd.Client, model: str) -> str:
    """Such as 'obs -> action | h', where h is state."""
    info = client.models.get(model)
    inputs, outputs, states = (
        [port.name for port in part]
        for part in (info.inputs, info.outputs, info.states)
    )
    return " ".join([*inputs, "->", *outputs, *(["|", *states] if states else [])])


def notices(client: reflexd.Client, model: str) -> str:
    return "\n".join(client.models.get(model).notices)


def run_alone(file: bytes, state: Pairs) -> tuple[Arrays, Arrays]:
    """Random inputs, and ONNX Runtime's outputs for each row with `state` fed back."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(file, options)
    random = np.random.default_rng(2)
    inputs, zeros = {}, {}
    for port in session.get_inputs():
        shape = [n if isinstance(n, int) else 1 for n in port.shape]
        kind = port.type[len("tensor(") : -1].replace("float", "f")
        # Flags and indices are the inputs of one number.
        draw = random.normal(size=(STEPS, ROWS, *shape))
        inputs[port.name] = (draw > 0.5 if np.prod(shape) == 1 else draw).astype(kind)
        zeros[port.name] = np.zeros(shape, kind)
    names = list(dict.fromkeys(port.name for port in session.get_outputs()))
    outputs: Arrays = {name: [[] for _ in range(STEPS)] for name in names}
    for row in range(ROWS):
        memory = {port: zeros[port] for port in state}
        for step in range(STEPS):
            feed = {port: x[step, row] for port, x in inputs.items()} | memory
            results = dict(zip(names, session.run(names, feed), strict=True))
            memory = {old: results[new] for old, new in state.items()}
            for name in names:
                outputs[name][step].append(results[name])
    return inputs, {name: np.array(y) for name, y in outputs.items()}


def check_served(
    client: reflexd.Client, model: str, file: bytes, state: Pairs, results: list[str]
) -> None:
    """The model has just those states and outputs, and ONNX Runtime's values."""
    info = client.models.get(model)
    assert [port.name for port in info.states] == list(state)
    assert [port.name for port in info.outputs] == results
    inputs, expected = run_alone(file, state)
    actual = client.evaluate_all(
        model,
        {
            port.name: inputs[port.name].reshape(STEPS, ROWS, *port.shape).astype("f")
            for port in info.inputs
        },
    )
    for name in results:
        np.testing.assert_allclose(
            actual[name].ravel(), expected[name].ravel(), atol=1e-4, err_msg=name
        )


@pytest.mark.parametrize(
    ("name", "served"),
    [
        ("fed_action", "obs -> action_out value | action_in"),
        ("false_state", "obs goal -> action next_obs"),
        ("masked_lstm", "obs episode_starts -> action | h c"),
        ("masked_gru", "obs is_init -> action | hx"),
        ("ring_cache", "obs position -> action | past_key_values.0.key"),
        ("duplicate_output", "obs -> action"),
        ("masked_attention", "query entities seen -> output"),
    ],
)
def test_serves_what_the_author_meant(
    client: reflexd.Client, name: str, served: str
) -> None:
    path = fault(name)
    model = upload(client, path)
    assert ports(client, model) == served
    case = recorded_case(name, path.with_suffix(".json"), path)
    case.check(client.evaluate_all(model, case.inputs))


def test_a_step_returns_a_fed_back_action_also_under_the_option(
    client: reflexd.Client,
) -> None:
    path = fault("fed_action")
    case = recorded_case("fed", path.with_suffix(".json"), path)
    model = upload(
        client, path, states=[{"input": "action_in", "output": "action_out"}]
    )
    with client.session(model, output="action_out") as session:
        actions = [session.step(obs) for obs in case.inputs["obs"][:, 0]]
    np.testing.assert_allclose(actions, case.outputs["action_out"][:, 0], atol=1e-4)


def mixer(old: str, new: str, outputs: str, sensor: str = "x") -> bytes:
    """Neither `new` nor the output y is a cell's, and neither reads the other."""
    listed = ", ".join(f'float[1,2] "{name}"' for name in outputs.split())
    other = next(name for name in outputs.split() if name != new)
    return written(
        f"""(float[1,3] {sensor}, float[1,2] "{old}") => ({listed}) {{
          both = Concat<axis = 1>({sensor}, "{old}")
          "{new}" = MatMul(both, w)  "{other}" = MatMul(both, v)
        }}""",
        w=(5, 2),
        v=(5, 2),
    )


@pytest.mark.parametrize(
    ("old", "new", "outputs", "results"),
    [
        ("u_in", "u_out", "u_out value", "u_out value"),
        ("action_in", "action_out", "value action_out", "value action_out"),
        ("h_in", "h_out", "h_out y", "y"),
        ("z_in", "z_out", "z_out actions", "z_out actions"),
        ("mean_in", "mean_out", "mean_out log_prob_action", "mean_out log_prob_action"),
        (
            "motor_state_in",
            "motor_state_out",
            "motor_state_out value",
            "motor_state_out value",
        ),
        ("state_in", "state_out", "state_out actions", "actions"),
        ("last_action_in", "last_action_out", "action last_action_out", "action"),
    ],
)
def test_only_a_state_that_is_the_action_stays_an_output(
    client: reflexd.Client, old: str, new: str, outputs: str, results: str
) -> None:
    file = mixer(old, new, outputs)
    check_served(client, upload(client, file), file, {old: new}, results.split())


def test_the_first_output_stays_under_the_option_beside_a_named_action(
    client: reflexd.Client,
) -> None:
    results = ["joint_targets", "raw_actions"]
    file = mixer("prev_targets", "joint_targets", " ".join(results))
    model = upload(
        client, file, states=[{"input": "prev_targets", "output": "joint_targets"}]
    )
    check_served(client, model, file, {"prev_targets": "joint_targets"}, results)


def test_a_fed_back_action_is_the_result_of_a_model_that_is_all_state(
    client: reflexd.Client,
) -> None:
    file = written("""(float[1,2] x, float[1,2] h_in, float[1,2] action_in) =>
      (float[] h_out, float[] action_out) {
      h_out = Add(x, h_in)  action_out = Sub(h_out, action_in)
    }""")
    state = {"h_in": "h_out", "action_in": "action_out"}
    check_served(client, upload(client, file), file, state, ["action_out"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("hidden", "next_hidden"),
        ("obs_in", "obs_out"),
        ("state", "state_out"),
        ("hidden", "hidden_out"),
        ("position_in", "position_out"),
        ("past_key_values.1.value", "present.1.value"),
        ("past_key_values.0.key", "present_key_values.0.key"),
        ("past_0", "present_0"),
        ("k_cache", "k_cache_updated"),
        ("cached_key_3", "new_cached_key_3"),
        ("cache_last_time", "cache_last_time_next"),
        ("state_in_0", "state_out_0"),
        ("prevHidden", "hidden"),
    ],
)
def test_pairs_names_that_say_state(client: reflexd.Client, old: str, new: str) -> None:
    file = mixer(old, new, f"y {new}")
    check_served(client, upload(client, file), file, {old: new}, ["y"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("observation", "new_observation"),
        ("position", "position_next"),
        ("obs", "obs_out"),
        ("position", "position_out"),
        ("imu", "imu_out"),
        ("lidar", "out_lidar"),
        ("velocity_in", "velocity"),
        ("obs_in", "next_obs"),
        ("state", "next_state"),
        ("joint_state", "next_joint_state"),
        ("hidden", "47"),
    ],
)
def test_leaves_what_may_be_a_prediction_and_names_both_options(
    client: reflexd.Client, old: str, new: str
) -> None:
    file = mixer(old, new, f"y {new}")
    model = upload(client, file)
    check_served(client, model, file, {}, ["y", new])
    assert "state=INPUT=OUTPUT" in notices(client, model)
    assert "not-state=INPUT" in notices(client, model)
    assert "may be" not in notices(client, upload(client, file, not_state=[old]))
    told = upload(client, file, states=[{"input": old, "output": new}])
    check_served(client, told, file, {old: new}, ["y"])


def test_state_beside_an_observation_is_memory(client: reflexd.Client) -> None:
    file = mixer("state", "next_state", "y next_state", sensor="obs")
    check_served(client, upload(client, file), file, {"state": "next_state"}, ["y"])


@pytest.mark.parametrize(
    ("old", "new"), [("in_1", "out_1"), ("input", "output"), ("prev_action", "action")]
)
def test_numbered_and_general_names_pair_nothing(
    client: reflexd.Client, old: str, new: str
) -> None:
    model = upload(client, mixer(old, new, f"y {new}"))
    assert ports(client, model) == f"x {old} -> y {new}"


def test_points_out_a_cache_that_grows(client: reflexd.Client) -> None:
    file = written("""(float[1,1,2] x, float[1,3,2] past) => (float[] present) {
      present = Concat<axis = 1>(past, x)
    }""")
    assert "fixed length" in notices(client, upload(client, file))


# Each gives the indices of a state's input and output, and of the results.
ACTION_FIRST = {1: 1}, [0]
ACTION_FIRST_LSTM = {1: 1, 2: 2}, [0]
JAX_EXPORTS = {
    **dict.fromkeys(["linen_gru", "linen_simple", "linen_mgu"], ACTION_FIRST),
    **dict.fromkeys(["nnx_gru", "nnx_simple"], ACTION_FIRST),
    **dict.fromkeys(["equinox_gru", "equinox_batched_gru"], ACTION_FIRST),
    **dict.fromkeys(["linen_lstm", "linen_optimized_lstm"], ACTION_FIRST_LSTM),
    **dict.fromkeys(["nnx_lstm", "nnx_optimized_lstm"], ACTION_FIRST_LSTM),
    **dict.fromkeys(["equinox_lstm", "equinox_batched_lstm"], ACTION_FIRST_LSTM),
    **dict.fromkeys(["roll_last", "roll_batched", "roll_dynamic"], ACTION_FIRST),
    **dict.fromkeys(["roll_flat", "roll_flat_last"], ACTION_FIRST),
    "linen_bare_gru": ({0: 0}, [1]),
    "linen_bare_lstm": ({0: 0, 1: 1}, [2]),
    "linen_masked_gru": ({0: 0}, [1]),
}


@pytest.mark.parametrize("name", JAX_EXPORTS)
def test_finds_the_state_of_jax_exports(client: reflexd.Client, name: str) -> None:
    file = (EXPORTS / f"{name}.onnx").read_bytes()
    graph = onnx.load_from_string(file).graph
    pairs, results = JAX_EXPORTS[name]
    state = {graph.input[i].name: graph.output[o].name for i, o in pairs.items()}
    names = [graph.output[o].name for o in results]
    check_served(client, upload(client, file), file, state, names)


MASKS = {
    "one minus done": "keep = Sub(one, done)  m = Mul(a, keep)",
    "expanded": "s = Shape(a)  keep = Expand(done, s)  m = Mul(keep, a)",
    "where": "b = Cast<to = 9>(done)  m = Where(b, zero, a)",
    "where not": "b = Cast<to = 9>(done)  go = Not(b)  m = Where(go, a, zero)",
    "learned start": """keep = Sub(one, done)  kept = Mul(a, keep)
        fresh = Mul(done, start)  m = Add(kept, fresh)""",
    "branch": """b = Cast<to = 9>(done)  m = If(b) <
        then_branch = t () => (float[] r) { r = Identity(start) },
        else_branch = e () => (float[] r) { r = Identity(a) }>""",
}


@pytest.mark.parametrize("mask", MASKS)
def test_finds_state_behind_each_form_of_mask(
    client: reflexd.Client, mask: str
) -> None:
    file = written(
        f"""(float[1,1,3] x, float[1,1,4] a, float[1,1] done) => (float[] y, float[] z)
        <float one = {{1}}, float zero = {{0}}> {{
          {MASKS[mask]}
          all, z = GRU<hidden_size = 4>(x, w, u, , , m)  y = MatMul(z, head)
        }}""",
        w=(1, 12, 3),
        u=(1, 12, 4),
        head=(4, 2),
        start=(1, 1, 4),
    )
    check_served(client, upload(client, file), file, {"a": "z"}, ["y"])


BUFFERS = {
    "refilled at the start": """
        rest = Slice(a, one, four, one)  shifted = Concat<axis = 1>(rest, x)
        b = Cast<to = 9>(i)  z = Where(b, x, shifted)""",
    "gathered": "all = Concat<axis = 1>(x, a)  z = Gather<axis = 1>(all, newest)",
    "ring": """s = Shape(x)  place = Expand(i, s)
        z = ScatterElements<axis = 1>(a, place, x)""",
}


@pytest.mark.parametrize("buffer", BUFFERS)
def test_finds_histories_and_caches_without_names(
    client: reflexd.Client, buffer: str
) -> None:
    file = written(
        f"""(float[1,1,3] x, float[1,4,3] a, int64[1,1] i) => (float[] y, float[] z)
        <int64[1] one = {{1}}, int64[1] four = {{4}}, int64[4] newest = {{0,1,2,3}}> {{
          {BUFFERS[buffer]}
          flat = Flatten(z)  y = MatMul(flat, head)
        }}""",
        head=(12, 2),
    )
    check_served(client, upload(client, file), file, {"a": "z"}, ["y"])


LOOKALIKES = {
    "a correction that a gate blends in": """
        both = Concat<axis = 1>(x, a)  p = MatMul(both, w)  q = MatMul(both, v)
        g = Sigmoid(p)  n = Tanh(q)  d = Sub(a, n)  e = Mul(d, g)  z = Add(e, n)""",
    "features of two inputs": """
        both = Concat<axis = 1>(x, a)  p = MatMul(both, w)  z = Tanh(p)""",
    "an input with a part overwritten": """
        rest = Slice(a, three, four, one)  z = Concat<axis = 1>(x, rest)""",
}


@pytest.mark.parametrize("lookalike", LOOKALIKES)
def test_a_layer_that_resembles_a_cell_keeps_its_input(
    client: reflexd.Client, lookalike: str
) -> None:
    file = written(
        f"""(float[1,3] x, float[1,4] a) => (float[] y, float[] z)
        <int64[1] one = {{1}}, int64[1] three = {{3}}, int64[1] four = {{4}}> {{
          {LOOKALIKES[lookalike]}  y = MatMul(z, head)
        }}""",
        w=(7, 4),
        v=(7, 4),
        head=(4, 2),
    )
    model = upload(client, file)
    assert ports(client, model) == "x a -> y z"
    assert "state=INPUT=OUTPUT" in notices(client, model)


def test_finds_the_state_of_an_lstm_with_layer_norms(client: reflexd.Client) -> None:
    file = written(
        """(float[1,3] x, float[1,4] a, float[1,4] b) =>
        (float[] y, float[] h, float[] z) {
          both = Concat<axis = 1>(x, a)  sums = MatMul(both, w)
          normal = LayerNormalization(sums, wide)
          i0, f0, g0, o0 = Split<axis = 1, num_outputs = 4>(normal)
          i = Sigmoid(i0)  f = Sigmoid(f0)  g = Tanh(g0)  o = Sigmoid(o0)
          kept = Mul(f, b)  added = Mul(i, g)  z = Add(kept, added)
          even = LayerNormalization(z, narrow)  shown = Tanh(even)
          h = Mul(o, shown)  y = MatMul(h, head)
        }""",
        w=(7, 16),
        wide=(16,),
        narrow=(4,),
        head=(4, 2),
    )
    check_served(client, upload(client, file), file, {"a": "h", "b": "z"}, ["y"])


def test_lost_memory_is_refused_until_the_choice_is_made(
    client: reflexd.Client,
) -> None:
    path = fault("memory_lost")
    with pytest.raises(reflexd.InvalidArgumentError) as refusal:
        client.models.upload("lost", path)
    assert "--hidden-state carry" in str(refusal.value)
    assert "--hidden-state reset" in str(refusal.value)
    with pytest.raises(reflexd.NotFoundError):
        client.models.get("lost")
    with pytest.raises(reflexd.InvalidArgumentError, match="'carry' or 'reset'"):
        upload(client, path, hidden_state="keep")

    case = recorded_case("lost", path.with_suffix(".json"), path)
    carried = upload(client, path, hidden_state="carry")
    case.check(client.evaluate_all(carried, case.inputs))
    afresh = json.loads(path.with_suffix(".json").read_text())["outputs_if_reset"]
    actions = client.evaluate(upload(client, path, hidden_state="reset"), case.inputs)
    np.testing.assert_allclose(actions, array(afresh["actions"]), atol=1e-4)


def test_hidden_state_arrives_by_flag_and_by_reflexctl(
    serve: Any, tmp_path: Path
) -> None:
    path = fault("memory_lost")
    case = recorded_case("lost", path.with_suffix(".json"), path)
    server = serve("--model", f"a={path}", "--model-option", "a:hidden-state=carry")
    assert "--hidden-state" in server.ctl("upload", "b", path, check=False).stderr
    server.ctl("upload", "b", path, "--hidden-state", "carry")
    assert "lstm" in reflexctl("inspect", path, "--hidden-state", "carry").stdout
    # Its own export has the state as ports, and needs no option.
    exported = tmp_path / "ports.onnx"
    reflexctl("convert", path, "--hidden-state=carry", "--format=onnx", "-o", exported)
    server.ctl("upload", "c", exported)
    with reflexd.Client(server.address) as client:
        for model in "abc":
            case.check(client.evaluate_all(model, case.inputs))


CELLS = ["gru_cell", "lstm_cell", "rnn_cell", "rnn"]
KEPT_WHOLE = ["stacked_lstm", "gru", "written_lstm", "written_gru", "history"]
KEPT_WHOLE += ["rolled_history", "shifted_history", "newest_first_history"]


@pytest.mark.parametrize(
    "name",
    [f"traced_{name}" for name in CELLS + KEPT_WHOLE]
    + [f"dynamo_{name}" for name in KEPT_WHOLE]
    + ["traced_on_zeros"],
)
def test_carries_the_buffers_of_a_module_as_pytorch_does(
    client: reflexd.Client, name: str
) -> None:
    path = EXPORTS / f"{name}.onnx"
    with pytest.raises(reflexd.InvalidArgumentError, match="--hidden-state carry to"):
        upload(client, path)
    recorded = json.loads((EXPORTS / "memory.json").read_text())
    model = upload(client, path, hidden_state="carry")
    actions = client.evaluate(model, np.array(recorded["obs"], "f"))
    np.testing.assert_allclose(actions, recorded[name], atol=1e-5)


def writing_frames(*frames: int) -> bytes:
    """Writes x into each of those frames of a constant."""
    nodes = " ".join(
        f"at{i} = Constant<value = int64[1,2] {{0, {frame}}}>() "
        f"b{i + 1} = ScatterND(b{i}, at{i}, x)"
        for i, frame in enumerate(frames)
    )
    return written(
        f"""(float[1,3] x) => (float[] y) {{
          {nodes}  flat = Flatten(b{len(frames)})  y = MatMul(flat, head)
        }}""",
        b0=(1, 4, 3),
        head=(12, 2),
    )


def test_a_ring_buffer_whose_place_is_lost_can_only_be_reset(
    client: reflexd.Client,
) -> None:
    file = writing_frames(1)
    for choice in "", "carry":
        with pytest.raises(reflexd.InvalidArgumentError, match="too little of"):
            upload(client, file, hidden_state=choice)
    check_served(client, upload(client, file, hidden_state="reset"), file, {}, ["y"])


@pytest.mark.parametrize("frames", [(0, 1, 2, 3), (3, 2, 1, 0), (1, 3)])
def test_a_tensor_that_is_filled_frame_by_frame_is_no_history(
    client: reflexd.Client, frames: tuple[int, ...]
) -> None:
    file = writing_frames(*frames)
    check_served(client, upload(client, file), file, {}, ["y"])


def test_zeros_that_the_file_makes_are_padding(client: reflexd.Client) -> None:
    file = written(
        """(float[1,1,3] x) => (float[] y) <int64[3] shape = {1,3,3}> {
          zeros = ConstantOfShape(shape)  padded = Concat<axis = 1>(zeros, x)
          flat = Flatten(padded)  y = MatMul(flat, head)
        }""",
        head=(12, 2),
    )
    check_served(client, upload(client, file), file, {}, ["y"])


def test_carries_the_constant_of_a_flax_cell(client: reflexd.Client) -> None:
    path = EXPORTS / "linen_forgetful_gru.onnx"
    with pytest.raises(reflexd.InvalidArgumentError, match="--hidden-state carry to"):
        upload(client, path)
    # The same cell, with its state as ports.
    whole = (EXPORTS / "linen_gru.onnx").read_bytes()
    action, state = (port.name for port in onnx.load_from_string(whole).graph.output)
    inputs, outputs = run_alone(whole, {"in_1": state})
    model = upload(client, path, hidden_state="carry")
    actions = client.evaluate(model, inputs["in_0"][:, :, 0])
    np.testing.assert_allclose(actions, outputs[action][:, :, 0], atol=1e-4)


@pytest.mark.parametrize("name", ["dynamo_gru_cell", "dynamo_lstm_cell"])
def test_cannot_carry_a_cell_whose_weights_were_folded_away(
    client: reflexd.Client, name: str
) -> None:
    file = (EXPORTS / f"{name}.onnx").read_bytes()
    for choice in "", "carry":
        with pytest.raises(
            reflexd.InvalidArgumentError, match="too little of the cell"
        ):
            upload(client, file, hidden_state=choice)
    model = upload(client, file, hidden_state="reset")
    check_served(client, model, file, {}, ["action"])


def test_refuses_to_carry_where_it_finds_no_state(client: reflexd.Client) -> None:
    with pytest.raises(reflexd.InvalidArgumentError, match="no state was found"):
        upload(client, EXPORTS / "dynamo_rnn_cell.onnx", hidden_state="carry")


def gru_step(inputs: str, start: str, outputs: str = "", rows: int = 1) -> bytes:
    return written(
        f"""(float[{rows},3] x {inputs}) => (float[] y {outputs})
        <int64[1] zero = {{0}}> {{
          step = Unsqueeze(x, zero)  {start}
          all, z = GRU<hidden_size = 4>(step, w, u, , , {"m" if start else ""})
          h = Squeeze(z, zero)  y = MatMul(h, head)
        }}""",
        w=(1, 12, 3),
        u=(1, 12, 4),
        head=(4, 2),
        start=(1, 1, 4),
    )


@pytest.mark.parametrize(
    "file",
    [
        gru_step("", ""),
        gru_step("", "", rows=8),
        gru_step(", float[1,1,4] a", "m = Identity(a)"),
    ],
    ids=["no first state", "a fixed batch", "an input without an output"],
)
def test_carries_a_node_as_if_its_state_were_ports(
    client: reflexd.Client, file: bytes
) -> None:
    whole = gru_step(", float[1,1,4] a", "m = Identity(a)", ", float[] z")
    inputs, outputs = run_alone(whole, {"a": "z"})
    model = upload(client, file, hidden_state="carry")
    actions = client.evaluate(model, inputs["x"][:, :, 0])
    np.testing.assert_allclose(actions, outputs["y"][:, :, 0], atol=1e-4)


def test_refuses_a_constant_state_behind_a_mask(client: reflexd.Client) -> None:
    file = gru_step(", float[1,1] keep", "m = Mul(start, keep)")
    with pytest.raises(reflexd.InvalidArgumentError, match="--hidden-state reset"):
        upload(client, file)


WINDOWS = {
    "one node": "all, z = GRU<hidden_size = 4>(x, w, u, , , start)",
    "a node for each step": """
        all0, h = GRU<hidden_size = 4>(x0, w, u, , , start)
        all1, z = GRU<hidden_size = 4>(x1, w, u, , , h)""",
    "spelled out": """
        a0 = MatMul(x0, v)  b0 = MatMul(start, r)  s0 = Add(a0, b0)  h = Tanh(s0)
        a1 = MatMul(x1, v)  b1 = MatMul(h, r)  s1 = Add(a1, b1)  z = Tanh(s1)""",
    "a product of constants as weights": """
        merged = MatMul(u, low)  all, z = GRU<hidden_size = 4>(x, merged, u)""",
}


@pytest.mark.parametrize("window", WINDOWS)
def test_a_cell_over_a_window_has_no_memory_to_lose(
    client: reflexd.Client, window: str
) -> None:
    file = written(
        f"""(float[2,1,3] x) => (float[] y) {{
          x0, x1 = Split<num_outputs = 2>(x)  {WINDOWS[window]}  y = MatMul(z, head)
        }}""",
        w=(1, 12, 3),
        u=(1, 12, 4),
        v=(3, 4),
        r=(4, 4),
        low=(4, 3),
        head=(4, 2),
        start=(1, 1, 4),
    )
    check_served(client, upload(client, file), file, {}, ["y"])


@pytest.mark.parametrize(
    "attention",
    [
        "y = Attention(x, x, x, seen)",
        "y = Attention<is_causal = 1>(x, x, x, seen)",
        "offsets = Where(seen, zero, never)  y = Attention(x, x, x, offsets)",
    ],
)
def test_a_query_that_sees_no_key_gets_zeros(
    client: reflexd.Client, attention: str
) -> None:
    file = written(f"""(float[1,1,2,2] x, bool[1,1,2,2] seen) => (float[] y)
      <float zero = {{0}}, float never = {{-inf}}> {{ {attention} }}""")
    x = np.array([[1, 2], [3, 4]], "f").reshape(1, 1, 1, 2, 2)
    seen = np.array([[0, 0], [1, 0]], "f").reshape(x.shape)
    y = client.evaluate(upload(client, file), {"x": x, "seen": seen})
    assert y.ravel().tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize("causal", [0, 1])
def test_attention_without_a_mask_is_one_layer(tmp_path: Path, causal: int) -> None:
    path = tmp_path / "attention.onnx"
    path.write_bytes(
        written(f"""(float[1,2,3,4] x) => (float[] y) {{
          y = Attention<is_causal = {causal}>(x, x, x)
        }}""")
    )
    layers = json.loads(reflexctl("inspect", path, "--json").stdout)["layers"]
    assert {layer["type"] for layer in layers} - {"reshape"} == {"attention"}
