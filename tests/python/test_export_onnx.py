"""Exported ONNX, in ONNX Runtime and back in Reflexd."""

import numpy as np
import onnx
import pytest

from export_cases import (
    case_name,
    convert,
    corpus_cases,
    describe,
    inspect,
    layer_cases,
    onnx_fixtures,
    refusal,
)
from export_runtimes import run_onnx


def ports(info):
    return [info["inputs"], info["outputs"], len(info["states"])]


def served(client, name, path, inputs):
    client.models.upload(name, path)
    return client.evaluate_all(name, inputs)


def test_every_layer_matches_pytorch(tmp_path):
    for case in layer_cases(tmp_path):
        if '"indices": true' in case.model.read_text():
            assert "layer 'it' (" in refusal(case.model, "onnx", tmp_path)
            continue
        path = convert(case.model, "onnx", tmp_path / "m.onnx")
        case.check(run_onnx(path, case.inputs))


@pytest.mark.parametrize("case", corpus_cases() + onnx_fixtures(), ids=case_name)
def test_matches_and_imports_again(case, tmp_path, client):
    path = convert(case.model, "onnx", tmp_path / "m.onnx")
    case.check(run_onnx(path, case.inputs))
    case.check(served(client, case.name, path, case.inputs))
    before, after = inspect(case.model), inspect(path)
    assert ports(after) == ports(before)
    assert after["metadata"] == before["metadata"]
    for kind in "gru", "lstm", "standardize":
        if case.name != "gru_fast_tanh" and not case.name.startswith("ops_"):
            assert [x["type"] for x in after["layers"]].count(kind) == [
                x["type"] for x in before["layers"]
            ].count(kind)


def test_types_names_and_constants(tmp_path, client):
    model = describe(
        tmp_path,
        "odd",
        inputs=[
            {"name": "x", "shape": [2], "dtype": "uint8"},
            {"name": "s_in", "shape": [], "dtype": "bool"},
        ],
        states=[
            {"name": "s", "shape": [2], "initial": 3, "next": "sum"},
            {"name": "next_a", "shape": [2], "next": "fixed"},
        ],
        layers=[
            {
                "type": "constant",
                "name": "fixed",
                "shape": [2],
                "parameters": {"value": 5},
            },
            {"type": "add", "name": "sum", "inputs": ["s", "x", "next_a"]},
            {"type": "concat", "name": "joined", "inputs": ["fixed", "sum"]},
        ],
        outputs=[
            {"name": "x", "value": "joined", "dtype": "int64"},
            {"name": "constant", "value": "fixed"},
            {"name": "flag", "value": "s_in", "dtype": "bool"},
        ],
    )
    path = convert(model, "onnx", tmp_path / "m.onnx")
    for port in onnx.load(path).graph.output:
        assert port.type.tensor_type.shape.dim[0].dim_param == "batch"
    inputs = {"x": np.ones((2, 3, 2), np.float32), "s_in": np.ones((2, 3), np.float32)}
    runtime = run_onnx(path, inputs)
    assert (runtime["x_output"].dtype, runtime["flag"].dtype) == (np.int64, bool)
    for y in runtime, served(client, "odd", path, inputs):
        assert y["x_output"].tolist() == [[[5, 5, 4, 4]] * 3, [[5, 5, 10, 10]] * 3]
        assert y["constant"].tolist() == [[[5, 5]] * 3] * 2
        assert y["flag"].tolist() == [[1] * 3] * 2


def test_random_moves_match_numpy(tmp_path):
    """The writer recovers each of these from strides, after axes have merged."""
    random = np.random.default_rng(0)
    x = random.normal(size=(1, 2, 48)).astype(np.float32)
    layers, expected = [], {}
    for n in range(250):
        shape = [
            int(i) for i in random.permutation([[1, 2, 4, 6], [1, 1, 6, 8]][n % 2])
        ]
        y = x.reshape(1, 2, *shape)
        axis = int(random.integers(4))
        if n % 5 == 0:
            axes = random.permutation(4)
            layer = {"type": "transpose", "axes": axes.tolist()}
            y = y.transpose(0, 1, *(axes + 2))
        elif n % 5 == 1:
            before, after = random.integers(2, size=(2, 4)).tolist()
            layer = {"type": "pad", "before": before, "after": after, "value": 7}
            pads = [(0, 0), (0, 0), *zip(before, after, strict=True)]
            y = np.pad(y, pads, constant_values=7)
        elif n % 5 == 2:
            layer = {"type": "concat", "axis": axis, "inputs": [f"r{n}"] * 3}
            y = np.concatenate([y] * 3, axis + 2)
        else:
            start = int(random.integers(shape[axis]))
            step = int(random.choice([-3, -1, 1, 2, 3]))
            places = range(shape[axis])[start::step][: random.integers(1, 9)]
            layer = {"type": "slice", "axis": axis, "start": start, "step": step}
            layer["count"] = len(places)
            y = y.take(places, axis + 2)
        layers += [
            {"type": "reshape", "name": f"r{n}", "inputs": ["input"], "shape": shape},
            {"name": f"y{n}", **layer},
        ]
        expected[f"y{n}"] = y
    outputs = [{"name": name, "value": name} for name in expected]
    model = describe(
        tmp_path, "moves", inputs=[{"shape": [48]}], layers=layers, outputs=outputs
    )
    actual = run_onnx(convert(model, "onnx", tmp_path / "m.onnx"), {"input": x})
    for name, y in expected.items():
        np.testing.assert_array_equal(actual[name], y, err_msg=name)
