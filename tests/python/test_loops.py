"""A loop through a server, against what ONNX Runtime gave for it."""

import json

import numpy as np

import reflexd
from export_cases import array
from harness import PATIENCE, ROOT

FLOWS = ROOT / "tests/data/onnx/flows"


def recorded(turns):
    case = json.loads((FLOWS / f"flow_{turns}.json").read_text())
    inputs = {name: array(entry) for name, entry in case["inputs"].items()}
    return FLOWS / f"flow_{turns}.onnx", inputs, array(case["outputs"]["action"])


def test_a_thousand_turns_are_served_from_a_few_layers(serve):
    path, inputs, expected = recorded(1000)
    with reflexd.Client(serve().address) as client:
        client.models.upload("flow", path)
        assert len(client.models.get("flow").layers) < 40
        np.testing.assert_allclose(client.evaluate("flow", inputs), expected, atol=1e-4)


def test_a_trained_loop_is_still_a_loop(serve):
    path, inputs, before = recorded(100)
    wanted = before + np.float32(0.2)
    with reflexd.Client(serve().address) as client:
        client.models.upload("flow", path)
        dataset = client.training.upload_dataset({**inputs, "action": wanted})
        job = client.training.start(
            "flow", dataset, epochs=20, learning_rate=5e-5, publish=True
        )
        client.training.wait(job, timeout=PATIENCE)
        model = client.models.get("flow", version=2)
        assert [layer.type for layer in model.layers].count("loop") == 1
        after = client.evaluate("flow", inputs, version=2)
        assert np.abs(after - wanted).mean() < 0.15  # It was 0.2.
