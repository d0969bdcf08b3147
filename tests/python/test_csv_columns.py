"""A CSV's columns go by name where its header names the model's ports."""

import json

import numpy as np
import pytest

import reflexd
from export_cases import describe

SPEEDS = [0.5, 1, -1, 0.25]
SGD = "--optimizer=sgd", "--learning-rate=0.6", "--epochs=400", "--publish"


@pytest.fixture
def model(server, tmp_path):
    """model(inputs, layers, outputs) uploads one, and returns its name."""

    def upload(inputs, layers, outputs=("torque",)):
        path = describe(
            tmp_path,
            "model",
            inputs=[{"name": name, "shape": [n]} for name, n in inputs.items()],
            layers=[*layers[:-1], layers[-1] | {"name": "last"}],
            outputs=[{"name": name, "value": "last"} for name in outputs],
        )
        server.ctl("upload", tmp_path.name, path)
        return tmp_path.name

    return upload


@pytest.fixture
def motor(model):
    line = {"type": "dense", "out": 1, "parameters": {"weights": 1, "bias": 0}}
    return model({"speed": 1}, [line])


def write(folder, header, rows):
    path = folder / "data.csv"
    path.write_text("\n".join([header, *(",".join(map(str, r)) for r in rows)]))
    return path


def evaluate(server, model, inputs):
    with reflexd.Client(server.address) as client:
        return client.evaluate(model, inputs).ravel()


@pytest.mark.parametrize(
    ("header", "options", "gain"),
    [
        ("torque,speed", [], 4),
        ("# torque,speed", [], 4),
        ("Torque (Nm),Speed [rad/s]", [], 4),
        ("torque,speed", ["--columns=1-2"], 4),
        ("torque,speed", ["--columns=torque,speed"], 0.25),
        ("a,b", [], 0.25),
    ],
)
def test_training_goes_by_name(server, motor, tmp_path, header, options, gain):
    data = write(tmp_path, header, [(x, x / 4) for x in SPEEDS])
    server.ctl("train", motor, "--data", data, *SGD, *options)
    assert evaluate(server, motor, [[1.0]]) == pytest.approx([gain], abs=1e-3)


def test_training_skips_other_columns_and_masked_rows(server, motor, tmp_path):
    rows = [("10:00", 4 * x, 1, x) for x in SPEEDS] + [("10:01", 9, 0, 0)]
    data = write(tmp_path, "time,torque,mask,speed", rows)
    assert "'time'" in server.ctl("train", motor, "--data", data, *SGD).stderr
    assert evaluate(server, motor, [[1.0]]) == pytest.approx([4], abs=1e-3)


def test_a_class_may_be_one_named_column(server, model, tmp_path):
    name = model({"speed": 1}, [{"type": "dense", "out": 2}], ["gear"])
    data = write(tmp_path, "gear,speed", [(0, -1), (1, 1)])
    server.ctl("train", name, "--data", data, "--loss=cross-entropy", *SGD)
    logits = evaluate(server, name, [[-1.0], [1.0]]).reshape(2, 2)
    assert logits.argmax(1).tolist() == [0, 1]


def test_a_header_that_contradicts_the_order_is_refused(server, motor, tmp_path):
    data = write(tmp_path, "torque,velocity", [(4, 1)])
    result = server.ctl("train", motor, "--data", data, *SGD, check=False)
    assert result.returncode == 1
    assert "'speed'" in result.stderr and "--columns" in result.stderr
    with reflexd.Client(server.address) as client:
        assert len(client.models.get(motor).versions) == 1


def test_analysis_takes_inputs_and_targets_by_name(server, model, tmp_path):
    parameters = {"weights": [[1, 10, 100]], "bias": 0}
    layers = [
        {"type": "concat", "inputs": ["joints", "goal"]},
        {"type": "dense", "out": 1, "parameters": parameters},
    ]
    name = model({"joints": 2, "goal": 1}, layers)
    data = write(tmp_path, "torque,goal,joints_1,joints_0", [(319, 3, 2, 1)])
    reply = json.loads(server.ctl("analyze", name, "--data", data, "--json").stdout)
    assert reply["loss"] == (321 - 319) ** 2


@pytest.mark.parametrize(
    ("layer", "header", "means"),
    [
        ("both", "joints_0,joints_1,goal", [6, 2, 4]),
        ("both", "joints[1],goal,joints[0]", [4, 6, 2]),
        ("alone", "joints_1,goal,joints_0", [6, 2]),
    ],
)
def test_statistics_follow_the_inputs_of_the_layer(
    server, model, tmp_path, layer, header, means
):
    layers = [
        {"type": "standardize", "name": "alone", "inputs": ["joints"]},
        {"type": "concat", "inputs": ["goal", "joints"]},
        {"type": "standardize", "name": "both"},
        {"type": "concat", "inputs": ["alone", "both"]},
    ]
    name = model({"joints": 2, "goal": 1}, layers)
    data = write(tmp_path, header, [(1, 2, 3), (3, 6, 9)])
    options = "--layer", layer, "--prior-count=0", "--json"
    reply = server.ctl("normalization", "update", name, data, *options)
    np.testing.assert_allclose(json.loads(reply.stdout)["mean"], means)
