"""The three formats, from a running server."""

from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

import reflexd
from export_cases import convert, corpus_cases, describe
from export_runtimes import compile_headers, run_onnx
from harness import corpus

LAYERS = [
    {"type": "standardize"},
    {"type": "dense", "out": 8, "activation": "tanh"},
    {"type": "gru", "hidden": 4, "parameters": {"initial_h": 0.25}},
]


def test_downloads_carry_the_current_statistics(server, client, tmp_path):
    model = describe(tmp_path, "m", inputs=[{"shape": [3]}], layers=LAYERS)
    client.models.upload("walk-2.b", model)
    x = np.random.default_rng(0).normal(5, 3, (6, 20, 3)).astype(np.float32)
    stale = client.evaluate("walk-2.b", x)
    client.models.update_normalization("walk-2.b", x, rule="batch_average")
    expected = client.evaluate("walk-2.b", x)
    assert np.abs(expected - stale).max() > 0.1

    def download(to):
        result = server.ctl("download", "walk-2.b", "--format", to, "-o", tmp_path / to)
        assert f"({to}, " in result.stdout and "revision: 1" in result.stdout
        assert ("starts at zero" in result.stderr) == (to == "onnx")
        return tmp_path / to

    (header,) = compile_headers(tmp_path, {download("cpp"): "reflexd_walk_2_b"})
    assert header.name == "walk-2.b" and header.check_example()
    for y in header.run({"input": x}), run_onnx(download("onnx"), {"input": x}):
        np.testing.assert_allclose(y["output"], expected, atol=1e-5)

    client.models.upload("again", download("rltools"))
    np.testing.assert_array_equal(client.evaluate("again", x), expected)
    digests = {client.models.get(name).weights_digest for name in ("walk-2.b", "again")}
    assert len(digests) == 1
    with h5py.File(tmp_path / "rltools") as file:
        layer = file["actor/layers/0"]
        running = layer["running_mean/parameters"]
        np.testing.assert_allclose(running, x.mean((0, 1)), rtol=1e-5)
        assert layer["age/value"][0, 0] == 1


def test_many_at_once_equal_convert(server, client, tmp_path):
    """Both transfer threads write HDF5, with the example that was uploaded."""
    corpus("rltools")
    expected = {}
    for case in corpus_cases("rltools")[:4]:
        client.models.upload(case.name, case.model)
        expected[case.name] = convert(
            case.model, "rltools", tmp_path / "m"
        ).read_bytes()

    def is_right(number):
        name, path = list(expected)[number % 4], tmp_path / str(number)
        server.ctl("download", name, "--format", "rltools", "-o", path)
        return path.read_bytes() == expected[name]

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(16)))


def test_refusals(server, client, tmp_path):
    layers = [{"type": "lstm", "name": "memory", "hidden": 2}]
    model = describe(tmp_path, "m", inputs=[{"shape": [3]}], layers=layers)
    client.models.upload("lstm", model)
    with pytest.raises(reflexd.FailedPreconditionError, match="'memory' .lstm."):
        client.models.download("lstm", format="rltools")
    flags = ["download", "lstm", "--namespace", "a::b", "-o", "-"]
    assert "namespace a::b {" in server.ctl(*flags, "--format", "cpp").stdout
    assert server.ctl(*flags, "--format", "onnx", check=False).returncode == 2


def test_memory_is_reserved_first(serve, tmp_path):
    server = serve("--max-upload-bytes", "1MiB")
    layers = [{"type": "embedding_lookup", "vocabulary": 23_000, "dim": 1000}]
    layers[0]["parameters"] = {"weights": 1}
    model = describe(tmp_path, "m", inputs=[{"shape": [1]}], layers=layers)
    server.ctl("upload", "wide", model)
    result = server.ctl("download", "wide", "--format=cpp", "-o", "-", check=False)
    assert "RESOURCE_EXHAUSTED" in result.stderr and "convert" in result.stderr
