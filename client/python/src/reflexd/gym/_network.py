"""An untrained policy that fits an environment."""

import json
import math
from collections.abc import Sequence
from typing import Any

from reflexd.gym._simulator import Environment, spaces_of
from reflexd.gym._spaces import Actions, Port, ports_of

Layer = dict[str, Any]


def _constant(name: str, values: list[int]) -> Layer:
    layer = {"name": name, "type": "constant", "inputs": [], "shape": [len(values)]}
    return layer | {"parameters": {"value": values}}


def _features(port: Port, name: str) -> list[Layer]:
    """Layers that end in a flat row, called `name`. Choices become one-hot."""
    size = math.prod(port.shape)
    flat = {"type": "reshape", "inputs": [port.name], "shape": [size]}
    if port.ranges is None:
        return [flat | {"name": name}]
    elements = [i for i, choices in enumerate(port.ranges) for _ in choices]
    flat_name, which, spread, choice = (
        f"{name}_{part}" for part in ("flat", "element", "spread", "choice")
    )
    return [
        flat | {"name": flat_name},
        _constant(which, elements),
        {"name": spread, "type": "gather", "inputs": [flat_name, which]},
        _constant(choice, [value for choices in port.ranges for value in choices]),
        {"name": name, "type": "arithmetic", "operation": "equal"}
        | {"inputs": [spread, choice]},
    ]


def _input_layers(ports: list[Port]) -> list[Layer]:
    if len(ports) == 1 and ports[0].ranges is None and len(ports[0].shape) == 1:
        return []
    names = [f"_input_{index}" for index in range(len(ports))]
    pairs = zip(ports, names, strict=True)
    layers = [layer for port, name in pairs for layer in _features(port, name)]
    return layers + [{"type": "concat", "inputs": names}] * (len(ports) > 1)


def _action_layers(actions: Actions) -> list[Layer]:
    counts = [len(choices) for choices in actions.ranges or ()]
    layers = [{"type": "dense", "out": sum(counts) or actions.size}]
    if counts and actions.shape:
        layers += [{"type": "sample", "distribution": "categorical", "choices": counts}]
    if len(actions.shape) > 1:
        layers += [{"type": "reshape", "shape": actions.shape}]
    return layers


def describe(
    envs: Environment,
    *,
    hidden: Sequence[int] = (64, 64),
    activation: str = "tanh",
    memory: int = 0,
    seed: int = 0,
) -> str:
    """Returns the JSON description of an untrained policy for these spaces.

    Its input is `observation`. A Dict or a Tuple has an input for each array instead,
    named by its keys, such as "arm.joints". Its output is `action`.

    Args:
        envs: The environment.
        hidden: The widths of the dense layers.
        activation: What follows each of them.
        memory: The width of a GRU before them, for a task that hides some state.
        seed: Of the weights.
    """
    observation_space, action_space = spaces_of(envs)
    ports = ports_of(observation_space)
    layers = _input_layers(ports)
    if memory:
        layers += [{"type": "gru", "hidden": memory}]
    layers += [{"type": "dense", "out": n, "activation": activation} for n in hidden]
    layers += _action_layers(Actions(action_space))
    layers[-1]["name"] = "_head"
    description = {
        "inputs": [{"name": port.name, "shape": port.shape} for port in ports],
        "seed": seed,
        "layers": layers,
        "outputs": [{"name": "action", "value": "_head"}],
    }
    return json.dumps(description, default=int)  # For NumPy's integers.
