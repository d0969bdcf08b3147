"""The Open Inference Protocol's rules, as Triton's Python client meets them."""

import contextlib
import json
import signal
import time

import grpc
import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import model_config_pb2, service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

import reflexd
from harness import run, tool, wait_for
from triton_support import client_of, stream_to, tensors

TYPES = {
    "float32": "FP32",
    "uint8": "UINT8",
    "int32": "INT32",
    "int64": "INT64",
    "bool": "BOOL",
}

MODELS = {
    "echo": {
        "inputs": [{"shape": [2]}],
        "layers": [
            {
                "type": "dense",
                "out": 2,
                "parameters": {"weights": [[1, 0], [0, 1]], "bias": 0},
            }
        ],
    },
    "typed": {
        "inputs": [
            {"name": f"in_{kind}", "shape": [1], "dtype": kind} for kind in TYPES
        ],
        "layers": [
            {
                "name": f"same_{kind}",
                "type": "dense",
                "out": 1,
                "inputs": [f"in_{kind}"],
                "parameters": {"weights": 1, "bias": 0},
            }
            for kind in TYPES
        ],
        "outputs": [
            {"name": kind, "value": f"same_{kind}", "dtype": kind} for kind in TYPES
        ],
    },
    # Returns the sum of its sequence's inputs, which shows each step that ran.
    "sum": {
        "inputs": [{"shape": [1]}],
        "states": [{"name": "before", "shape": [1], "next": "total"}],
        "layers": [{"name": "total", "type": "add", "inputs": ["input", "before"]}],
    },
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in MODELS.items():
        (folder / f"{name}.json").write_text(json.dumps(model))
    return {name: folder / f"{name}.json" for name in MODELS}


@pytest.fixture(scope="module")
def flags(files):
    return [f"--model={name}={file}" for name, file in files.items()]


@pytest.fixture(scope="module")
def server(serve_module, flags):
    return serve_module(*flags)


@pytest.fixture
def client(server):
    with client_of(server) as client:
        yield client


@pytest.fixture
def stub(server):
    with grpc.insecure_channel(server.address) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def row(*values):
    return np.array([values], np.float32)


def add(way, value, sequence, start=False, end=False, step=None, **options):
    """One step of `sum`, by a client or a Stream."""
    inputs = row(value)
    if isinstance(way, triton.InferenceServerClient):
        inputs = tensors(inputs)
    result = way.infer(
        "sum",
        inputs,
        sequence_id=sequence,
        sequence_start=start,
        sequence_end=end,
        parameters=None if step is None else {"step": step},
        **options,
    )
    return result.as_numpy("output").item()


@contextlib.contextmanager
def refused(words, code=None):
    with pytest.raises(InferenceServerException, match=words) as caught:
        yield
    assert caught.value.status() == (code and f"StatusCode.{code}")


def test_metadata_and_configuration(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert {"sequence", "statistics"} <= set(client.get_server_metadata().extensions)
    assert client.is_model_ready("sum")
    assert not client.is_model_ready("sum", "2")
    assert not client.is_model_ready("absent")
    with refused("no model is named 'absent'", "NOT_FOUND"):
        client.get_model_metadata("absent")
    with refused("'latest' is not a version", "INVALID_ARGUMENT"):
        client.get_model_config("sum", "latest")

    metadata = client.get_model_metadata("typed")
    config = client.get_model_config("typed").config
    for ports in (metadata.inputs, metadata.outputs):
        assert [(p.datatype, p.shape) for p in ports] == [
            (kind, [-1, 1]) for kind in TYPES.values()
        ]
    for ports in (config.input, config.output):
        named = [(model_config_pb2.DataType.Name(p.data_type), p.dims) for p in ports]
        assert named == [(f"TYPE_{kind}", [1]) for kind in TYPES.values()]
    assert not config.HasField("sequence_batching")
    batching = client.get_model_config("sum").config.sequence_batching
    assert batching.max_sequence_idle_microseconds == 600_000_000


def test_ready_ends_with_the_drain(serve):
    server = serve("--drain=10m")
    with client_of(server) as client:
        server.process.send_signal(signal.SIGTERM)
        wait_for("readiness to end", lambda: not client.is_server_ready())
        assert client.is_server_live()


@pytest.mark.parametrize(
    "kind",
    ["bool", "float32", "float64"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)],
)
def test_each_datatype_raw_and_typed(client, stub, kind):
    array = np.array([[0, 1], [100, -100 if kind[0] in "if" else 200]]).astype(kind)
    (tensor,) = tensors(array)
    raw = client.infer("echo", [tensor]).as_numpy("output")
    np.testing.assert_array_equal(raw, array.astype(np.float32), strict=True)

    field = kind.replace("float", "fp")
    if "int" in kind and "64" not in kind:
        field = kind.rstrip("0123456789")
    request = service_pb2.ModelInferRequest(model_name="echo")
    request.inputs.add(
        name="input",
        datatype=tensor.datatype(),
        shape=array.shape,
        contents={f"{field}_contents": array.ravel().tolist()},
    )
    assert stub.ModelInfer(request).raw_output_contents == [raw.tobytes()]


@pytest.mark.parametrize(
    ("datatype", "kind"), [("FP16", np.float16), ("BF16", ml_dtypes.bfloat16)]
)
def test_every_16_bit_float(stub, datatype, kind):
    def echo(array):
        request = service_pb2.ModelInferRequest(
            model_name="echo", raw_input_contents=[array.tobytes()]
        )
        request.inputs.add(name="input", datatype=datatype, shape=[array.size // 2, 2])
        return np.frombuffer(stub.ModelInfer(request).raw_output_contents[0], "<f4")

    every = np.arange(1 << 16, dtype=np.uint16).view(kind)
    with np.errstate(invalid="ignore"):
        finite = every[np.isfinite(every)]
    # Kernels may flush what is subnormal as a float32.
    np.testing.assert_allclose(
        echo(finite), finite.astype(np.float32), rtol=0, atol=2e-38
    )
    for value in (np.inf, -np.inf, np.nan):
        with pytest.raises(grpc.RpcError, match="send finite numbers"):
            echo(np.array([0, value], kind))


def test_outputs_have_their_types_and_the_requested_order(client):
    arrays = {
        kind: np.array([[0], [-7 if kind[0] in "if" else 7]]).astype(kind)
        for kind in TYPES
    }
    inputs = tensors({f"in_{kind}": array for kind, array in arrays.items()})
    result = client.infer("typed", inputs, request_id="näme")
    assert result.get_response().id == "näme"
    for kind, array in arrays.items():
        np.testing.assert_array_equal(result.as_numpy(kind), array, strict=True)

    wanted = map(triton.InferRequestedOutput, ["int64", "uint8", "int64"])
    result = client.infer("typed", inputs, outputs=list(wanted))
    assert [output.name for output in result.get_response().outputs] == [
        "int64",
        "uint8",
    ]
    np.testing.assert_array_equal(result.as_numpy("uint8"), arrays["uint8"])


def test_no_batch_axis_in_gives_none_out(client):
    assert client.infer("echo", tensors(row(1, 2)[0])).as_numpy("output").tolist() == [
        1,
        2,
    ]


ONE_ROW = row(1, 2).tobytes()


@pytest.mark.parametrize(
    ("tensor", "message", "words"),
    [
        ({"name": "other"}, {}, "no input is named 'other'"),
        ({"datatype": "BYTES"}, {}, "models take numbers, not 'BYTES'"),
        ({"shape": []}, {}, "2 values but no shape"),
        ({"shape": [-1, 2]}, {}, "does not fit"),
        ({"shape": [1 << 62, 2]}, {}, "does not fit"),
        ({"shape": [2, 1]}, {}, "its shape must be"),
        ({"contents": {"fp32_contents": [1, 2]}}, {}, "send only one"),
        (
            {"parameters": {"shared_memory_region": {"string_param": "a"}}},
            {},
            "leave it out",
        ),
        ({"datatype": "INT32"}, {}, "beyond the limit"),
        (
            {"datatype": "FP16"},
            {"raw_input_contents": []},
            "only in raw_input_contents",
        ),
        (
            {"contents": {"int_contents": [1, 2]}},
            {"raw_input_contents": []},
            "no FP32 values",
        ),
        ({}, {"raw_input_contents": [ONE_ROW[1:]]}, "it has 7 bytes"),
        ({}, {"raw_input_contents": [ONE_ROW] * 2}, "2 entries for 1 inputs"),
        ({}, {"inputs": [], "raw_input_contents": []}, "got 0 inputs"),
        ({}, {"outputs": [{"name": "other"}]}, "no output is named 'other'"),
        (
            {},
            {
                "outputs": [
                    {
                        "name": "output",
                        "parameters": {"classification": {"int64_param": 1}},
                    }
                ]
            },
            "leave it out",
        ),
        ({}, {"model_version": "9"}, "has no version 9"),
        (
            {},
            {"parameters": {"sequence_id": {"double_param": 1}}},
            "a whole number or a string",
        ),
        ({}, {"parameters": {"sequence_start": {"int64_param": 1}}}, "must be a bool"),
        (
            {},
            {"parameters": {"sequence_end": {"bool_param": True}}},
            "need a sequence_id",
        ),
        ({}, {"parameters": {"step": {"int64_param": -1}}}, "from 0 up"),
        ({}, {"model_name": "sum"}, "must give a sequence_id"),
    ],
)
def test_a_bad_request_is_refused_and_a_stream_goes_on(stub, tensor, message, words):
    def request(tensor, message):
        tensor = {"name": "input", "datatype": "FP32", "shape": [1, 2]} | tensor
        good = {
            "model_name": "echo",
            "inputs": [tensor],
            "raw_input_contents": [ONE_ROW],
        }
        return service_pb2.ModelInferRequest(**good | message)

    bad, good = request(tensor, message | {"id": "bad"}), request({}, {"id": "good"})
    with pytest.raises(grpc.RpcError) as caught:
        stub.ModelInfer(bad)
    assert words in caught.value.details()

    first, second, third = stub.ModelStreamInfer(iter([good, bad, good]))
    assert words in second.error_message
    assert second.infer_response.id == "bad"
    assert not second.infer_response.raw_output_contents
    assert first == third
    assert first.infer_response.raw_output_contents == [ONE_ROW]
    assert first.infer_response.parameters["triton_final_response"].bool_param


def test_a_timeout_refuses_what_has_not_begun(client):
    inputs = tensors(np.zeros((50_000, 2), np.float32))
    with refused("timeout passed", "DEADLINE_EXCEEDED"):
        client.infer("echo", inputs, timeout=1)  # Reading them takes longer.
    client.infer("echo", inputs, timeout=600_000_000)


def test_a_header_makes_a_refusal_end_the_stream(server):
    with (
        stream_to(server, {"triton_grpc_error": "true"}) as stream,
        refused("no model is named", "NOT_FOUND"),
    ):
        stream.infer("absent", row(1))


@pytest.mark.parametrize("sequence", [7, 2**63 - 1, "robot ü/1"])
def test_a_sequence_runs_from_start_to_end(client, sequence):
    with refused("must specify the START flag", "INVALID_ARGUMENT"):
        add(client, 1, sequence)
    with refused("must specify the START flag", "INVALID_ARGUMENT"):
        add(client, 1, sequence, step=0)
    assert add(client, 1, sequence, start=True) == 1
    assert add(client, 2, sequence) == 3
    assert add(client, 5, sequence, start=True) == 5
    assert add(client, 1, sequence, end=True) == 6
    with refused("must specify the START flag", "INVALID_ARGUMENT"):
        add(client, 1, sequence)
    assert add(client, 9, sequence, start=True, end=True) == 9


def test_a_refused_step_moves_nothing(client):
    add(client, 1, "steady", start=True)
    with refused("send finite numbers", "INVALID_ARGUMENT"):
        add(client, np.nan, "steady", end=True)
    with refused("no output is named", "INVALID_ARGUMENT"):
        add(client, 10, "steady", outputs=[triton.InferRequestedOutput("other")])
    with refused("send one row", "INVALID_ARGUMENT"):
        client.infer("sum", tensors(np.ones((2, 1), np.float32)), sequence_id="steady")
    assert add(client, 1, "steady") == 2


@pytest.mark.parametrize(
    "fault", [{"value": np.nan}, {"value": 1, "model_version": "9"}]
)
def test_nothing_runs_on_the_state_that_a_failed_start_was_to_replace(server, fault):
    with stream_to(server) as stream:
        add(stream, 100, "again", start=True)
        with pytest.raises(InferenceServerException):
            add(stream, sequence="again", start=True, **fault)
        with refused("must specify the START flag"):
            add(stream, 1, "again")


def test_a_sequence_is_the_session_of_that_id(server, client):
    add(client, 1, 42, start=True)
    assert json.loads(server.ctl("step", "sum", "-s", "42", "2", "--json").stdout)[
        "outputs"
    ][0]["values"] == [3]
    assert add(client, 4, "42") == 7


def test_numbered_requests_run_once(client):
    add(client, 1, "counted", start=True, step=0)
    assert add(client, 2, "counted", step=1) == 3
    assert add(client, 2, "counted", step=1) == 3
    with refused("expected step 2", "FAILED_PRECONDITION"):
        add(client, 2, "counted", step=3)
    assert add(client, 2, "counted", step=2) == 5


def test_a_start_with_an_old_number_ends_the_old_sequence(client):
    for step in range(2):
        add(client, 1, "reused", start=step == 0, step=step)
    with refused("in the past", "FAILED_PRECONDITION"):
        add(client, 5, "reused", start=True, step=0)
    with refused("START flag", "INVALID_ARGUMENT"):
        add(client, 5, "reused", step=2)


def test_required_steps_take_numbers_or_one_stream(serve, flags):
    server = serve("--require-steps", *flags)
    with client_of(server) as client:
        assert client.infer("echo", tensors(row(1, 2))).as_numpy("output").size == 2
        with refused("one stream, or number", "INVALID_ARGUMENT"):
            add(client, 1, "call", start=True)
        add(client, 1, "call", start=True, step=0)
        assert add(client, 1, "call", step=1) == 2

    with stream_to(server) as first, stream_to(server) as second:
        add(first, 1, "flow", start=True)
        assert add(first, 1, "flow") == 2
        for sequence in ("flow", "call"):
            with refused("may be out of date"):
                add(second, 1, sequence)
        assert add(second, 5, "flow", start=True) == 5
        with refused("may be out of date"):
            add(first, 1, "flow")

    server.restart()
    with stream_to(server) as stream:
        with refused("cut off by a restart"):
            add(stream, 1, "flow")
        assert add(stream, 1, "call", step=2) == 3


def test_each_token_has_its_own_sequences(serve, flags, tmp_path):
    (tmp_path / "tokens").write_text(f"a robot {'a' * 16}\nb robot {'b' * 16}\n")
    a, b = ({"authorization": f"Bearer {name * 16}"} for name in "ab")
    with client_of(serve("--tokens", tmp_path / "tokens", *flags)) as client:
        add(client, 1, 1, start=True, headers=a)
        with refused("must specify the START flag", "INVALID_ARGUMENT"):
            add(client, 10, 1, headers=b)
        with refused("send finite numbers", "INVALID_ARGUMENT"):
            add(client, np.nan, 1, start=True, headers=b)
        add(client, 10, 1, start=True, end=True, headers=b)
        assert add(client, 1, 1, headers=a) == 2


def test_perf_analyzer_streams_with_a_token_under_required_steps(
    serve, flags, tmp_path
):
    (tmp_path / "tokens").write_text(f"a robot {'a' * 16}\n")
    server = serve("--require-steps", "--tokens", tmp_path / "tokens", *flags)
    run(
        *(tool("perf_analyzer"), "-i", "grpc", "-u", server.address, "-m", "sum"),
        *("--streaming", "--concurrency-range", "4", "--request-count", "100"),
        *("-H", f"authorization: Bearer {'a' * 16}"),
    )
    assert server.metric('reflexd_steps_total{model="sum"}') >= 100


def test_versions_and_the_index(serve, flags, files):
    server = serve(*flags)
    with client_of(server) as client, reflexd.Client(server.address) as native:

        def version(sequence, **options):
            result = client.infer(
                "sum", tensors(row(1)), sequence_id=sequence, **options
            )
            return result.get_response().model_version

        assert version(1, sequence_start=True) == "1"
        native.models.upload("sum", files["sum"])
        assert version(1) == "1"
        assert version(2, sequence_start=True) == "2"
        assert version(3, sequence_start=True, model_version="1") == "1"
        assert client.get_model_metadata("sum").versions == ["1", "2"]

        server.ctl("revoke", "sum", "1")
        with refused("revoked", "FAILED_PRECONDITION"):
            version(1)
        assert client.get_model_metadata("sum").versions == ["2"]
        assert [
            (m.name, m.version, m.state)
            for m in client.get_model_repository_index().models
        ] == [
            ("echo", "1", "READY"),
            ("sum", "1", "UNAVAILABLE"),
            ("sum", "2", "READY"),
            ("typed", "1", "READY"),
        ]
        client.load_model("sum")
        with refused("no model is named", "NOT_FOUND"):
            client.load_model("absent")
        with refused("reflexctl upload", "UNIMPLEMENTED"):
            client.load_model("sum", config="{}")


def test_statistics_count_what_happened(serve, flags):
    with client_of(serve(*flags)) as client:
        began = time.time()
        for rows in (1, 5):
            client.infer("echo", tensors(np.ones((rows, 2), np.float32)))
        with pytest.raises(InferenceServerException):
            client.infer("echo", tensors(row(1)))
        for step in (0, 1, 1):
            add(client, 1, 1, start=step == 0, step=step)
        ended = time.time()
        echo, total, typed = client.get_inference_statistics().model_stats
        assert len(client.get_inference_statistics("sum", "1").model_stats) == 1

    def counts(model):
        times = model.inference_stats
        return (
            model.inference_count,
            model.execution_count,
            times.success.count,
            times.fail.count,
        )

    assert counts(echo) == (6, 2, 2, 1)
    assert counts(total) == (2, 2, 3, 0)  # The retry ran nothing.
    assert counts(typed) == (0, 0, 0, 0)
    assert typed.last_inference == 0
    for model in (echo, total):
        times = model.inference_stats
        parts = [
            times.compute_input,
            times.queue,
            times.compute_infer,
            times.compute_output,
        ]
        assert times.compute_infer.ns > 0
        assert (
            sum(part.ns for part in parts) == times.success.ns < (ended - began) * 1e9
        )
        assert began - 1 < model.last_inference / 1000 < ended + 1
