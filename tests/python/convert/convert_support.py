"""What the converter's tests share."""

import base64
import json

import numpy as np
import onnx
import pytest
import torch

import reflexd
from harness import PATIENCE

STEPS, ROBOTS = 10, 2
EXPLORERS = 3000


def observations(*shape):
    """[steps, robots, ...], with some steps far enough out to reach any clamp."""
    values = np.random.default_rng(7).normal(0.5, 1.5, (STEPS, ROBOTS, *shape))
    values[3::4] *= 12
    return values.astype(np.float32)


def shake(module):
    """A short run leaves weights near their start, where mistakes hardly show."""
    with torch.no_grad():
        for name, weights in module.named_parameters():
            if "std" not in name and "sigma" not in name:
                weights += torch.randn_like(weights) * 0.2


def served(client, name, inputs):
    """The actions of robots that step together, [steps, robots, ...]."""
    ports = inputs if isinstance(inputs, dict) else {"input": inputs}
    steps, robots = next(iter(ports.values())).shape[:2]
    with client.vector_session(name, robots, timeout=PATIENCE) as session:
        return np.array(
            [session.step({k: x[t] for k, x in ports.items()}) for t in range(steps)]
        )


def assert_serves(client, name, inputs, expected, atol=1e-4):
    actual, expected = served(client, name, inputs), np.asarray(expected)
    assert actual.shape == expected.shape
    assert len(np.unique(expected)) > 1, "a constant would pass"
    np.testing.assert_allclose(actual, expected, atol=atol, rtol=1e-5)


def crowd(inputs):
    """One observation, for each of many robots."""
    if isinstance(inputs, dict):
        return {key: crowd(x) for key, x in inputs.items()}
    return np.repeat(inputs[0, :1], EXPLORERS, 0)


def explored(client, name, inputs):
    """The first actions of a crowd."""
    with client.vector_session(
        name, EXPLORERS, explore=True, timeout=PATIENCE
    ) as session:
        return session.step(inputs if isinstance(inputs, dict) else {"input": inputs})


def assert_samples_like(client, name, inputs, expected):
    """Kolmogorov and Smirnov's test, which fails by chance once in a billion."""
    actual, expected = explored(client, name, inputs), np.asarray(expected)
    assert actual.shape == expected.shape
    columns = (np.sort(x.reshape(EXPLORERS, -1).T) for x in (actual, expected))
    for a, b in zip(*columns, strict=True):
        for ours, theirs in ((a, b), (b, a)):
            below = np.searchsorted(theirs, ours + 1e-4)  # Bounds differ by rounding.
            assert (np.arange(EXPLORERS) - below).max() < 0.085 * EXPLORERS


def layer_types(client, name):
    return [layer.type for layer in client.models.get(name).layers]


def _stored(client, name):
    model = onnx.load_from_string(client.models.download(name, format="onnx").data)
    return {entry.key: entry.value for entry in model.metadata_props}


def attachment(client, name, part):
    """As the server has kept it."""
    return base64.b64decode(_stored(client, name)[f"reflexd.attachment.{part}"])


def noise(client, name):
    return json.loads(client.models.get(name).metadata["reflexd.noise"])


def assert_refused(source, cause, folder, **options):
    output = folder / "refused.onnx"
    with pytest.raises(reflexd.ConversionError, match=cause):
        reflexd.convert(source, output, **options)
    assert not output.exists()
