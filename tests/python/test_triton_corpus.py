"""Triton's own clients get the corpus's expected outputs."""

import asyncio
import csv
import json

import numpy as np
import pytest
import tritonclient.grpc.aio
from tritonclient.utils import triton_to_np_dtype

from harness import corpus, run, tool
from triton_support import client_of, stream_to, tensors

MODELS = {path.parent.name: path for path in corpus().glob("*/*/case.json")}
MOST_STEPS = 30


def model_file(folder):
    files = (folder / f"model.{kind}" for kind in ("onnx", "h5", "tar", "kinfer"))
    return next(filter(lambda file: file.exists(), files))


@pytest.fixture(scope="module")
def server(serve_module):
    return serve_module(
        *(f"--model={name}={model_file(path.parent)}" for name, path in MODELS.items())
    )


class Case:
    """A model's [step, row, ...] arrays, typed as its metadata says."""

    def __init__(self, server, name):
        self.facts = json.loads(MODELS[name].read_text())
        with client_of(server) as client:
            self.metadata = client.get_model_metadata(name)
        self.inputs = self._arrays("inputs")
        self.outputs = self._arrays("outputs")
        self.steps, self.rows = next(iter(self.inputs.values())).shape[:2]

    def _arrays(self, side):
        ports = {port.name: port for port in getattr(self.metadata, side)}
        arrays = {}
        for name, array in self.facts[side].items():
            values = np.array(array["data"], triton_to_np_dtype(ports[name].datatype))
            shape = [*array["shape"][:2], *ports[name].shape[1:]]
            arrays[name] = values.reshape(shape)[:MOST_STEPS]
        return arrays

    def given(self, step, rows):
        return {name: array[step, rows] for name, array in self.inputs.items()}

    def check(self, result, step, rows):
        for name, array in self.outputs.items():
            np.testing.assert_allclose(
                result.as_numpy(name),
                array[step, rows],
                rtol=0,
                atol=self.facts["atol"],
                strict=True,
            )

    def sequence(self, step, row, first_id):
        return {
            "sequence_id": first_id + row,
            "sequence_start": step == 0,
            "sequence_end": step == self.steps - 1,
        }


@pytest.mark.parametrize("name", sorted(MODELS))
def test_each_model_matches_its_oracle(server, name):
    case = Case(server, name)
    with client_of(server) as client:
        config = client.get_model_config(name).config
        if not config.HasField("sequence_batching"):
            for step in range(case.steps):
                result = client.infer(name, tensors(case.given(step, slice(None))))
                case.check(result, step, slice(None))
            return

    # Interleaved on one stream, and all sent before a reply is read.
    order = list(np.ndindex(case.steps, case.rows))
    with stream_to(server) as stream:
        for step, row in order:
            stream.send(name, case.given(step, [row]), **case.sequence(step, row, 1))
        for step, row in order:
            case.check(stream.receive(), step, [row])
    assert server.metric(f'reflexd_sessions_open{{model="{name}"}}') == 0


def test_the_asyncio_client_runs_sequences_side_by_side(server):
    case = Case(server, "raptor")

    async def by_calls(client, row):
        for step in range(case.steps):
            inputs = tensors(case.given(step, [row]))
            result = await client.infer(
                "raptor", inputs, **case.sequence(step, row, 100)
            )
            case.check(result, step, [row])

    async def by_stream(client, row):
        async def requests():
            for step in range(case.steps):
                inputs = tensors(case.given(step, [row]))
                yield {"model_name": "raptor", "inputs": inputs} | case.sequence(
                    step, row, 200
                )

        replies = [reply async for reply in client.stream_infer(requests())]
        assert [error for _, error in replies] == [None] * case.steps
        for step, (result, _) in enumerate(replies):
            case.check(result, step, [row])

    async def main():
        async with tritonclient.grpc.aio.InferenceServerClient(
            server.address
        ) as client:
            await asyncio.gather(
                *(way(client, row) for way in (by_calls, by_stream) for row in (0, 1))
            )

    asyncio.run(main())


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("sac_mlp", ["-b", "4"]),
        ("sac_mlp", ["--async", "--streaming"]),
        ("raptor", ["--sync"]),
        ("raptor", ["--streaming"]),
    ],
)
def test_perf_analyzer_measures(server, tmp_path, model, options):
    def counts():
        with client_of(server) as client:
            times = (
                client.get_inference_statistics(model).model_stats[0].inference_stats
            )
        return np.array([times.success.count, times.fail.count])

    before = counts()
    run(
        *(tool("perf_analyzer"), "-i", "grpc", "-u", server.address, "-m", model),
        *("--concurrency-range", "2", "--request-count", "200", *options),
        *("-f", tmp_path / "report.csv"),
    )
    successes, failures = counts() - before
    assert successes >= 200
    assert failures == 0
    with (tmp_path / "report.csv").open() as file:
        (report,) = csv.DictReader(file)
    assert float(report["Inferences/Second"]) > 0
