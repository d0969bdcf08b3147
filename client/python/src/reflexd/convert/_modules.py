"""Makes a policy of a module that brings its own computation."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch

from reflexd.convert._capture import running
from reflexd.convert._errors import ConversionError, brief
from reflexd.convert._forward import (
    Call,
    as_arguments,
    call_of,
    call_with_shapes,
    for_one_robot,
    has_batch_axis,
    infer_call,
    named_outputs,
    try_call,
)
from reflexd.convert._memory import Memory, change_tensors, held_by
from reflexd.convert._normalizers import find_statistics
from reflexd.convert._options import Options
from reflexd.convert._policy import Input, Policy
from reflexd.convert._recorder import served_type, widened


class _OneRobot(torch.nn.Module):
    """Gives every port a batch axis, and keeps a state that forward returns."""

    def __init__(self, module: Any, call: Call, fed_by: Mapping[str, str]) -> None:
        super().__init__()
        self.policy = module
        # Not attributes of their own, which would be searched for state.
        self._call, self._fed_by = call, tuple(fed_by.items())
        self.fed = {name: torch.zeros_like(call.tensors[name]) for name in fed_by}

    def forward(self, *rows: torch.Tensor) -> list[torch.Tensor]:
        like = {k: x for k, x in self._call.tensors.items() if k not in self.fed}
        given = {
            name: row if has_batch_axis(like[name]) else row[0]
            for name, row in zip(like, rows, strict=True)
        }
        outputs = named_outputs(self._call(self.policy, given | self.fed))
        action = next(iter(outputs))
        for name, output in self._fed_by:
            self.fed[name] = outputs[output].reshape(self.fed[name].shape).clone()
        batched = any(map(has_batch_axis, like.values()))
        return [
            x if batched and x.shape[:1] == (1,) else x[None]
            for name, x in outputs.items()
            if name == action or name not in dict(self._fed_by).values()
        ]


def _start_episode(module: Any) -> list[str]:
    """Runs the module's own reset, since it may have been saved in mid-episode."""
    for name in ("reset", "reset_memory", "reset_state", "reset_hidden_state"):
        if not callable(getattr(module, name, None)):
            continue
        memory = Memory(module)
        try:
            with running():
                getattr(module, name)()
        except Exception:  # It needs arguments, so it is some other reset.
            memory.restore()
            continue
        if not all(map(memory.is_unchanged, module.parameters())):
            memory.restore()  # It initializes the weights.
            return []
        held = [x for x in held_by(module).values() if isinstance(x, torch.Tensor)]
        if all(map(memory.is_unchanged, held)):
            return []
        return [f"An episode starts from what the module's {name}() leaves."]
    return []


def _unpaired_states(
    inputs: Mapping[str, torch.Tensor], outputs: dict[str, torch.Tensor]
) -> list[str]:
    """Tells of further inputs and outputs that look like a memory going in and out."""
    flags = []
    for name, like in list(inputs.items())[1:]:
        if twin := next((k for k, x in outputs.items() if x.shape == like.shape), None):
            del outputs[twin]
            flags.append(f"--state {name}={twin}")
    text = "Robots send all of its inputs. If some are its memory, give"
    return [f"{text} {' '.join(flags)}."] if flags else []


def policy_of(
    source: str,
    module: Any,
    call: Call,
    options: Options,
    samples: Mapping[str, torch.Tensor] | None = None,
) -> Policy:
    """`samples` has rows that the module is known to take, for each input."""
    fed_by = options.state or {}
    result = try_call(module, Memory(module), call)
    if isinstance(result, Exception):
        raise ConversionError(
            f"forward fails for one robot ({brief(result)}); save the policy for a "
            "batch of one"
        ) from result
    outputs = named_outputs(result)
    for name, output in fed_by.items():
        if name not in call.tensors or output not in outputs:
            raise ConversionError(
                f"--state {name}={output} must name one of the inputs "
                f"({', '.join(call.tensors)}) and one of the outputs "
                f"({', '.join(outputs)})"
            )
        if call.tensors[name].numel() != outputs[output].numel():
            raise ConversionError(
                f"--state {name}={output} pairs {call.tensors[name].numel()} values "
                f"with {outputs[output].numel()}; name its next value. If it is a "
                "cache that grows, export it with torch.onnx.export, with its length "
                "as a dynamic axis, and upload that file"
            )
    ports = {name: x for name, x in call.tensors.items() if name not in fed_by}
    if not ports:
        raise ConversionError("the policy has no input; give it an observation")
    action, *others = outputs
    shape = outputs[action].shape
    if any(map(has_batch_axis, ports.values())) and len(shape) > 1 and shape[0] > 1:
        raise ConversionError(
            f"forward returns {list(shape)} for one robot, so its buffers are for "
            f"{shape[0]}; save the policy for a batch of one"
        )

    statistics = find_statistics(module)
    inputs = []
    for name, like in ports.items():
        row = like[0] if has_batch_axis(like) else like
        is_alone = len(ports) == 1 and name in (call.layout or [name])
        port = Input("input" if is_alone else name, row.shape, row.dtype)
        if samples is not None:
            port.samples = samples[name].reshape(-1, *row.shape)
        for each in statistics:
            if port.usual is None and each.mean.numel() == math.prod(row.shape):
                port.usual = each.mean, each.stddev
        inputs.append(port)
    names = [action, *(name for name in others if name not in fed_by.values())]
    for port in inputs:
        if port.name in names:
            port.name += "_in"
    policy = Policy(
        source, _OneRobot(module, call, fed_by), inputs, names, rebuilt=False
    )
    policy.assumptions += _unpaired_states(ports, {x: outputs[x] for x in names[1:]})
    return policy


def _in_float32_on_cpu(module: torch.nn.Module) -> torch.nn.Module:
    """The module, or a copy if it has to change. The server computes in float32."""
    tensors = [x for x in held_by(module).values() if isinstance(x, torch.Tensor)]
    if all(x.is_cpu and served_type(x.dtype) == x.dtype for x in tensors):
        return module
    moved = copy.deepcopy(module).cpu()
    change_tensors(moved, lambda x: widened(x.cpu()))
    return moved


def read(source: str, module: Any, options: Options, traced: Any = None) -> Policy:
    module = _in_float32_on_cpu(module).eval()
    notices = _start_episode(module)
    fed = list(options.state or {})
    given = options.example_inputs
    if given is None and options.input_shape is not None:
        call, samples = call_with_shapes(module, options.input_shape, fed), None
    elif given is None and traced is None:
        call, samples = infer_call(module), None
    else:
        given = traced if given is None else given
        call = call_of(module, as_arguments(given))
        samples = call.tensors
        call = for_one_robot(module, call, fed)
    policy = policy_of(source, module, call, options, samples)
    policy.notices += notices
    return policy


def read_module(module: torch.nn.Module, options: Options) -> Policy:
    options.allow("a module", "example_inputs", "input_shape", "state")
    return read("PyTorch module", module, options)
