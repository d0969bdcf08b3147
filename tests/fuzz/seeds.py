"""Good inputs for the fuzzer to start from."""

import io
import json
import struct
import tarfile
import tempfile
from pathlib import Path

import h5py
import msgpack
import numpy as np
from tritonclient.grpc import service_pb2

from frame_support import encode, picture
from harness import CARTPOLE, CORPUS, ROOT, reflexctl
from learning_support import linear
from reflexd import Recording, v1

DATA = ROOT / "tests/data"


def descriptions():
    cases = json.loads((DATA / "torch_layers.json").read_text())["cases"]
    for model in (case["model"] for case in cases):
        yield json.dumps(model, separators=",:").encode()
    for path in CARTPOLE.with_name("untrained.json"), DATA / "stored/v1/model.json":
        yield path.read_bytes()
    metadata = {
        "reflexd.noise": '{"distribution": "gaussian", "std": [1, 2]}',
        "reflexd.elements.output": '["a", "b"]',
        "reflexd.control_period": "0.02",
    }
    yield json.dumps(json.loads(linear(1, 2)) | {"metadata": metadata}).encode()


def converted(contents, kind):
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "source"), Path(folder, "result")
        source.write_bytes(contents)
        done = reflexctl("convert", source, "--format", kind, "-o", result, check=False)
        return [result.read_bytes()] if done.returncode == 0 else []


def native_files():
    for description in descriptions():
        yield from converted(description, "native")


def tar_of(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for name, contents in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(contents)
            tar.addfile(member, io.BytesIO(contents))
        end = buffer.tell() + 1024
    return buffer.getvalue()[:end]


def as_rltools_tar(hdf5):
    files = {}

    def add(path, node):
        meta = dict(node.attrs)
        if isinstance(node, h5py.Dataset):
            files[f"{path}/data"] = np.asarray(node, np.float32).tobytes()
            meta = {"type": "tensor", "dtype": "float32", "num_dims": node.ndim}
            meta |= {f"dim_{i}": size for i, size in enumerate(node.shape)}
        if meta:
            lines = (
                f"{key}: {value.decode() if isinstance(value, bytes) else value}\n"
                for key, value in meta.items()
            )
            files[f"{path}/meta"] = "".join(lines).encode()

    with h5py.File(io.BytesIO(hdf5)) as file:
        file.visititems(add)
    return tar_of(files)


def tar_files():
    yield from map(Path.read_bytes, CORPUS.glob("rltools/*/model.tar"))
    small = [p for p in CORPUS.glob("rltools/*/model.h5") if p.stat().st_size < 50_000]
    yield from map(as_rltools_tar, map(Path.read_bytes, small))
    for description in descriptions():
        yield from map(as_rltools_tar, converted(description, "rltools"))


def onnx_files():
    for folder in "onnx/recorded", "onnx/samplers", "onnx/states", "stored/v2":
        yield from map(Path.read_bytes, DATA.glob(f"{folder}/*.onnx"))
    for description in descriptions():
        yield from converted(description, "onnx")


def numpy_files():
    array = np.arange(12).reshape(2, 3, 2)
    for dtype in "<f4", ">f8", "<f2", "u1", "<i8", "?":
        for order in "CF":
            np.save(buffer := io.BytesIO(), array.astype(dtype, order))
            yield buffer.getvalue()
    for save in np.savez, np.savez_compressed:
        save(buffer := io.BytesIO(), input=array, resets=array[..., 0] > 3)
        yield buffer.getvalue()


def csv_files():
    text = 'x,"y ""z""",\r\n1,-2.5e3,7\r\n# note\r\n3, 4 ,nan\r\n'
    yield from (text.encode(code) for code in ("utf-8", "utf-8-sig", "utf-16"))
    yield from (b"sep=;\na;b\n1,5;2,5\n", b"1\t2\n3\t4", b",a\n0,1\n1,2\n", b"1  2\n")


def frames():
    for mode in "RGB", "L":
        image = picture().convert(mode)
        yield from (encode(image, subsampling=each) for each in (0, 1, 2))
        yield encode(image, progressive=True)
        yield encode(image, optimize=True, restart_marker_blocks=2)
    for mode in "RGB", "RGBA", "L", "LA", "P", "1":
        yield encode(picture().convert(mode), "PNG")


def tokens():
    yield from map(Path.read_bytes, DATA.glob("fuzz/token/accepted*"))


def blocks():
    yield from map(Path.read_bytes, DATA.glob("fuzz/block/accepted*"))


def recordings():
    """The stored sample's arrays, for a model with state and one without."""
    arrays = Recording.load(DATA / "stored/v2/recording.npz").arrays
    arrays |= {name: arrays[name].repeat(2, -1) for name in ("output", "executed")}
    arrays |= {"explored": arrays["gap"], "step_key": arrays["step"]}
    stateful = {"states": np.ones((1, 2)), "state_sizes": np.array([2])}
    stateful["state_index"] = np.array([[-1], [0], [-1]])
    stateful["resets"] = np.array([[True], [True], [False]])
    stateless = {
        name: array if name == "final_x" else array[:, 0]
        for name, array in arrays.items()
        if name not in (*stateful, "mask")
    }
    for model, own in ("gru", arrays | stateful), ("dense", stateless):
        tensors = [
            v1.Tensor(
                name=name,
                shape=array.shape,
                dtype=f"DATA_TYPE_{array.dtype.name.upper()}",
                raw=array.tobytes(),
            )
            for name, array in own.items()
        ]
        for options in {}, {"version": 2, "return_outputs": True, "unguarded": True}:
            yield v1.ReplayRecordingRequest(
                model=model, arrays=tensors, session_names=["robot"], **options
            ).SerializeToString()


def requests():
    x = v1.Tensor(name="x", values=[1, 2, 3, 4])
    ids = v1.Tensor(
        name="ids", raw=bytes([1, 4]), dtype="DATA_TYPE_UINT8", shape=[2, 1]
    )
    step = {"sessions": ["a", "b"], "return_states": True, "partial": True}
    logging = {"marks": [7, 7], "resets": [1, 1], "logged_steps": 0}
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 2]}
    start = {"sequence_id": {"int64_param": 7}, "sequence_start": {"bool_param": True}}
    typed = {"datatype": "INT64", "contents": {"int64_contents": [1, 2]}}
    report = v1.Report(
        steps=[0, 0],
        versions=[2, 2],
        rewards=[1, 2],
        terminated=[1, 1],
        final_observations=[x],
        executed=v1.Tensor(values=x.values),
        episodes=[{"row": 1, "steps": 1}],
    )
    guarded = {"model": "guarded", "joints": ["b", "a"], "reports": [report]}
    frame = v1.Frames(files=[encode(picture(0, 1, 2), "PNG")], range={"white": 1})
    exploring = {"explore": True, "noise_key": 1, "last_version": 2 * 10**9}
    chunk = {"sessions": ["c"], "steps": [0], "chunk_output": ""}
    one = v1.Tensor(values=[1, 2])
    infer = service_pb2.ModelInferRequest
    messages = [
        (0, v1.EvaluateStepRequest(model="gru", inputs=[x], steps=[0, 0], **step)),
        (0, v1.EvaluateStepRequest(model="gru", inputs=[x], resets=[1, 0], **step)),
        (0, v1.EvaluateStepRequest(model="two", inputs=[x, ids], version=1, **step)),
        (0, v1.EvaluateStepRequest(model="gru", inputs=[x], marks=[7, 0], **step)),
        (0, v1.EvaluateStepRequest(model="gru", inputs=[x], **logging, **step)),
        (0, v1.EvaluateStepRequest(inputs=[x], **guarded, **logging, **step)),
        (0, v1.EvaluateStepRequest(inputs=[x], steps=[1, 1], **guarded, **step)),
        (0, v1.EvaluateStepRequest(model="gru", inputs=[x], **exploring, **step)),
        (0, v1.EvaluateStepRequest(model="guarded", inputs=[one], **chunk)),
        (2, v1.CloseSessionsRequest(sessions=["a", "b"], marks=[7, 7], **guarded)),
        (1, v1.EvaluateRequest(model="guarded", inputs=[x])),
        (1, v1.EvaluateRequest(model="gru", frames=[frame])),
        (0, v1.EvaluateStepRequest(model="two", inputs=[x], frames=[frame], **step)),
        (2, v1.CloseSessionsRequest(owner="")),
        (1, v1.EvaluateRequest(model="two", inputs=[x, ids])),
        (2, v1.CloseSessionsRequest(model="gru", sessions=["a"])),
        (3, infer(model_name="gru", inputs=[tensor | typed], parameters=start)),
        (
            3,
            infer(
                model_name="two",
                inputs=[tensor, tensor | {"name": "ids", "shape": [1, 1]}],
                raw_input_contents=[bytes(8), bytes(4)],
            ),
        ),
    ]
    encoded = [bytes([method]) + m.SerializeToString() for method, m in messages]
    return [*encoded, b"\nNEXT\n".join(encoded)]


def shared_memory():
    hello = b"RFLXSHM\x01" + struct.pack("<IIQ", 4096, 2, 0) + b"ab"
    steps = [message[1:] for message in requests()[:-1] if message[0] == 0]
    mailboxes = [
        struct.pack("<IIQ", number, len(step), 0) + step
        for number, step in enumerate(steps, 1)
    ]
    return [b"\nNEXT\n".join([hello, *mailboxes[:end]]) for end in (0, 1, len(steps))]


def openpi():
    def array(values, dtype):
        values = np.array(values, dtype)
        fields = {b"dtype": values.dtype.str, b"shape": values.shape}
        return {b"__ndarray__": True, b"data": values.tobytes(), **fields}

    scalar = {b"__npgeneric__": True, b"data": 3, b"dtype": "<i8"}
    messages = [
        {"x": array([1, 2], "<f8"), "ids": scalar, "prompt": "go", "session_id": "a"},
        {"endpoint": "reset", "session_id": "a"},
        {"observation": {"x": [1, -2.5], "ids": array([[4]], ">u2")}},
        {"endpoint": "infer", "a.x": array([0, 1], "|b1"), "b/ids": [True]},
    ]
    for path in b"/gru", b"/guarded", b"/two":
        yield b"\nNEXT\n".join([path, *map(msgpack.packb, messages)])


SEEDS = {
    "openpi": openpi,
    "shared": shared_memory,
    "onnx": onnx_files,
    "json": descriptions,
    "requests": requests,
    "native": native_files,
    "tar": tar_files,
    "npz": numpy_files,
    "csv": csv_files,
    "frame": frames,
    "token": tokens,
    "recording": recordings,
    "block": blocks,
}
