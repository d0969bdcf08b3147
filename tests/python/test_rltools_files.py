"""Checkpoints as RLtools writes them today."""

import io
import tarfile

import ml_dtypes
import numpy as np
import pytest

import reflexd
from export_cases import convert, inspect, recorded_case, refusal
from harness import corpus

PPO, AGENTS = corpus("faults/ppo.tar"), corpus("faults/agents.h5")


def case_of(model):
    return recorded_case(model.name, model.with_suffix(".json"), model)


def entries_of(path):
    with tarfile.open(path) as tar:
        return [(entry.name, tar.extractfile(entry).read()) for entry in tar]


def write_tar(path, entries):
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for name, contents in entries:
            entry = tarfile.TarInfo(name)
            entry.size = len(contents)
            tar.addfile(entry, io.BytesIO(contents))
    return path


def actions(server, inputs):
    with reflexd.Client(server.address) as client:
        return np.stack([client.evaluate("m", step) for step in inputs])


@pytest.mark.parametrize("model", [PPO, AGENTS], ids=lambda path: path.name)
def test_gives_the_actions_of_rltools(serve, model):
    case = case_of(model)
    case.check({"output": actions(serve(f"--model=m={model}"), case.inputs["input"])})


def in_bfloat16(entries, error=0.0):
    for name, contents in entries:
        if name.endswith("/data"):
            values = np.frombuffer(contents, np.float32)
            values = values + np.float32(error if "outputs" in name else 0)
            yield name, values.astype(ml_dtypes.bfloat16).tobytes()
        else:
            yield name, contents.replace(b"float32", b"bf16")


def test_bfloat16_is_served_at_its_own_precision(serve, tmp_path):
    entries = list(in_bfloat16(entries_of(PPO)))
    model = write_tar(tmp_path / "m.tar", entries)
    server = serve()
    server.ctl("upload", "m", model)
    server.restart()

    def array(path):
        data = dict(entries)[f"actor/layers/{path}/parameters/data"]
        return np.frombuffer(data, ml_dtypes.bfloat16).astype(np.float32)

    inputs = case_of(PPO).inputs["input"]
    y = (inputs - array("0/mean")) * array("0/precision")
    for layer in "input_layer", "hidden_layers/0", "output_layer":
        weights = array(f"1/{layer}/weights").reshape(-1, y.shape[-1])
        y = y @ weights.T + array(f"1/{layer}/biases")
        y = y if layer == "output_layer" else np.maximum(y, 0)
    np.testing.assert_allclose(actions(server, inputs), y, atol=1e-5)
    for to in "native", "rltools":
        assert inspect(convert(model, to, tmp_path / to))["example_replayed"]

    wrong = write_tar(tmp_path / "wrong.tar", in_bfloat16(entries_of(PPO), 0.05))
    assert "its own example" in refusal(wrong, "json", tmp_path)


def test_an_entry_may_repeat_but_not_contradict_itself(tmp_path):
    entries = entries_of(PPO)
    more = ("actor/meta", b"type: sequential\ncheckpoint_name: late\n")
    info = inspect(write_tar(tmp_path / "m.tar", [*entries, more]))
    assert info["metadata"]["checkpoint_name"] == "late"
    assert not any("TD3" in notice for notice in info["notices"])
    for other in (
        ("actor/layers/1/input_layer/meta", b"activation_function: TANH\n"),
        ("actor/layers/0/mean/parameters/data", np.ones(7, np.float32).tobytes()),
    ):
        model = write_tar(tmp_path / "m.tar", [*entries, other])
        assert "twice, with different" in refusal(model, "json", tmp_path)


def test_a_matrix_may_have_rows_and_cols(tmp_path):
    def as_matrix(meta):
        if b"num_dims: 2" not in meta:
            return meta
        meta = meta.replace(b"tensor", b"matrix").replace(b"num_dims: 2\n", b"")
        return meta.replace(b"dim_0", b"rows").replace(b"dim_1", b"cols")

    entries = [(name, as_matrix(contents)) for name, contents in entries_of(PPO)]
    info = inspect(write_tar(tmp_path / "m.tar", entries))
    assert info["weights_digest"] == inspect(PPO)["weights_digest"]
