"""The example: what the source itself returns over several steps."""

import dataclasses
import math
from collections.abc import Sequence

import torch

from reflexd.convert._capture import running
from reflexd.convert._errors import ConversionError
from reflexd.convert._memory import Memory
from reflexd.convert._policy import Input, Policy
from reflexd.convert._program import Program

_STEPS = 16
# Each robot's inputs, in stddevs. Calm ones keep an action off its bounds, so that
# every weight shows, and wild ones reach the clamps.
_SPREADS = (1.0, 0.1, 0.5, 4.0)
# Beyond this many input values, as with images, the example is made shorter.
_MAX_VALUES = 1 << 18
NOT_FINITE = (
    "its results are NaN or infinite; if its training diverged, convert an earlier "
    "checkpoint"
)


@dataclasses.dataclass
class Example:
    """A tensor [steps, robots, ...] for each port."""

    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]

    def inputs_at(self, step: int, robot: int) -> list[torch.Tensor]:
        return [tensor[step, robot][None].clone() for tensor in self.inputs]


def draw_input(
    port: Input, steps: int, robots: int, generator: torch.Generator
) -> torch.Tensor:
    shape = (steps, robots, *port.shape)
    if port.dtype == torch.uint8 and port.samples is None:
        return torch.randint(256, shape, generator=generator, dtype=port.dtype)
    if not port.dtype.is_floating_point:
        if port.samples is None:
            return torch.randint(2, shape, generator=generator).to(port.dtype)
        rows = torch.randint(len(port.samples), (steps, robots), generator=generator)
        return port.samples[rows].to(port.dtype)
    spreads = torch.tensor(_SPREADS[:robots]).view(robots, *[1] * len(port.shape))
    values = torch.randn(shape, generator=generator) * spreads
    if port.usual is not None:
        mean, stddev = (each.reshape(tuple(port.shape)) for each in port.usual)
        values = mean + stddev * values
    return values.to(port.dtype)


def _run(policy: Policy, memory: Memory, inputs: list[torch.Tensor]) -> Example:
    example = Example(inputs, [])
    steps, robots = inputs[0].shape[:2]
    results = []
    for robot in range(robots):
        with memory.restoring():
            for step in range(steps):
                given = example.inputs_at(step, robot)
                with running():
                    results.append([output.clone() for output in policy.step(given)])
            memory.check_numbers_are_unchanged()
    for port in zip(*results, strict=True):
        example.outputs.append(
            torch.cat(port).unflatten(0, (robots, steps)).transpose(0, 1)
        )
    return example


def make_example(policy: Policy) -> Example:
    """Runs the policy on made-up inputs, for each robot from its initial state."""
    size = sum(math.prod(port.shape) for port in policy.inputs)
    robots = min(max(_MAX_VALUES // (size * _STEPS), 1), len(_SPREADS))
    steps = min(max(_MAX_VALUES // size, 3), _STEPS)
    generator = torch.Generator().manual_seed(0)
    drawn = [draw_input(port, steps, robots, generator) for port in policy.inputs]
    # A policy may take a logarithm or a root of a reading, or check its range.
    tame = [x.sigmoid() if x.is_floating_point() else x for x in drawn]
    memory = Memory(policy.module)
    for inputs in (drawn, tame):
        try:
            example = _run(policy, memory, inputs)
        except ConversionError:
            raise
        except Exception:
            if inputs is tame:
                raise
            continue
        if all(output.isfinite().all() for output in example.outputs):
            return example
    raise ConversionError(NOT_FINITE)


def check_program(program: Program, example: Example, names: Sequence[str]) -> None:
    """Refuses a recording that is not what the source computes."""
    steps, robots = example.inputs[0].shape[:2]
    for robot in range(robots):
        states = [state.initial for state in program.states]
        for step in range(steps):
            results = program(*example.inputs_at(step, robot), *states)
            states = results[len(names) :]
            for name, result, port in zip(
                names, results, example.outputs, strict=False
            ):
                error = (result[0].double() - port[step, robot].double()).abs().max()
                if error <= 1e-6 + 1e-4 * port.double().abs().max():
                    continue
                raise ConversionError(
                    f"the converted policy's {name!r} is {error:.3g} off the source's "
                    f"at step {step}, so forward depends on something that cannot be "
                    "followed; compute with tensors only, and keep all state in "
                    "buffers that start at their full size"
                )
