"""Triton's protocol describes and answers a model in the model's own types."""

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from tritonclient.grpc import model_config_pb2
from tritonclient.utils import InferenceServerException

from triton_support import client_of, stream_to

# By ONNX's name: Triton's, and NumPy's.
TYPES = {
    "float16": ("FP16", np.float16),
    "double": ("FP64", np.float64),
    "int8": ("INT8", np.int8),
    "int16": ("INT16", np.int16),
    "uint16": ("UINT16", np.uint16),
    "uint32": ("UINT32", np.uint32),
    "uint64": ("UINT64", np.uint64),
}


def write_model(path, given, answered, body):
    header = '<ir_version: 8, opset_import: ["" : 17]>'
    text = f"{header} m ({given}[N, 3] x) => ({answered}[N, 3] y) {{ {body} }}"
    onnx.save(onnx.parser.parse_model(text), path)
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(serve_module, folder):
    server = serve_module()
    for name in TYPES:
        server.ctl(
            "upload", name, write_model(folder / name, name, name, "y = Add(x, x)")
        )
    cast = "y = Cast<to = 16>(x)"
    server.ctl(
        "upload", "bf16", write_model(folder / "bf16", "float", "bfloat16", cast)
    )
    return server.restart()  # The types are part of what is stored.


@pytest.mark.parametrize("name", TYPES)
def test_each_type_is_described_and_answered(server, folder, name):
    datatype, kind = TYPES[name]
    x = np.array([[0.1, 3, 60]]).astype(kind)
    with client_of(server) as client:
        metadata = client.get_model_metadata(name)
        config = client.get_model_config(name).config
    assert [p.datatype for p in (*metadata.inputs, *metadata.outputs)] == [datatype] * 2
    number = model_config_pb2.DataType.Value(f"TYPE_{datatype}")
    assert [p.data_type for p in (*config.input, *config.output)] == [number] * 2
    with stream_to(server) as stream:
        for options in {}, {"sequence_id": 1, "sequence_start": True}:
            y = stream.infer(name, {"x": x}, **options).as_numpy("y")
            np.testing.assert_allclose(y, x + x, rtol=1e-7, strict=True)

    server.ctl("download", name, "--format=onnx", "-o", folder / "export")
    (y,) = onnxruntime.InferenceSession(folder / "export").run(None, {"x": x})
    np.testing.assert_allclose(y, x + x, rtol=1e-7, strict=True)


def test_bfloat16_is_rounded_to_nearest(server):
    x = np.float32([[0.1, -1.00390625, 1.01171875]])
    with stream_to(server) as stream:
        reply = stream.infer("bf16", {"x": x}).get_response()
    assert reply.outputs[0].datatype == "BF16"
    assert reply.raw_output_contents[0] == x.astype(ml_dtypes.bfloat16).tobytes()


@pytest.mark.parametrize(("name", "value"), [("int8", 128), ("uint32", -1)])
def test_a_port_refuses_what_its_type_cannot_hold(server, name, value):
    with stream_to(server) as stream, pytest.raises(InferenceServerException) as error:
        stream.infer(name, {"x": np.int64([[0, value, 0]])})
    assert str(value) in str(error.value)
