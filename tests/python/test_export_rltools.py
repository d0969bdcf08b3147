"""Exported RLtools checkpoints, beside RLtools' own and imported again."""

import json

import h5py
import numpy as np
import pytest

from export_cases import case_name, convert, corpus_cases, describe, inspect, refusal
from harness import corpus, reflexctl

VECTOR = [{"shape": [4]}]
IMAGE = [{"shape": [6, 6, 2]}]
DENSE = {"type": "dense", "out": 4}
CONV = {"type": "convolution", "filters": 2, "kernel": [3, 3], "padding": [1, 1]}
RELU = {"activation": "relu"}


def contents(path):
    """The attributes and the values of what /actor holds, in today's layout."""
    found = {}

    def add(name, entry):
        name = name.replace("hidden_layer_", "hidden_layers/")
        if isinstance(entry, h5py.Dataset):
            flat = entry.shape[0] == 1 and not name.endswith("age/value")
            found[name] = (entry[0] if flat and entry.ndim == 2 else entry[:]).tolist()
        elif entry.attrs:
            found[name] = dict(entry.attrs)

    with h5py.File(path) as file:
        add("", file["actor"])
        file["actor"].visititems(add)
    return found


def weights(model, folder):
    """All that the import made of a file, without the old names of hidden layers."""
    text = convert(model, "json", folder / "m.json").read_text()
    return json.loads(text.replace("hidden_layer_", "hidden_layers/"))


@pytest.mark.parametrize("case", corpus_cases("rltools"), ids=case_name)
def test_corpus_comes_back_unchanged(case, tmp_path):
    path = convert(case.model, "rltools", tmp_path / "m.h5")
    assert weights(path, tmp_path) == weights(case.model, tmp_path)
    assert convert(path, "rltools", tmp_path / "2.h5").read_bytes() == path.read_bytes()
    if case.model.suffix == ".h5":
        # RLtools finds each parameter by its path, and needs its exact shape.
        ours, theirs = contents(path), contents(case.model)
        needed = [name for name in theirs if name.endswith("/parameters")]
        assert set(needed) <= set(ours)
        for name in set(ours) & set(theirs):
            if isinstance(ours[name], dict):
                assert theirs[name].items() <= ours[name].items(), name
            else:
                np.testing.assert_array_equal(
                    ours[name], np.float32(theirs[name]), name, strict=False
                )
                assert np.shape(ours[name]) == np.shape(theirs[name]), name


def test_agents_come_back_where_rltools_looks_for_them(tmp_path):
    theirs = corpus("faults/agents.h5")
    ours = convert(theirs, "rltools", tmp_path / "m.h5")
    assert contents(ours) == contents(theirs)

    # Reflexd 0.1 exported them without RLtools' group around the content.
    with h5py.File(ours, "r+") as file:
        file.move("actor/multi_agent_wrapper/content", "actor/content")
        del file["actor/multi_agent_wrapper"]
    assert contents(convert(ours, "rltools", tmp_path / "2.h5")) == contents(theirs)


MODELS = {
    "fast_gru": (
        VECTOR,
        [
            {"type": "standardize"},
            DENSE | {"activation": "gelu_rltools", "bias": False},
            {"type": "dropout", "rate": 0.5},
            {"type": "gru", "hidden": 8, "fast_tanh": True},
            {"type": "gru", "hidden": 4, "parameters": {"initial_h": 0.5}},
            {"type": "sample_and_squash"},
        ],
    ),
    "resnet": (
        [{"shape": [72]}],
        [
            {"type": "reshape", "name": "x", "shape": [6, 6, 2]},
            CONV | RELU,
            CONV | {"name": "main"},
            {"type": "add", "name": "y", "inputs": ["main", "x"], **RELU},
            CONV | {"stride": 2},
            {"type": "batch_norm", **RELU},
            CONV | {"name": "deep"},
            CONV | {"name": "down", "inputs": ["y"], "stride": 2},
            {"type": "add", "inputs": ["down", "deep"], **RELU},
            {"type": "reduce", "method": "mean", "axes": [0, 1]},
        ],
    ),
    "parallel": (
        [{"name": "camera", **IMAGE[0]}, {"name": "joints", "shape": [3]}],
        [
            {"type": "pool", "kernel": 2},
            {"type": "flat", "name": "a"},
            DENSE | {"name": "b", "inputs": ["joints"]},
            {"type": "concat", "inputs": ["b", "a"]},
            DENSE,
            {"type": "bound", "parameters": {"lower": -1, "upper": 1}},
        ],
    ),
    "agents": (
        [{"shape": [6]}],
        [{"type": "reshape", "shape": [2, 3]}, DENSE | RELU, DENSE, {"type": "flat"}],
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_other_models_get_an_example_and_import(name, tmp_path):
    inputs, layers = MODELS[name]
    model = describe(tmp_path, name, inputs=inputs, layers=layers)
    path = convert(model, "rltools", tmp_path / "m.h5")
    info = inspect(path)
    assert info["example_replayed"]
    assert convert(path, "rltools", tmp_path / "2.h5").read_bytes() == path.read_bytes()
    fast = [x["options"]["fast_tanh"] for x in info["layers"] if x["type"] == "gru"]
    assert fast == (["true", "false"] if name == "fast_gru" else [])


def test_a_described_multi_agent_model_is_the_wrapper_itself(tmp_path):
    inputs, layers = MODELS["agents"]
    model = describe(tmp_path, "m", inputs=inputs, layers=layers)
    written = contents(convert(model, "rltools", tmp_path / "m.h5"))
    assert "multi_agent_wrapper/content/layers/1/weights/parameters" in written


def test_says_what_the_file_does_not_record(tmp_path):
    for name, notice in ("fast_gru", "FAST_TANH"), ("parallel", "'joints', 'camera'"):
        inputs, layers = MODELS[name]
        model = describe(tmp_path, name, inputs=inputs, layers=layers)
        result = reflexctl("convert", model, "--format=rltools", "-o", tmp_path / "m")
        assert notice in result.stderr


@pytest.mark.parametrize(
    ("inputs", "layer", "why"),
    [
        (VECTOR, {"type": "lstm", "hidden": 2}, "(lstm)"),
        (VECTOR, {"type": "layer_norm"}, "(layer_norm)"),
        (VECTOR, {"type": "activation", "function": "elu"}, "no elu"),
        (VECTOR, {"type": "activation", "function": "gelu"}, "no gelu,"),
        (VECTOR, {"type": "batch_norm"}, "only after a convolution"),
        (VECTOR, {"type": "bound", "parameters": {"lower": 0}}, "[-1, 1]"),
        (VECTOR, {"type": "concat", "inputs": ["first", "input"]}, "only one branch"),
        (IMAGE, CONV | {"dilation": 2}, "dilation"),
        (IMAGE, CONV | {"groups": 2}, "groups"),
        (IMAGE, {"type": "pool", "kernel": 2, "method": "average"}, "whole image"),
    ],
)
def test_refusal_names_the_layer(inputs, layer, why, tmp_path):
    layers = [DENSE | {"name": "first"}, layer | {"name": "culprit"}, DENSE]
    model = describe(tmp_path, "m", inputs=inputs, layers=layers)
    message = refusal(model, "rltools", tmp_path)
    assert "layer 'culprit'" in message and why in message


def test_refuses_other_ports(tmp_path):
    outputs = [{"name": name, "value": "it"} for name in ("action", "value")]
    layers = [DENSE | {"name": "it"}]
    two = describe(tmp_path, "two", inputs=VECTOR, layers=layers, outputs=outputs)
    assert "output 'value'" in refusal(two, "rltools", tmp_path)
    lines = describe(tmp_path, "lines", inputs=[{"shape": [3, 4]}], layers=layers)
    assert "input 'input' of shape [3, 4]" in refusal(lines, "rltools", tmp_path)


def test_a_log_std_that_is_no_list_of_numbers_costs_no_other_metadata(tmp_path):
    model = {"inputs": VECTOR, "seed": 1, "layers": [DENSE]}
    model["metadata"] = {"log_std": "unknown", "meta": "kept"}
    (tmp_path / "m.json").write_text(json.dumps(model))
    exported = convert(tmp_path / "m.json", "rltools", tmp_path / "m.h5")
    assert contents(exported)[""]["meta"] in ("kept", b"kept")
