"""The server's keyed noise (core/ops/keyed_noise.cc), whose numbers never change."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# What the ONNX import calls a model's first noise layer.
_LAYER = "noise"
_GAMMA = 0x9E3779B97F4A7C15


def _split_mix(seed: int, count: int = 1) -> NDArray[np.uint64]:
    z = np.uint64(seed) + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(_GAMMA)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(z ^ (z >> np.uint64(31)), np.uint64)


def _first(seed: int, text: str = "") -> int:
    for byte in text.encode():
        seed = _first(seed) ^ byte
    return int(_split_mix(seed)[0])


def _mixed(a: int, b: int) -> int:
    return _first(_first(a) ^ b)


def keyed_normal(
    key: int, session: str, step: int, shape: Sequence[int]
) -> NDArray[np.float32]:
    """What a model's only RandomNormal node gives at that step of that session."""
    seed = _mixed(_mixed(_first(key, session), step), _first(0, _LAYER))
    size = math.prod(shape)
    units = ((_split_mix(seed, size + size % 2) >> np.uint64(41)) + 0.5) / 2**23
    radius, angle = np.sqrt(-2 * np.log(units[::2])), 2 * np.pi * units[1::2]
    pairs = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
    return np.asarray(pairs.ravel()[:size].reshape(shape), np.float32)
