"""Pictures, what Pillow reads in them, and policies that show what they were given."""

import io
import json

import numpy as np
from PIL import Image

HEIGHT, WIDTH = 21, 34  # No multiples of a JPEG's blocks.


def picture(seed=0, height=HEIGHT, width=WIDTH, grain=40):
    """Slopes of colour under a sensor's noise."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8))
    pixels = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
    noise = random.normal(0, grain, pixels.shape)
    return Image.fromarray(np.clip(pixels + noise, 0, 255).astype(np.uint8))


def encode(image, kind="JPEG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pixels(file, mode="RGB"):
    return np.asarray(Image.open(io.BytesIO(file)).convert(mode))


def mirror(shape=(HEIGHT, WIDTH, 3), dtype="uint8", *, sums=False, **metadata):
    """Gives back its input "top", or with `sums` the sum of the episode's."""
    model = {
        "inputs": [{"name": "top", "shape": list(shape), "dtype": dtype}],
        "layers": [{"type": "activation", "name": "seen"}],
        "metadata": {f"reflexd.{key}": str(value) for key, value in metadata.items()},
    }
    if sums:
        model["states"] = [{"name": "sum", "shape": list(shape), "next": "seen"}]
        model["layers"] = [{"type": "add", "name": "seen", "inputs": ["top", "sum"]}]
    return json.dumps(model).encode()


def arm(seeded=True):
    """A policy with state, whose joints lie between two cameras."""
    cameras = {
        "top": {"shape": [HEIGHT, WIDTH, 3], "dtype": "uint8"},
        "joints": {"shape": [2]},
        "wrist": {"shape": [3, HEIGHT, WIDTH]},
    }
    layers = [
        {"type": "reshape", "name": f"flat_{name}", "inputs": [name], "shape": [-1]}
        for name in cameras
    ]
    layers += [
        {"type": "concat", "inputs": [layer["name"] for layer in layers]},
        {"type": "dense", "out": 4, "parameters": {} if seeded else {"weights": 1}},
        {"type": "dense", "out": 2, "name": "change"},
        {"type": "add", "name": "action", "inputs": ["change", "last"]},
    ]
    model = {
        "inputs": [{"name": name, **port} for name, port in cameras.items()],
        "states": [{"name": "last", "shape": [2], "next": "action"}],
        "layers": layers,
        "seed": 1,
    }
    return json.dumps(model).encode()
