"""What an ONNX file may declare in its metadata, on files that are written by hand."""

import base64
import hashlib

import numpy as np
import onnx
import onnx.parser
import pytest

import reflexd
from harness import emulated_gpu

# A leaky sum of standardized inputs, with the state under names that suggest none.
GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
policy (float[1,2] x, float[1,2] a)
    => (float[1,2] torque, float[1,2] gain, float[1,2] b)
<float[2] mean = {1, -2}, float[2] std = {2, 4}, float half = {0.5}> {
    centred = Sub(x, mean)
    scaled = Div(centred, std)
    kept = Mul(a, half)
    b = Add(kept, scaled)
    torque = Tanh(b)
    gain = Abs(b)
}
"""
MEAN, STD, START = np.array([1, -2]), np.array([2, 4]), np.array([0.25, -1])
INPUTS = np.random.default_rng(0).normal(size=(5, 3, 2)).astype(np.float32)


def floats(values):
    return base64.b64encode(np.asarray(values, "<f4").tobytes()).decode()


def sums():
    state, results = START, []
    for x in INPUTS:
        state = state / 2 + (x - MEAN) / STD
        results.append(state)
    return np.array(results)


def with_entries(model, entries):
    props = {f"reflexd.{k}": v for k, v in entries.items() if v is not None}
    onnx.helper.set_model_props(model, props)
    return model.SerializeToString()


def annotated(changes=None):
    entries = {
        "action": "torque",
        "state.a": "b",
        "initial.a": floats(START),
        "normalizer.0": f"300 {floats(MEAN)}",
        "example.steps": "5",
        "example.rows": "3",
        "example.weights": hashlib.sha256(np.float32([0.5, *MEAN, *STD])).hexdigest(),
        "example.input.x": floats(INPUTS),
        "example.output.torque": floats(np.tanh(sums())),
        "example.output.gain": floats(np.abs(sums())),
        "notice.00": "It was made by hand.",
    }
    return with_entries(onnx.parser.parse_model(GRAPH), entries | (changes or {}))


def test_the_declared_state_and_count_are_used(client, server):
    assert list(client.models.upload("used", annotated()).notices) == [
        "It was made by hand."
    ]
    assert np.allclose(client.evaluate("used", INPUTS), np.tanh(sums()), atol=1e-6)
    assert dict(client.models.get("used").metadata) == {"reflexd.action": "torque"}
    assert "torque [2] (the action), gain [2]" in server.ctl("describe", "used").stdout

    samples = np.random.default_rng(1).normal(3, 1, size=(100, 2))
    client.models.update_normalization("used", samples)
    mean = client.models.get_normalization("used").mean
    assert np.allclose(mean, (300 * MEAN + samples.sum(0)) / 400, atol=1e-5)


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"example.output.gain": floats(np.abs(sums()) + 0.01)}, "own example.*'gain'"),
        ({"example.weights": "0" * 64}, "weights do not match its own example"),
        ({"initial.a": None}, "own example"),
        ({"example.output.gain": None}, "example.output.gain' is missing"),
        ({"example.input.x": floats(INPUTS[:4])}, r"floats of shape \[5, 3, 2\]"),
        ({"example.input.x": "!"}, "not base64"),
        ({"example.input.x": floats(INPUTS * np.nan)}, "non-finite"),
        ({"example.steps": "0"}, "example.steps' must be"),
        ({"example.rows": None}, "example.rows' must be"),
        ({"example.steps": str(2**62)}, "floats of shape"),
        ({"initial.a": floats([1, 2, 3])}, "initial.a"),
        ({"initial.a": floats([np.nan, 0])}, "finite"),
        ({"state.a": "nothing"}, "no served output"),
        ({"normalizer.0": f"nan {floats(MEAN)}"}, "count of rows"),
    ],
)
def test_annotations_that_do_not_fit_are_refused(changes, cause, client):
    with pytest.raises(reflexd.InvalidArgumentError, match=cause):
        client.models.upload("refused", annotated(changes))


def test_import_options_cannot_contradict_the_file(client):
    with pytest.raises(reflexd.InvalidArgumentError, match="takes no import options"):
        client.models.upload(
            "refused", annotated(), onnx=reflexd.v1.OnnxOptions(not_state=["a"])
        )


def test_an_attachment_is_kept_but_not_sent_with_a_description(serve):
    critic = base64.b64encode(bytes(6 << 20)).decode()  # Beyond a reply's limit.
    server = serve()
    with reflexd.Client(server.address) as client:
        client.models.upload("kept", annotated({"attachment.critic": critic}))
    with reflexd.Client(server.restart().address) as client:
        info = client.models.get("kept")
        exported = onnx.load_from_string(
            client.models.download("kept", format="onnx").data
        )
    assert info.outputs[0].is_action and not info.outputs[1].is_action
    assert info.metadata["reflexd.attachment.critic"].startswith("a model of 6")
    assert {x.key: x.value for x in exported.metadata_props} == {
        "reflexd.action": "torque",
        "reflexd.attachment.critic": critic,
    }


def needs_every_bit(width):
    """A layer that subtracts two weights which 16 bits cannot tell apart.

    Only inputs like its example's reach those weights, so a check on made-up inputs
    passes, and nudging the inputs moves nothing.
    """
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        policy (float[1,{width}] x) => (float[1,{width}] y)
        <float far = {{1000}}, float one = {{1}}> {{
            beyond = Sub(x, far)
            positive = Relu(beyond)
            gate = Min(positive, one)
            y = MatMul(gate, weights)
        }}
    """)
    weights = np.zeros((width, width), np.float32)
    weights[0], weights[1] = 4097, -4096
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    example = {"steps": "1", "rows": "1", "input.x": floats(np.full(width, 2000))}
    example["output.y"] = floats(np.ones(width))
    return with_entries(model, {f"example.{k}": v for k, v in example.items()})


def test_the_example_is_replayed_in_the_serving_precision(client):
    # The CPU narrows the weights of large layers only.
    narrow = reflexd.v1.ModelSettings(precision="bf16")
    assert client.models.upload("tolerant", annotated(), settings=narrow).active
    assert client.models.upload("exact", needs_every_bit(1024)).active
    with pytest.raises(
        reflexd.FailedPreconditionError,
        match="'cpu' in bf16.*own example.*precision=fp32",
    ):
        client.models.upload("exact", needs_every_bit(1024), settings=narrow)
    assert len(client.models.get("exact").versions) == 1


def test_the_example_is_replayed_on_the_serving_device(serve):
    server = serve("--device=cuda", env=emulated_gpu())
    with reflexd.Client(server.address) as client:
        client.models.upload("tolerant", annotated())
        assert client.models.get("tolerant").placement.device == "cuda"
        narrow = reflexd.v1.ModelSettings(precision="bf16")
        with pytest.raises(
            reflexd.FailedPreconditionError, match="'cuda' in bf16.*own example"
        ):
            client.models.upload("exact", needs_every_bit(32), settings=narrow)
