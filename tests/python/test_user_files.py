"""Files that travel between a user's disk and the server."""

import json
import shutil
import stat
import zipfile
from urllib.parse import unquote

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import numpy_helper

import reflexd
from export_cases import describe, recorded_case
from harness import CARTPOLE, corpus, reflexctl

X = np.float32([[1, -2]])


def test_a_path_brings_the_external_data_of_an_rsl_rl_export(server, connect):
    folder = corpus("onnx/mjlab_g1_external_data")
    case = recorded_case("walk", folder / "case.json", folder / "model.onnx")
    client = connect(server.address)
    client.models.upload("walk", str(case.model))
    ((inputs,), (outputs,)) = case.inputs.values(), case.outputs.values()
    actions = client.evaluate("walk", inputs[0])
    np.testing.assert_allclose(actions, outputs[0], atol=case.atol)


def scattered_model(folder, locations):
    """Its initializer is in one file, and a constant of a branch in another."""
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 17]>
        m (float[N, 2] x) => (float[N, 2] y) <bool yes = {1}> {
            scaled = Mul(x, w)
            b = If(yes) <
                then_branch = t () => (float[2] c) { c = Constant<value = float[2] {0, 0}>() },
                else_branch = e () => (float[2] d) { d = Identity(w) }>
            y = Add(scaled, b)
        }"""  # noqa: E501
    )
    constant = model.graph.node[1].attribute[0].g.node[0].attribute[0].t
    tensors = model.graph.initializer.add(), constant
    for tensor, name, location in zip(tensors, "wc", locations, strict=True):
        tensor.CopyFrom(numpy_helper.from_array(np.float32([3, ord(name)]), name))
        (folder / location).parent.mkdir(parents=True, exist_ok=True)
        (folder / location).write_bytes(tensor.raw_data)
        onnx.external_data_helper.set_external_data(tensor, location)
        tensor.ClearField("raw_data")
    (folder / "policy.onnx").write_bytes(model.SerializeToString())
    return folder / "policy.onnx"


def test_external_data_may_be_anywhere_in_the_model(server, connect, tmp_path):
    path = scattered_model(tmp_path, ["model.onnx", f"./größe/{'w' * 150}.bin"])
    client = connect(server.address)
    client.models.upload("scattered", path)
    whole = onnx.load(path).SerializeToString()
    (expected,) = onnxruntime.InferenceSession(whole).run(None, {"x": X})
    np.testing.assert_allclose(client.evaluate("scattered", X), expected)


def test_external_data_must_be_in_the_folder(server, connect, tmp_path):
    client = connect(server.address)
    path = scattered_model(tmp_path / "a", ["w.bin", "c.bin"])
    (path.parent / "c.bin").unlink()
    with pytest.raises(reflexd.InvalidArgumentError, match="'c.bin'.* not beside it"):
        client.models.upload("lacking", path)
    (tmp_path / "b").mkdir()
    path = scattered_model(tmp_path / "b", ["w.bin", "../c.bin"])
    with pytest.raises(reflexd.InvalidArgumentError, match="within the model's folder"):
        client.models.upload("lacking", path)
    assert "lacking" not in [model.name for model in client.models.list()]


@pytest.mark.parametrize(
    "port", ["../../x", "/etc/x", "..\\x", "C:x", "a%2Fb", "session_names"]
)
def test_a_ports_name_is_no_path_in_a_recording(server, tmp_path, port):
    name, recording = tmp_path.name, tmp_path / "steps.npz"
    inputs, layers = [{"name": port, "shape": [2]}], [{"type": "dense", "out": 1}]
    model = describe(tmp_path, "m", inputs=inputs, layers=layers)
    server.ctl("upload", name, model, "--set", "record-rows=10")
    server.ctl("step", name, "-s", "größe-🤖", "--step", 0, "1,-2")
    server.ctl("recording", name, "-o", recording)

    with zipfile.ZipFile(recording) as archive:
        for member in archive.namelist():
            assert not any(part in member for part in ("/", "\\", "..", ":"))
    arrays = {unquote(key): value for key, value in np.load(recording).items()}
    np.testing.assert_array_equal(arrays[port], X)
    sessions = "session_names_" if port == "session_names" else "session_names"
    assert arrays[sessions].tolist() == ["größe-🤖"]
    reply = server.ctl("analyze", name, "--data", recording, "--json")
    assert json.loads(reply.stdout).get("loss", 0) < 1e-10


def test_a_replaced_file_stays_private_and_may_have_the_longest_name(tmp_path):
    for name in "private", "n" * 255:
        path = shutil.copy(CARTPOLE, tmp_path / name)
        path.chmod(0o600)
        reflexctl("convert", CARTPOLE, "--format=native", "-o", path)
        assert path.read_bytes() != CARTPOLE.read_bytes()
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
