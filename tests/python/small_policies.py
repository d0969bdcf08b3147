"""Policies whose actions a test can work out by itself."""

import json

import numpy as np

JOINTS = ["hip", "knee", "ankle"]


def policy(*, recurrent=False, port="input", names=None, gain=1.0, size=3, **more):
    """Returns `gain` times its input, or if recurrent times the sum of its inputs."""
    dense = {"weights": (gain * np.eye(size)).tolist(), "bias": 0}
    model = {
        "inputs": [{"name": port, "shape": [size]}],
        "layers": [
            {"type": "dense", "name": "dense", "out": size, "parameters": dense}
        ],
        "metadata": {},
    }
    if recurrent:
        model["states"] = [{"name": "sum", "shape": [size], "next": "total"}]
        model["layers"].insert(
            0, {"type": "add", "name": "total", "inputs": [port, "sum"]}
        )
    if names:
        model["metadata"] = {f"reflexd.elements.{p}": names for p in (port, "output")}
    return json.dumps(model | more).encode()


def standardize(mean, stddev, **more):
    parameters = {"mean": list(mean), "precision": [1 / s for s in stddev]}
    return {"type": "standardize", "parameters": parameters, **more}
