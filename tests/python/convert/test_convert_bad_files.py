"""Files that are damaged, or that hold more than data."""

import base64
import json
import os
import pickle
import shutil
import zipfile

import numpy as np
import onnx
import pytest
import torch
from convert_support import assert_refused
from torch import nn

import reflexd
from harness import corpus
from reflexd.convert._cli import main

FOLDER = corpus("convert/torch")
RSL = FOLDER / "made_rsl2_mlp/model_4.pt"
SAC = FOLDER / "made_sb3_sac/sac.zip"
PT2 = FOLDER / "made_pt2_buffer/policy.pt2"
SCRIPT = FOLDER / "unitree_g1_lstm/motion.pt"
ELU = {"activation": "elu"}


class Payload:
    """Makes a folder when it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def payload(tmp_path):
    yield Payload(tmp_path / "ran")
    assert not (tmp_path / "ran").exists()


def edited(source, folder, ending, change):
    """A copy of a zip, with `change` applied to the member whose name ends so."""
    path = folder / f"edited{source.suffix}"
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w") as new:
        assert any(name.endswith(ending) for name in old.namelist())
        for name in old.namelist():
            data = old.read(name)
            new.writestr(name, change(data) if name.endswith(ending) else data)
    return path


def weights_in(file):
    return [x.raw_data for x in onnx.load_from_string(file).graph.initializer]


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_checkpoint_that_would_run_code(is_zip, payload, tmp_path):
    saved = torch.load(RSL) | {"infos": payload}
    torch.save(saved, tmp_path / "model.pt", _use_new_zipfile_serialization=is_zip)
    assert_refused(tmp_path / "model.pt", "would run 'posix.mkdir'", tmp_path, **ELU)


def test_other_pickles_that_would_run_code(payload, tmp_path):
    evil, cause = pickle.dumps(payload, 2), "would run 'posix.mkdir'"
    (tmp_path / "plain").write_bytes(evil)
    assert_refused(tmp_path / "plain", cause, tmp_path)
    assert_refused(SAC, cause, tmp_path, normalizer=tmp_path / "plain")
    assert_refused(edited(SAC, tmp_path, "policy.pth", lambda _: evil), cause, tmp_path)
    assert_refused(
        edited(SCRIPT, tmp_path, "/data.pkl", lambda _: evil), cause, tmp_path
    )
    torch.save(nn.Linear(2, 2), tmp_path / "whole.pt")
    assert_refused(tmp_path / "whole.pt", "Linear'.*reflexd.convert", tmp_path)


def test_what_a_model_does_not_need_is_not_unpickled(payload, tmp_path):
    evil = pickle.dumps(payload)

    def poison(text):
        data = json.loads(text)
        for entry in data.values():
            if isinstance(entry, dict) and ":serialized:" in entry:
                entry[":serialized:"] = base64.b64encode(evil).decode()
        return json.dumps(data)

    file = reflexd.convert(edited(SAC, tmp_path, "data", poison))
    assert b"printed form" in file and weights_in(file) == weights_in(
        reflexd.convert(SAC)
    )
    with_sample = edited(PT2, tmp_path, "sample_inputs/model.pt", lambda _: evil)
    assert reflexd.convert(with_sample) == reflexd.convert(PT2)


def test_a_pt2_calls_only_pytorchs_operators(payload, tmp_path):
    def replacing(ending, old, new):
        return edited(PT2, tmp_path, ending, lambda x: x.replace(old, new.encode()))

    for target in ("os.mkdir", "torch.load", "torch.ops.aten.from_file.default"):
        path = replacing("model.json", b"torch.ops.aten.mul.Tensor", target)
        assert_refused(path, f"operator '{target}'", tmp_path)
    path = replacing(
        "weights_config.json", b'"use_pickle": false', '"use_pickle": true'
    )
    assert_refused(path, "use_pickle", tmp_path)
    guard = json.dumps([f"__import__('os').mkdir({payload.path!r})"])
    path = replacing("model.json", b'"guards_code": []', f'"guards_code": {guard}')
    assert reflexd.convert(path) == reflexd.convert(PT2)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("policy/data/aotinductor/model/model.so", b"")
    assert_refused(path, "native code", tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_configuration_is_data(encoding, payload, tmp_path):
    shutil.copy(RSL, tmp_path)
    text = (
        f"hook: !!python/object/apply:os.mkdir ['{payload.path}']\r\n"
        "ids: !!python/name:builtins.slice ''\r\n"
        "train:\r\n  policy: !!python/object:cfg.Policy\r\n    activation: ELU # é\r\n"
    )
    (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
    assert weights_in(reflexd.convert(tmp_path / RSL.name)) == weights_in(
        reflexd.convert(RSL, **ELU)
    )


@pytest.mark.parametrize("source", [RSL, SAC, PT2, SCRIPT], ids=lambda x: x.name)
def test_a_damaged_file(source, tmp_path):
    data, path = source.read_bytes(), tmp_path / source.name
    for length in (2, 100, len(data) // 2, len(data) - 30):
        path.write_bytes(data[:length])
        assert_refused(path, "truncated.*copy it again", tmp_path)
    with zipfile.ZipFile(source) as archive:
        largest = max(archive.infolist(), key=lambda x: x.compress_size)
    flipped = bytearray(data)
    flipped[largest.header_offset + largest.compress_size] ^= 1
    path.write_bytes(flipped)
    assert_refused(path, "damaged", tmp_path)


@pytest.mark.parametrize(
    "data, cause",
    [
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:4d\n",
            "git lfs pull",
        ),
        (b"", "empty"),
        (b"<!DOCTYPE html>", "raw file"),
    ],
)
def test_what_a_failed_download_leaves(data, cause, tmp_path):
    (tmp_path / "file").write_bytes(data)
    assert_refused(tmp_path / "file", cause, tmp_path)
    assert_refused(SAC, f"normalizer.*{cause}", tmp_path, normalizer=tmp_path / "file")
    assert_refused(RSL, f"configuration.*{cause}", tmp_path, config=tmp_path / "file")


@pytest.mark.parametrize(
    "part, name, value, cause",
    [
        (
            "model_state_dict",
            "estimator.0.weight",
            torch.ones(2, 2),
            "'estimator.0.weight'",
        ),
        (
            "model_state_dict",
            "actor.1.weight",
            torch.ones(32),
            "not just linear layers",
        ),
        (
            "model_state_dict",
            "actor.0.bias",
            torch.tensor([np.nan]),
            "NaN.*earlier checkpoint",
        ),
        ("model_state_dict", "std", torch.ones(7), "7 actions but 4 outputs"),
        (
            "obs_norm_state_dict",
            "_mean",
            torch.ones(1, 11),
            r"\[11\], but the policy takes \[10\]",
        ),
    ],
)
def test_a_checkpoint_of_another_network(part, name, value, cause, tmp_path):
    saved = torch.load(RSL)
    saved[part][name] = value
    torch.save(saved, tmp_path / "model.pt")
    assert_refused(tmp_path / "model.pt", cause, tmp_path, **ELU)


def test_a_checkpoint_without_noise_is_not_cut_in_half(tmp_path):
    saved, path = torch.load(RSL), tmp_path / "model.pt"
    del saved["model_state_dict"]["std"]
    torch.save(saved, path)
    assert_refused(path, "--distribution", tmp_path, **ELU)
    whole = reflexd.convert(path, distribution="none", **ELU)
    assert weights_in(whole) == weights_in(reflexd.convert(RSL, **ELU))


def test_weights_alone(tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "weights.pt")
    assert_refused(
        tmp_path / "weights.pt", "'weight', 'bias'.*reflexd.convert", tmp_path
    )


@pytest.mark.parametrize("is_zip", [True, False])
def test_tensors_from_a_gpu(is_zip, tmp_path, monkeypatch):
    saved = torch.load(RSL) | {"infos": {"best": np.float32(3), "curve": np.ones(3)}}
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
        torch.save(saved, tmp_path / "model.pt", _use_new_zipfile_serialization=is_zip)
    data = (tmp_path / "model.pt").read_bytes()
    assert b"cuda:1" in data
    assert reflexd.convert(tmp_path / "model.pt", **ELU) == reflexd.convert(RSL, **ELU)
    (tmp_path / "model.pt").write_bytes(data[:-200])
    assert_refused(tmp_path / "model.pt", "truncated", tmp_path, **ELU)


def test_an_option_is_never_ignored(tmp_path):
    assert_refused(SCRIPT, "activation does not apply", tmp_path, **ELU)
    assert_refused(
        RSL, "action-min does not apply", tmp_path, action_min=-1, action_max=1, **ELU
    )
    assert_refused(SAC, "records ReLU", tmp_path, **ELU)


def test_the_command_leaves_files_alone_when_it_fails(tmp_path, capsys):
    output = tmp_path / "walk.onnx"
    output.write_bytes(b"earlier")
    for arguments, cause in [
        ([RSL, "-o", output], "--activation"),
        ([output, "-o", output], "would replace it"),
        ([tmp_path / "absent.pt", "-o", output], "no such file"),
        ([PT2, "-o", tmp_path / "absent/walk.onnx"], "cannot write"),
    ]:
        assert main([*map(str, arguments)]) == 1
        assert cause in capsys.readouterr().err
    assert [*tmp_path.iterdir()] == [output] and output.read_bytes() == b"earlier"
