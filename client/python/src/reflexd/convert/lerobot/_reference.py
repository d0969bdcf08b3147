"""Has LeRobot itself make the example, and checks our arrangement of it by that."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lerobot.policies import prepare_observation_for_inference

from reflexd.convert._errors import ConversionError
from reflexd.convert._example import NOT_FINITE, Example, draw_input
from reflexd.convert._keyed_noise import keyed_normal
from reflexd.convert.lerobot._checkpoint import Checkpoint, Tensors
from reflexd.convert.lerobot._network import Network

# Beyond this many input values or weights, the example is as short as it can be.
_SMALL_INPUT, _FEW_WEIGHTS = 1 << 14, 1 << 22
_TOLERANCE = 1e-3  # Of the largest action.


class GivenNoise(torch.overrides.TorchFunctionMode):
    """Answers this thread's calls of `torch.randn` with the rows of a tensor."""

    def __init__(self, noise: torch.Tensor) -> None:
        super().__init__()
        self._rows = iter(noise)

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        arguments: Sequence[Any] = (),
        keywords: dict[str, Any] | None = None,
    ) -> Any:
        if function is torch.randn:
            return next(self._rows).clone()
        return function(*arguments, **(keywords or {}))


def _batch(checkpoint: Checkpoint, tick: Sequence[torch.Tensor]) -> Tensors:
    pairs = zip(checkpoint.inputs, tick, strict=True)
    frame = {port.name: x.numpy() for port, x in pairs}
    frame = prepare_observation_for_inference(frame, torch.device("cpu"))
    batch = checkpoint.preprocessor(frame)
    return {key: x for key, x in batch.items() if key.startswith("observation.")}


def _action(network: Network, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    checkpoint, row = network.checkpoint, [x[0] for x in inputs]
    if network.history:
        ticks = [_batch(checkpoint, tick) for tick in zip(*row, strict=True)]
        batch = {key: torch.stack([x[key] for x in ticks], 1) for key in ticks[0]}
    else:
        batch = _batch(checkpoint, row)
    if network.has_state:
        return checkpoint.postprocessor(checkpoint.policy.select_action(batch))
    chunk = checkpoint.policy.predict_action_chunk(batch)
    return checkpoint.postprocessor(chunk[:, : network.config.n_action_steps])


def _example_inputs(checkpoint: Checkpoint, network: Network) -> list[torch.Tensor]:
    size = sum(math.prod(port.shape) for port in checkpoint.inputs)
    weights = sum(x.numel() for x in checkpoint.policy.parameters())
    robots = 2 if size <= _SMALL_INPUT and weights <= _FEW_WEIGHTS else 1
    steps = 3 if network.has_state else 1
    generator = torch.Generator().manual_seed(0)
    ticks = math.prod(network.history)
    return [
        draw_input(port, steps * ticks, robots, generator)
        .unflatten(0, (steps, ticks))
        .transpose(1, 2)
        .reshape(steps, robots, *network.history, *port.shape)
        for port in checkpoint.inputs
    ]


def _replay_noise(network: Network, robot: int, step: int) -> torch.Tensor:
    """What the server draws there when it replays an example."""
    if network.noise_shape is None:
        return torch.empty(0)
    return torch.from_numpy(keyed_normal(0, str(robot), step, network.noise_shape))


def checked_example(checkpoint: Checkpoint, network: Network) -> Example:
    example = Example(_example_inputs(checkpoint, network), [])
    steps, robots = example.inputs[0].shape[:2]
    episodes = []
    for robot in range(robots):
        inputs = [example.inputs_at(step, robot) for step in range(steps)]
        noises = [_replay_noise(network, robot, step) for step in range(steps)]
        checkpoint.policy.reset()
        actions = []
        for given, noise in zip(inputs, noises, strict=True):
            with GivenNoise(noise):
                actions.append(_action(network, given))
        expected = torch.cat(actions)
        if not expected.isfinite().all():
            raise ConversionError(NOT_FINITE)
        error = (torch.cat(network.run(inputs, noises)) - expected).abs().max()
        if not error <= _TOLERANCE * expected.abs().max():
            raise ConversionError(
                f"the converted policy is {error:.3g} off LeRobot's, so the installed "
                "LeRobot computes something that the converter does not know; convert "
                "it with LeRobot 0.7"
            )
        episodes.append(expected)
    return dataclasses.replace(example, outputs=[torch.stack(episodes, 1)])
