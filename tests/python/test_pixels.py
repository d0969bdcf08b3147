"""Raw pixels stay bytes in the server, and mean what their floats would."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import reflexd
from frame_support import HEIGHT, WIDTH, arm, mirror
from harness import PATIENCE, emulated_gpu
from openpi_support import Policy, url
from reflexd import v1
from triton_support import client_of, tensors

X = np.random.default_rng(0).integers(0, 256, (6, HEIGHT, WIDTH, 3), np.uint8)
SUMS = np.float32(X).cumsum(axis=0)
either_port = pytest.mark.parametrize("dtype", ["uint8", "float32"])


@pytest.fixture(scope="module")
def server(serve_module):
    return serve_module("--websocket-listen=127.0.0.1:0")


@pytest.fixture
def upload(client):
    """Makes the model "m", for one test."""
    yield lambda model, **options: client.models.upload("m", model, **options)
    client.models.delete("m", force=True)


def as_bytes(x):
    return v1.Tensor(raw=x.tobytes(), dtype=v1.DATA_TYPE_UINT8)


def as_floats(x):
    return v1.Tensor(values=x.ravel().tolist())


def step(stub, number, tensor, **fields):
    request = v1.EvaluateStepRequest(
        model="m", sessions=["r"], steps=[number], inputs=[tensor], **fields
    )
    return stub.EvaluateStep(request)


@either_port
def test_every_door_gives_the_same_sums(server, client, upload, dtype):
    upload(mirror(dtype=dtype, sums=True))
    assert_array_equal(client.evaluate("m", X[:, None])[:, 0], SUMS)
    session = client.session("m", timeout=PATIENCE)
    assert_array_equal([session.step(x) for x in X], SUMS)
    policy = Policy(url(server, "m"))
    assert_array_equal([policy.infer({"top": x})["actions"] for x in X], SUMS)
    with client_of(server) as triton:
        for i, x in enumerate(X):
            inputs = tensors({"top": x[None]})
            reply = triton.infer("m", inputs, sequence_id=1, sequence_start=i == 0)
            (output,) = reply.get_response().outputs
            assert_array_equal(reply.as_numpy(output.name)[0], SUMS[i])


def test_more_bytes_than_a_lane_widens_at_once(client, upload):
    x = np.random.default_rng(1).integers(0, 256, (5, 1_500_000), np.uint8)
    model = json.loads(mirror(x[0].shape))
    model["layers"] = [{"type": "slice", "count": 9}]
    upload(json.dumps(model).encode())
    assert_array_equal(client.evaluate("m", x), x[:, :9])


def test_an_evaluation_starts_again_where_the_model_says(client, upload):
    upload(mirror(sums=True))
    client.models.update("m", reset_every=4)
    expected = [*SUMS[:4], *(SUMS[4:] - SUMS[3])]
    assert_array_equal(client.evaluate("m", X[:, None])[:, 0], expected)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@either_port
def test_robots_that_send_bytes_and_floats_share_batches(serve, device, dtype):
    server = serve(f"--device={device}", env=emulated_gpu() if device == "cuda" else {})
    x = X[:, :5, :7]
    with reflexd.Client(server.address) as client:
        client.models.upload("m", mirror(x[0].shape, dtype, sums=True))

        def play(robot):
            rows = np.roll(x, robot, axis=0).astype("f4" if robot < 2 else "u1")
            session = client.session("m", timeout=PATIENCE)
            sums = [session.step(row) for row in rows]
            assert_array_equal(sums, np.float32(rows).cumsum(axis=0))

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(play, range(8)))


def test_a_retry_is_recognized_in_either_form_and_after_a_restart(serve):
    server = serve("--drain=0s")
    with reflexd.Client(server.address) as client:
        client.models.upload("m", mirror(sums=True))
    with server.inference() as stub:
        marks = step(stub, 0, as_floats(X[0])).marks
        assert step(stub, 0, as_bytes(X[0])).marks == marks
        first = step(stub, 1, as_bytes(X[1]), marks=marks)
    server.restart()
    changed = X[1].copy()
    changed[-1, -1, -1] ^= 1
    with server.inference() as stub:
        for form in as_floats, as_bytes:
            again = step(stub, 1, form(X[1]), marks=marks)
            assert (again.marks, again.outputs) == (first.marks, first.outputs)
        assert_array_equal(again.outputs[0].values, SUMS[1].ravel())
        with pytest.raises(grpc.RpcError) as refused:
            step(stub, 1, as_bytes(changed))
        assert refused.value.code() == grpc.StatusCode.FAILED_PRECONDITION


def test_a_byte_that_is_no_id_is_refused(client, upload):
    layer = {"type": "embedding_lookup", "vocabulary": 10, "dim": 2}
    model = {"inputs": [{"shape": [2], "dtype": "uint8"}], "layers": [layer]}
    upload(json.dumps(model | {"seed": 1}).encode())
    assert client.evaluate("m", np.uint8([0, 9])).shape == (1, 2, 2)
    with pytest.raises(reflexd.InvalidArgumentError, match=r"is 10.*from 0 to 9"):
        client.evaluate("m", np.uint8([0, 10]))


def test_joints_guards_and_statistics_read_bytes(client, upload):
    names = json.dumps(["a", "b"])
    statistics = {"mean": [10, 10], "precision": [1, 1]}
    model = {
        "inputs": [{"name": "x", "shape": [2]}],
        "layers": [{"type": "standardize", "parameters": statistics}],
        "metadata": {"reflexd.elements.x": names},
    }
    upload(json.dumps(model).encode())
    client.models.update("m", max_input_deviation=5)
    for joints, expected in (None, [2, 5]), (["b", "a"], [5, 2]):
        session = client.session("m", joints=joints, timeout=PATIENCE)
        assert_array_equal(session.step(np.uint8([12, 200])), expected)
    assert_array_equal(client.evaluate("m", np.uint8([0, 11])), [[-5, 1]])


def test_a_uint8_shadow_runs_only_what_a_byte_holds(client, upload):
    upload(mirror(dtype="float32"))
    shadow = upload(mirror(), hold=True, allow_port_change=True)
    client.models.set_shadow("m", shadow.version)
    session = client.session("m", timeout=PATIENCE)
    for x in X[0], np.float32(X[1]):
        session.step(x)
    report = client.models.get_shadow("m")
    assert (report.steps, report.failed_steps, report.largest_session) == (2, 0, "")
    session.step(X[2] / 2)
    report = client.models.get_shadow("m")
    assert (report.steps, report.failed_steps) == (2, 1)


@pytest.mark.parametrize("setting", [{"record": True}, {"record_rows": 100}])
def test_a_recording_has_the_bytes_that_ran(client, upload, setting):
    upload(arm())
    client.models.update("m", **setting)
    both = np.stack([X, X[::-1]], axis=1)
    sent = {
        "top": both,
        "wrist": both.transpose(0, 1, 4, 2, 3),
        "joints": both[..., 0, 0, :2],
    }
    with client.vector_session("m", ["a", "b"], timeout=PATIENCE) as robots:
        for i in range(len(X)):
            floats = {"top": np.float32(both[i])} if i == 3 else {}
            robots.step({port: x[i] for port, x in sent.items()} | floats)
    recording = client.training.download_recording("m")
    for port, x in sent.items():
        assert_array_equal(recording.arrays[port], x)
    assert client.models.replay("m", recording).identical
