"""Models whose results were recorded by PyTorch, ONNX Runtime or RLtools."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness import CORPUS, ROOT, reflexctl

# A compiler takes seconds for each megabyte of weights.
LARGEST_HEADER_MODEL = 10**9 if os.environ.get("ALL_MODELS") else 300_000


@dataclass
class Case:
    name: str
    model: Path
    inputs: dict  # By port, [steps, rows, ...].
    outputs: dict
    atol: float

    def check(self, outputs):
        for port, expected in self.outputs.items():
            assert outputs[port].shape == expected.shape, (self.name, port)
            np.testing.assert_allclose(
                outputs[port],
                expected,
                atol=self.atol,
                rtol=1e-5,
                err_msg=f"{self.name}: {port}",
            )


def array(entry):
    values = entry["data"] if "data" in entry else entry["values"]
    return np.array(values, np.float32).reshape(entry["shape"])


def torch_layers():
    """The entries that run as a served model does."""
    entries = json.loads((ROOT / "tests/data/torch_layers.json").read_text())["cases"]
    return [e for e in entries if not e.get("training") and "resets" not in e]


def layer_cases(folder):
    cases = []
    for entry in torch_layers():
        name, model = entry["name"].replace(" ", "_"), entry["model"]
        path = folder / f"{name}.json"
        path.write_text(json.dumps(model))
        ports = zip(model["inputs"], entry["inputs"], strict=True)
        inputs = {port["name"]: array(values) for port, values in ports}
        outputs = {
            port["name"]: array(entry["expected"][f"output {i}"])
            for i, port in enumerate(model["outputs"])
        }
        cases.append(Case(name, path, inputs, outputs, 2e-5))
    return cases


def recorded_case(name, record, model):
    record = json.loads(record.read_text())
    inputs, outputs = (
        {port: array(entry) for port, entry in record[side].items()}
        for side in ("inputs", "outputs")
    )
    return Case(name, model, inputs, outputs, record["atol"])


def corpus_cases(kind="*"):
    """Empty without a corpus, which makes pytest skip."""
    return [
        recorded_case(path.parent.name, path, next(path.parent.glob("model.*")))
        for path in sorted(CORPUS.glob(f"{kind}/*/case.json"))
    ]


def onnx_fixtures():
    return [
        recorded_case(path.stem, path, path.with_suffix(".onnx"))
        for path in sorted((ROOT / "tests/data/onnx/recorded").glob("*.json"))
    ]


def case_name(case):
    return case.name


def describe(folder, name, **model):
    """Writes a JSON description with seeded weights."""
    path = folder / f"{name}.json"
    path.write_text(json.dumps({"seed": 1, **model}))
    return path


def convert(model, to, path, *flags):
    reflexctl("convert", model, "--format", to, "-o", path, *flags)
    return path


def inspect(model):
    return json.loads(reflexctl("inspect", model, "--json").stdout)


def refusal(model, to, folder):
    result = reflexctl(
        "convert", model, "--format", to, "-o", folder / "refused", check=False
    )
    assert result.returncode == 1, result.stderr
    assert not (folder / "refused").exists()
    return result.stderr
