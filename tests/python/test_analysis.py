"""AnalyzeModel through `reflexctl analyze`, held to NumPy and to PyTorch."""

import json

import numpy as np
import pytest

from export_cases import array, describe, torch_layers

RANDOM = np.random.default_rng(0)
W1, B1, W2 = (RANDOM.normal(size=s).astype(np.float32) for s in [(5, 3), 5, (2, 5)])
X, TARGET = (RANDOM.normal(size=s).astype(np.float32) for s in [(7, 3), (7, 2)])


def dense(name, weights, bias=0):
    parameters = {"weights": weights.tolist(), "bias": np.asarray(bias).tolist()}
    return {
        "type": "dense",
        "name": name,
        "out": len(weights),
        "parameters": parameters,
    }


def activation(name, function):
    return {"type": "activation", "name": name, "function": function}


MLP = [dense("hidden", W1, B1), activation("relu", "relu"), dense("head", W2)]


class Analyst:
    def __init__(self, server, folder):
        self.server, self.folder = server, folder

    def upload(self, name, layers, size=3, **model):
        model = {"inputs": [{"shape": [size]}], "layers": layers} | model
        path = describe(self.folder, "m", **model)
        self.server.ctl("upload", name, path, "--allow-port-change")

    def run(self, *flags, data=None, check=True):
        if data is not None:
            np.savez(self.folder / "data.npz", **data)
            flags = [*flags, "--data", self.folder / "data.npz"]
        return self.server.ctl("analyze", *flags, check=check)

    def json(self, *flags, data=None):
        """The reply, and its tensors by `layer` and `layer.parameter`."""
        reply = json.loads(self.run(*flags, "--json", data=data).stdout)
        tensors = {}
        for layer in reply["layers"]:
            tensors |= {t["name"]: t for t in layer["outputs"]}
            tensors |= {f"{layer['name']}.{t['name']}": t for t in layer["parameters"]}
        return reply, tensors


@pytest.fixture(scope="module")
def analyst(serve_module, tmp_path_factory):
    analyst = Analyst(serve_module(), tmp_path_factory.mktemp("analysis"))
    analyst.upload("mlp", MLP)
    return analyst


def assert_summarizes(summary, values, atol=1e-5):
    values = np.ravel(values).astype(np.float64)
    assert int(summary["count"]) == values.size
    np.testing.assert_allclose(
        [summary[figure] for figure in ("min", "max", "mean", "stddev", "norm")],
        [
            values.min(),
            values.max(),
            values.mean(),
            values.std(),
            np.linalg.norm(values),
        ],
        atol=atol,
        rtol=1e-5,
    )
    if summary["values"]:
        np.testing.assert_allclose(summary["values"], values, atol=atol, rtol=1e-5)


def test_parameters_and_shapes(analyst):
    reply, tensors = analyst.json("mlp")
    assert [layer["name"] for layer in reply["layers"]] == ["hidden", "relu", "head"]
    assert reply["layers"][0]["inputs"] == [{"name": "input", "shape": ["3"]}]
    assert tensors["hidden"] == {"name": "hidden", "shape": ["5"]}
    assert tensors["hidden.weights"]["shape"] == ["5", "3"]
    assert tensors["hidden.weights"]["summary"]["values"] == []
    assert_summarizes(tensors["hidden.weights"]["summary"], W1)
    assert tensors["head.bias"]["summary"]["zero_count"] == "2"
    assert "loss" not in reply


def test_activations_and_gradients_match_numpy(analyst):
    reply, tensors = analyst.json(
        "mlp", "--values", data={"input": X, "output": TARGET}
    )
    hidden = X @ W1.T + B1
    relu = np.maximum(hidden, 0)
    y = relu @ W2.T
    dy = 2 * (y - TARGET) / y.size
    dhidden = dy @ W2 * (hidden > 0)
    for name, values in {"hidden": hidden, "relu": relu, "head": y}.items():
        assert len(tensors[name]["summary"]["values"]) == values.size
        assert_summarizes(tensors[name]["summary"], values)
    gradients = {
        "head.weights": dy.T @ relu,
        "head.bias": dy.sum(0),
        "hidden.weights": dhidden.T @ X,
        "hidden.bias": dhidden.sum(0),
    }
    norm = np.sqrt(sum((g**2).sum() for g in gradients.values()))
    for name, g in (
        gradients | {"head": dy, "relu": dy @ W2, "hidden": dhidden}
    ).items():
        assert_summarizes(tensors[name]["gradient"], g)
    assert reply["loss"] == pytest.approx(((y - TARGET) ** 2).mean(), rel=1e-5)
    assert reply["gradient_norm"] == pytest.approx(norm, rel=1e-5)
    assert int(tensors["relu"]["summary"]["zero_count"]) == (hidden <= 0).sum()


def trains(entry):
    layers = entry["model"]["layers"]
    names = {f"{x['name']}.{p}" for x in layers for p in x.get("parameters", {})}
    return names & set(entry["expected"]) and len(entry["model"]["outputs"]) == 1


@pytest.mark.parametrize(
    "entry", list(filter(trains, torch_layers())), ids=lambda entry: entry["name"]
)
def test_gradients_match_pytorch(analyst, entry):
    model, expected = entry["model"], entry["expected"]
    name = entry["name"].replace(" ", "_")
    analyst.upload(name, **model)
    # The target for which the mean squared error has PyTorch's output gradient.
    y, dy = array(expected["output 0"]), array(entry["output_gradients"][0])
    data = {model["outputs"][0]["name"]: y - dy * y.size / 2}
    for port, values in zip(model["inputs"], entry["inputs"], strict=True):
        data[port["name"]] = array(values)
    reply, tensors = analyst.json(name, "--values", data=data)
    assert_summarizes(reply["layers"][-1]["outputs"][0]["summary"], y, 1e-4)
    checked = [key for key in expected if key in tensors]
    assert checked
    for key in checked:
        assert_summarizes(tensors[key]["gradient"], array(expected[key]), 1e-4)


def test_gradient_of_a_reshape_and_of_a_dead_end(analyst):
    layers = [
        dense("a", W1),
        {"type": "reshape", "name": "same", "shape": [5]},
        activation("unused", "tanh"),
        {"type": "add", "inputs": ["a", "same"]},
    ]
    analyst.upload("fork", layers)
    _, tensors = analyst.json("fork", data={"input": X, "output": np.zeros((7, 5))})
    dy = 2 * (2 * X @ W1.T) / 35
    assert_summarizes(tensors["same"]["gradient"], dy)
    assert_summarizes(tensors["a"]["gradient"], 2 * dy)
    assert "summary" in tensors["unused"] and "gradient" not in tensors["unused"]


def test_cross_entropy_of_class_numbers(analyst):
    analyst.upload("classes", [dense("logits", W1), activation("p", "softmax")])
    flags = ["--input", "1,2,3", "--target", "4", "--loss", "cross-entropy"]
    reply, tensors = analyst.json("classes", *flags)
    p = np.exp(W1 @ [1, 2, 3])
    p /= p.sum()
    assert reply["loss"] == pytest.approx(-np.log(p[4]), rel=1e-4)
    assert_summarizes(tensors["logits"]["gradient"], p - np.eye(5)[4])


def test_finds_the_first_non_finite_layer(analyst):
    analyst.upload("logs", [activation("log", "log"), dense("head", W1)])
    reply, tensors = analyst.json("logs", "--input", "-1,0,1", "--values")
    assert reply["first_non_finite_layer"] == "log"
    summary = tensors["log"]["summary"]
    assert summary["values"] == ["NaN", "-Infinity", 0]
    assert (summary["nan_count"], summary["infinite_count"]) == ("1", "1")
    assert (summary["min"], summary["max"]) == (0, 0)
    assert "1 NaN, 1 inf" in analyst.run("logs", "--input", "-1,0,1").stdout


def test_difference_between_versions(analyst):
    analyst.upload("two", [*MLP, activation("gone", "tanh")])
    newer = [dense("hidden", W1, B1), activation("relu", "elu"), dense("head", 2 * W2)]
    analyst.upload("two", [*newer, activation("new", "tanh")])
    reply, tensors = analyst.json("two", "--baseline", 1, data={"input": X})
    changes = {x["name"]: x["change"].split("_")[-1] for x in reply["layers"]}
    assert changes == {
        "hidden": "SAME",
        "relu": "STRUCTURE",
        "head": "PARAMETERS",
        "new": "ADDED",
        "gone": "REMOVED",
    }
    assert_summarizes(tensors["hidden.weights"]["difference"], 0 * W1)
    assert_summarizes(tensors["head.weights"]["difference"], W2)
    below = np.minimum(X @ W1.T + B1, 0)
    assert_summarizes(tensors["relu"]["difference"], np.expm1(below))

    table = analyst.run("two", "--baseline", 1, "--layer", "hea*").stdout
    assert "DIFF NORM" in table and "GRADIENT" not in table and "hidden" not in table
    weights = next(line for line in table.splitlines() if "weights" in line)
    assert weights.split()[-2:] == [
        f"{x:.4g}" for x in (abs(W2).max(), np.linalg.norm(W2))
    ]

    analyst.upload("two", [dense("hidden", W2)], size=5)
    reply, tensors = analyst.json("two", "--baseline", 1, "--input", "1 2 3 4 5")
    assert (
        "other ports" in reply["notices"][0] and "difference" not in tensors["hidden"]
    )


def test_current_statistics_and_a_table_as_one_sequence(analyst, tmp_path):
    history = {"type": "history", "name": "last", "length": 2}
    analyst.upload("seq", [{"type": "standardize"}, history])
    csv = tmp_path / "x.csv"
    np.savetxt(csv, X, delimiter=",")
    analyst.server.ctl("normalization", "update", "seq", csv, "--rule", "batch-average")
    reply, tensors = analyst.json("seq", "--data", csv, "--values")
    z = (X - X.mean(0)) / X.std(0, ddof=1)
    frames = np.stack([np.vstack([np.zeros(3), z[:-1]]), z], 1)
    assert reply["revision"] == "1"
    assert_summarizes(tensors["last"]["summary"], frames)


@pytest.mark.parametrize(
    ("flags", "code", "why"),
    [
        (["none"], 1, "NOT_FOUND"),
        (["mlp", "--baseline", 9], 1, "NOT_FOUND"),
        (["mlp", "--layer", "tail"], 1, "no layer 'tail'"),
        (["mlp", "--input", "1,2"], 1, "3 values a row"),
        (["mlp", "--input", "1,2,3", "--target", "1"], 1, "target 'output'"),
        (["mlp", "--input", "1,2,3", "--target", "y=1,2"], 1, "no output's"),
        (["mlp", "--target", "1,2"], 2, "needs --input"),
    ],
)
def test_bad_requests(analyst, flags, code, why):
    result = analyst.run(*flags, check=False)
    assert result.returncode == code and why in result.stderr


def test_limits(analyst):
    layers = [
        {"type": "expand", "shape": [1 << 20, 1]},
        {"type": "reduce", "axes": 0, "method": "sum"},
    ]
    analyst.upload("wide", layers, size=1)
    rows = analyst.run("wide", data={"input": np.zeros((300, 1))}, check=False)
    assert "RESOURCE_EXHAUSTED" in rows.stderr and "send fewer" in rows.stderr
    values = analyst.run("wide", "--input", "1", "--values", check=False)
    assert "RESOURCE_EXHAUSTED" in values.stderr and "fewer layers" in values.stderr
    assert "1.049e+06" in analyst.run("wide", "--input", "1").stdout
