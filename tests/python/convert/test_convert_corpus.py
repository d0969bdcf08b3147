"""Published and recorded checkpoints, against what their own trainers computed."""

import json
import logging

import numpy as np
import onnx
import pytest
import torch
from convert_support import assert_serves, layer_types

import reflexd
from harness import corpus, program
from reflexd.convert._cli import main

FOLDER = corpus("convert/torch")
CASES = sorted(path.parent.name for path in FOLDER.glob("*/case.json"))
G1 = FOLDER / "unitree_g1_lstm/motion.pt"


def load(name):
    case = json.loads((FOLDER / name / "case.json").read_text())
    (inputs,), (actions,) = (
        [np.reshape(x["data"], x["shape"]) for x in case[side].values()]
        for side in ("inputs", "outputs")
    )
    return case, inputs.astype(np.float32), actions


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    with pytest.MonkeyPatch.context() as patch:
        for name in CASES:
            patch.chdir(FOLDER / name)
            assert main([*load(name)[0]["convert"], "-o", str(folder / name)]) == 0
    return folder


@pytest.mark.parametrize("name", CASES)
def test_a_case_matches_at_every_step(name, converted, client, upload):
    case, inputs, actions = load(name)
    onnx.checker.check_model(converted / name, full_check=True)
    model = upload(converted / name)
    assert_serves(client, model, inputs, actions, case["atol"])
    info = client.models.get(model)
    assert bool(info.states) == case["recurrent"] and info.outputs[0].is_action
    is_rebuilt = "torch.jit" not in case["oracle"] and "export" not in case["oracle"]
    assert any("own rebuilding" in x for x in info.notices) == is_rebuilt


@pytest.mark.parametrize("name", CASES)
def test_a_changed_weight_fails_the_example(name, converted, upload):
    model = onnx.load(converted / name)
    (digest,) = (x for x in model.metadata_props if x.key == "reflexd.example.weights")
    model.metadata_props.remove(digest)  # So that the replay has to notice.
    matrices = [x for x in model.graph.initializer if len(x.dims) == 2]
    assert matrices
    for matrix in matrices:
        original = onnx.numpy_helper.to_array(matrix)
        changed = original.copy()
        changed[:, 0] += 0.5  # All of a column, since one unit may be dead.
        matrix.raw_data = changed.tobytes()
        with pytest.raises(reflexd.InvalidArgumentError, match="own example"):
            upload(model.SerializeToString())
        matrix.raw_data = original.tobytes()

    model.metadata_props.append(digest)
    changed = original.copy()
    changed[0, 0] += 1e-6
    matrix.raw_data = changed.tobytes()
    with pytest.raises(reflexd.InvalidArgumentError, match="weights.*own example"):
        upload(model.SerializeToString())


@pytest.mark.parametrize(
    "name, layers",
    [
        (
            "made_rsl_mlp",
            "standardize" + " combination activation" * 3 + " combination",
        ),
        ("unitree_g1_lstm", "lstm combination activation combination"),
    ],
)
def test_the_layers_are_those_that_one_would_describe(
    name, layers, converted, client, upload
):
    assert layer_types(client, upload(converted / name)) == layers.split()


def test_an_update_keeps_the_count_and_the_epsilon(converted, client, upload):
    saved = torch.load(FOLDER / "made_rsl_mlp/model_4.pt")["actor_state_dict"]
    mean, var, count = (
        saved[f"obs_normalizer.{x}"].numpy() for x in ("_mean", "_var", "count")
    )
    samples = mean + np.sqrt(var) * np.random.default_rng(0).normal(0.2, 1, (500, 12))
    model = upload(converted / "made_rsl_mlp")
    client.models.update_normalization(model, samples)
    updated = client.models.get_normalization(model)
    total = count + len(samples)
    pooled_mean = (count * mean[0] + samples.sum(0)) / total
    squares = count * (var[0] + (mean[0] - pooled_mean) ** 2) + (
        (samples - pooled_mean) ** 2
    ).sum(0)
    np.testing.assert_allclose(updated.mean, pooled_mean, atol=1e-5)
    np.testing.assert_allclose(
        updated.stddev, np.sqrt(squares / total) + 0.01, rtol=1e-3
    )


def test_upload_takes_the_file_itself(serve, connect):
    _, inputs, actions = load("unitree_g1_lstm")
    client = connect(serve().address)
    client.models.upload("walk", G1)
    np.testing.assert_allclose(client.evaluate("walk", inputs), actions, atol=1e-4)
    with pytest.raises(reflexd.ConversionError, match="--activation"):
        client.models.upload("walk", FOLDER / "made_rsl_mlp/model_4.pt")


def test_serve_takes_the_file_itself_and_knows_it_again(tmp_path):
    _, inputs, actions = load("unitree_g1_lstm")
    other = reflexd.convert(FOLDER / "made_rsl_mlp/model_4.pt", activation="elu")
    for _ in range(2):
        models = {"walk": G1, "other": other}
        with reflexd.serve(
            models, data_dir=tmp_path, program=program("reflexd")
        ) as client:
            assert_serves(client, "walk", inputs, actions)
            assert [client.models.get(name).active_version for name in models] == [1, 1]


def test_assumed_bounds_are_printed_and_can_be_replaced(
    tmp_path, capsys, caplog, client, upload
):
    _, inputs, actions = load("aerial_gym_rl_games")
    source, output = (
        FOLDER / "aerial_gym_rl_games/attitude_policy.pth",
        tmp_path / "a.onnx",
    )
    assert main([str(source), "-o", str(output)]) == 0
    printed = capsys.readouterr().out
    assert "±1" in printed and "elu, as ppo_aerial_quad.yaml says" in printed
    assert "±1" not in caplog.text, "a root logger's handler would print it again"
    reflexd.convert(source)
    assert [x.levelno for x in caplog.records if "±1" in x.message] == [logging.WARNING]

    bounds = ["--action-min", "-2/-1/0/-1", "--action-max", "4"]
    assert main([str(source), *bounds, "-o", str(output)]) == 0
    low = np.array([-2, -1, 0, -1])
    assert_serves(
        client, upload(output), inputs, low + (actions + 1) / 2 * (4 - low), 3e-4
    )
