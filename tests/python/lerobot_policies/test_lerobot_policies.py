"""Converted policies against LeRobot's select_action, through a real server."""

import json
import socket

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from lerobot_support import ENVIRONMENT, STATE, TOP, Trained, play

import reflexd
from harness import PATIENCE, program
from reflexd.convert._annotations import decode_floats, encode_floats
from reflexd.convert._cli import main

TICKS = 14  # Three chunks and a half.
CAMERA = {STATE: (5,), TOP: (24, 32, 3)}
NO_CAMERA = {STATE: (5,), ENVIRONMENT: (4,)}


@pytest.fixture(autouse=True)
def _one_thread():
    torch.set_num_threads(1)


def assert_plays_as_lerobot(client, trained, model, name="arm"):
    client.models.upload(name, model)
    try:
        observations = trained.observations(TICKS)
        expected = trained.select_actions(observations)
        # A sampler amplifies rounding, and an untrained ACT's actions vary little.
        tolerance = 1e-4 if trained.config.type == "act" else 1e-3
        assert expected.std(axis=0).min() > 20 * tolerance, "a constant would pass"
        actual = play(client, name, observations, PATIENCE)
        np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)
    finally:
        client.models.delete(name)


def change_json(path, change):
    saved = json.loads(path.read_text())
    change(saved)
    path.write_text(json.dumps(saved))


@pytest.mark.parametrize(
    "kind, ports, settings",
    [
        ("act", None, {}),
        ("act", NO_CAMERA, {"pre_norm": True, "feedforward_activation": "gelu"}),
        ("act", CAMERA | {"observation.effort": (2,)}, {"use_vae": False}),
        ("diffusion", None, {"crop_shape": (19, 26)}),
        (
            "diffusion",
            NO_CAMERA,
            {"num_inference_steps": None, "num_train_timesteps": 12},
        ),
        (
            "diffusion",
            None,
            {
                "noise_scheduler_type": "DDIM",
                "n_obs_steps": 3,
                "resize_shape": (18, 20),
                "crop_ratio": 0.9,
                "use_group_norm": True,
                "use_separate_rgb_encoder_per_camera": False,
            },
        ),
        (
            "diffusion",
            CAMERA,
            {
                "noise_scheduler_type": "DDIM",
                "num_inference_steps": 3,
                "n_obs_steps": 1,
                "prediction_type": "sample",
                "clip_sample": False,
                "beta_schedule": "linear",
                "use_film_scale_modulation": False,
            },
        ),
    ],
)
def test_an_uploaded_folder_plays_as_select_action(
    kind, ports, settings, client, tmp_path
):
    trained = Trained.small(kind, ports, **settings)
    trained.ports = {k: x for k, x in trained.ports.items() if "effort" not in k}
    assert_plays_as_lerobot(client, trained, trained.save(tmp_path))


def test_a_gpus_checkpoint_with_imagenets_backbone_converts_offline(
    client, tmp_path, monkeypatch
):
    trained = Trained.small(
        "act", {STATE: (5,), TOP: (40, 64, 3)}, vision_backbone="resnet18"
    )
    trained.save(tmp_path / "pretrained_model")
    as_trained = {
        "device": "cuda",
        "pretrained_backbone_weights": "ResNet18_Weights.IMAGENET1K_V1",
    }
    change_json(
        tmp_path / "pretrained_model/config.json", lambda x: x.update(as_trained)
    )
    processor = tmp_path / "pretrained_model/policy_preprocessor.json"
    processor.write_text(processor.read_text().replace('"cpu"', '"cuda"'))
    with monkeypatch.context() as patch:
        patch.setenv("TORCH_HOME", str(tmp_path / "cache"))
        patch.setattr(socket, "getaddrinfo", lambda *_: pytest.fail("it downloads"))
        model = reflexd.convert(tmp_path)
    assert_plays_as_lerobot(client, trained, model)


def test_the_command_chooses_the_sampler_and_marks_the_model(client, tmp_path, capsys):
    folder = Trained.small("diffusion", CAMERA).save(tmp_path / "policy")
    output = tmp_path / "arm.onnx"
    options = ["--denoising-steps=5", "--scheduler=ddim", "--control-period=0.02"]
    assert main([str(folder), "-o", str(output), *options]) == 0
    assert f"{STATE} [2, 5], {TOP} [2, 24, 32, 3]" in capsys.readouterr().out
    assert (
        reflexd.convert(
            folder, denoising_steps=5, scheduler="ddim", control_period=0.02
        )
        == output.read_bytes()
    )
    model = onnx.load(output)
    assert [node.op_type for node in model.graph.node].count("Loop") == 1
    assert model.graph.input[1].type.tensor_type.elem_type == onnx.TensorProto.UINT8
    client.models.upload("marked", output)
    info = client.models.get("marked")
    assert (info.chunk, info.observation_history) == (4, 2)
    assert info.metadata["reflexd.control_period"] == "0.02"
    asked = {"noise_scheduler_type": "DDIM", "num_inference_steps": 5}
    assert_plays_as_lerobot(client, Trained.small("diffusion", CAMERA, **asked), output)


def test_temporal_ensembling_is_session_state(tmp_path):
    trained = Trained.small(
        "act", CAMERA, n_action_steps=1, temporal_ensemble_coeff=0.3
    )
    observations = trained.observations(TICKS)
    with (
        reflexd.serve(
            {"arm": trained.save(tmp_path)}, program=program("reflexd")
        ) as client,
        client.session("arm", timeout=PATIENCE) as arm,
    ):
        actual = [arm.step(observation) for observation in observations]
    np.testing.assert_allclose(actual, trained.select_actions(observations), atol=1e-4)


def test_ports_have_the_robots_keys_and_a_joint_may_never_have_moved(client, tmp_path):
    trained = Trained.small("diffusion", CAMERA)
    for key, value in {"mean": 0.7, "std": 0, "min": 0.7, "max": 0.7}.items():
        trained.statistics[STATE][key][0] = value
    trained.make_processors()
    trained.before.steps[0].rename_map = {"observation.images.head": TOP}
    trained.ports = {STATE: (5,), "observation.images.head": CAMERA[TOP]}
    observations = trained.observations(TICKS)
    for observation in observations:
        observation[STATE][0] = 0.7
    trained.observations = lambda _: observations
    assert_plays_as_lerobot(client, trained, trained.save(tmp_path))


def save_as_before_processors(trained, folder):
    """As LeRobot 0.3 did, with the statistics among the weights."""
    trained.policy.save_pretrained(folder)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    features = trained.config.input_features | trained.config.output_features
    names = {"MEAN_STD": ("mean", "std"), "MIN_MAX": ("min", "max")}
    for key, feature in features.items():
        outputs = ("normalize_targets", "unnormalize_outputs")
        for module in outputs if key == "action" else ("normalize_inputs",):
            for name in names[trained.config.normalization_mapping[feature.type].value]:
                stored = f"{module}.buffer_{key.replace('.', '_')}.{name}"
                weights[stored] = trained.statistics[key][name].clone()
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("kind", ["act", "diffusion"])
def test_an_older_checkpoint_has_its_statistics_among_its_weights(
    kind, client, tmp_path
):
    trained = Trained.small(
        kind, {STATE: (5,), "observation.images.left_wrist": (24, 32, 3)}
    )
    assert_plays_as_lerobot(
        client, trained, save_as_before_processors(trained, tmp_path)
    )


def test_the_server_replays_a_samplers_example(client, tmp_path):
    data = reflexd.convert(Trained.small("diffusion", NO_CAMERA).save(tmp_path))
    model = onnx.load_from_string(data)
    entry = next(x for x in model.metadata_props if "example.output" in x.key)
    entry.value = encode_floats(decode_floats(entry.value) + 0.05)
    with pytest.raises(reflexd.InvalidArgumentError, match="its own example"):
        client.models.upload("changed", model.SerializeToString())


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def configure(**changes):
    return lambda x: change_json(x / "config.json", lambda saved: saved.update(changes))


def add_step(step):
    path = "policy_preprocessor.json"
    return lambda x: change_json(x / path, lambda saved: saved["steps"].append(step))


def remove(pattern):
    return lambda folder: [path.unlink() for path in folder.glob(pattern)]


def diverge(folder):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights = {key: x * torch.nan for key, x in weights.items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors")


def point_to_lfs(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/\n")


@pytest.mark.parametrize(
    "damage, cause",
    [
        (configure(type="smolvla"), "type 'smolvla', and only 'act' and 'diffusion'"),
        (configure(type=["act"]), "only 'act' and 'diffusion'"),
        (configure(down_dims=[8, 32]), "both files from the same checkpoint"),
        (configure(horizon=7), "refuses its 'config.json'.*horizon"),
        (configure(from_the_future=1), "from_the_future.*newer LeRobot"),
        (configure(num_train_timesteps=5000, num_inference_steps=None), "1 to 4096"),
        (lambda x: (x / "config.json").write_text("{}"), "names no type"),
        (lambda x: truncate(x / "config.json"), "'config.json' cannot be read"),
        (lambda x: truncate(x / "model.safetensors"), "truncated or damaged"),
        (lambda x: (x / "adapter_config.json").touch(), "PEFT"),
        (point_to_lfs, "git lfs pull"),
        (diverge, "NaN or infinite"),
        (remove("config.json"), "lacks 'config.json'"),
        (remove("model.safetensors"), "lacks 'model.safetensors'"),
        (remove("policy_postprocessor.json"), "lacks 'policy_postprocessor.json'"),
        (remove("policy_pre*.safetensors"), "lacks 'policy_preprocessor_step"),
        (remove("policy_*"), f"no statistics of '{STATE}'"),
        (add_step({"class": "my_robot.Smooth"}), "the step 'my_robot.Smooth'"),
        (add_step({"registry_name": "relative_actions_processor"}), "relative_actions"),
    ],
)
def test_a_broken_folder_is_refused(damage, cause, tmp_path):
    folder = Trained.small("diffusion", NO_CAMERA).save(tmp_path / "policy")
    damage(folder)
    with pytest.raises(reflexd.ConversionError, match=cause):
        reflexd.convert(folder, tmp_path / "refused.onnx")
    assert not (tmp_path / "refused.onnx").exists()


@pytest.mark.parametrize(
    "kind, options, cause",
    [
        (
            "act",
            {"denoising_steps": 5},
            "denoising-steps does not apply to LeRobot ACT",
        ),
        ("act", {"control_period": 0.0}, "above 0"),
        ("act", {"robot": "arm.yaml"}, "robot does not apply"),
        ("diffusion", {"denoising_steps": 0}, "from 1 to 100"),
        ("diffusion", {"denoising_steps": 101}, "from 1 to 100"),
        ("diffusion", {"scheduler": "euler"}, "ddpm or ddim"),
    ],
)
def test_a_wrong_option_is_refused(kind, options, cause, tmp_path):
    folder = Trained.small(kind, NO_CAMERA).save(tmp_path)
    with pytest.raises(reflexd.ConversionError, match=cause):
        reflexd.convert(folder, **options)


def test_the_folders_files_are_neither_a_source_nor_an_output(tmp_path):
    weights = Trained.small("act", NO_CAMERA).save(tmp_path) / "model.safetensors"
    with pytest.raises(reflexd.ConversionError, match="give the path of its folder"):
        reflexd.convert(weights)
    with pytest.raises(reflexd.ConversionError, match="would replace"):
        reflexd.convert(tmp_path, weights)
