"""Makes a policy of a module that brings its own computation."""

import copy
import dataclasses
import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from reflexd.convert._capture import running
from reflexd.convert._errors import ConversionError, brief
from reflexd.convert._memory import Memory, change_tensors, held_by, leaves, mapped
from reflexd.convert._normalizers import find_statistics
from reflexd.convert._options import Options, Shapes
from reflexd.convert._policy import Input, Policy
from reflexd.convert._recorder import OnCpu, served_type, widened

_MAX_TRIED_WIDTH = 2048


@dataclasses.dataclass
class Call:
    """Arguments that forward takes for one robot, by name."""

    tensors: dict[str, torch.Tensor]
    # The arguments, with each tensor's name in its place. None if they are the tensors.
    layout: list[Any] | None = None

    def __call__(self, module: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
        layout = self.layout or list(self.tensors)
        return module(*mapped(layout, "", lambda _, name: tensors[name]))


def _has_batch_axis(tensor: torch.Tensor) -> bool:
    return tensor.dim() > 1 and len(tensor) == 1


def _named_outputs(result: Any) -> dict[str, torch.Tensor]:
    if hasattr(result, "_asdict"):
        result = result._asdict()
    found = {p: x for p, x in leaves(result).items() if isinstance(x, torch.Tensor)}
    if not found:
        raise ConversionError(
            f"forward returns a {type(result).__name__}; return the action as a tensor"
        )
    if not isinstance(result, dict):
        names = ["action", *(f"output_{i}" for i in range(1, len(found)))]
        return dict(zip(names, found.values(), strict=True))
    actions = [name for name in found if name.lower() in ("action", "actions")]
    if len(found) > 1 and len(actions) != 1:
        raise ConversionError(
            f"forward returns {', '.join(map(repr, found))}, and it is not known which "
            "is the action; name that one 'action'"
        )
    return {name: found[name] for name in (*actions, *found)}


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
            name: row if _has_batch_axis(like[name]) else row[0]
            for name, row in zip(like, rows, strict=True)
        }
        outputs = _named_outputs(self._call(self.policy, given | self.fed))
        action = next(iter(outputs))
        for name, output in self._fed_by:
            self.fed[name] = outputs[output].reshape(self.fed[name].shape).clone()
        batched = any(map(_has_batch_axis, like.values()))
        return [
            x if batched and x.shape[:1] == (1,) else x[None]
            for name, x in outputs.items()
            if name == action or name not in dict(self._fed_by).values()
        ]


def _try(module: Any, memory: Memory, call: Call) -> Any:
    """What forward returns, or else the exception that it raises."""
    with memory.restoring():
        try:
            with running():
                return call(module, {k: x.clone() for k, x in call.tensors.items()})
        except Exception as error:
            return error


def _layout_of_type(name: str, kind: Any) -> Any:
    if isinstance(kind, torch.OptionalType):
        return _layout_of_type(name, kind.getElementType())
    if not isinstance(kind, torch.TupleType):
        return name
    parts = enumerate(kind.elements())
    return tuple(_layout_of_type(f"{name}_{i}", part) for i, part in parts)


def _arguments(module: Any) -> tuple[dict[str, Any], int]:
    """The layout of each of forward's arguments, and how many of them it requires."""
    if isinstance(module, torch.jit.ScriptModule):
        arguments = module.forward.schema.arguments[1:]
        required = sum(not each.has_default_value() for each in arguments)
        return {x.name: _layout_of_type(x.name, x.type) for x in arguments}, required
    parameters = [
        each
        for each in inspect.signature(module.forward).parameters.values()
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    required = sum(each.default is each.empty for each in parameters)
    return {each.name: each.name for each in parameters}, required


def _names_in(layout: Any) -> list[str]:
    return list(leaves(layout).values())


def _call_with_arguments(arguments: Mapping[str, Any]) -> Call:
    """A part of an argument is named as in a .pt2, such as `hidden_0`."""
    tensors = {}

    def named(path: str, value: Any) -> str:
        name = path.replace(".", "_")
        tensors[name] = _as_example(name, value)
        return name

    return Call(tensors, [mapped(x, name, named) for name, x in arguments.items()])


def _call_of(module: Any, given: Any) -> Call:
    arguments, required = _arguments(module)
    names, layout = list(arguments), list(arguments.values())
    if not isinstance(given, Mapping):
        if len(given) == 1 and isinstance(given[0], Mapping):
            return _call_of(module, given[0])
        names += [f"input_{i}" for i in range(len(names), len(given))]
        return _call_with_arguments(dict(zip(names, given, strict=False)))
    if given.keys() == set(names[: len(given)]):
        return _call_with_arguments({x: given[x] for x in names[: len(given)]})
    for count in range(1, len(layout) + 1):
        if given.keys() == set(parts := _names_in(layout[:count])):
            return Call({name: given[name] for name in parts}, layout[:count])
    if required > 1:
        raise ConversionError(
            f"forward takes {', '.join(_names_in(layout[:required]))}, but got "
            f"{', '.join(given)}; give each of its inputs by name"
        )
    call = _call_with_arguments(given)
    return Call(call.tensors, [dict(zip(given, call.layout or (), strict=True))])


def _float_type(module: torch.nn.Module) -> torch.dtype:
    types = {each.dtype for each in module.parameters()}
    return torch.float64 if types == {torch.float64} else torch.float32


def _calls_with_shapes(
    module: Any, shapes: Shapes, fed: Sequence[str]
) -> Iterator[Call]:
    """With a batch axis, and then without. A state's shape is given whole."""
    for batch in ([1], []):
        tensors = {
            name: torch.full(
                [*([] if name in fed else batch), *shape],
                0.5,
                dtype=_float_type(module),
            )
            for name, shape in shapes.items()
        }
        yield _call_of(module, [*tensors.values()] if [*shapes] == [""] else tensors)


def _call_with_shapes(module: Any, shapes: Shapes, fed: Sequence[str]) -> Call:
    memory, errors = Memory(module), []
    for call in _calls_with_shapes(module, shapes, fed):
        result = _try(module, memory, call)
        if not isinstance(result, Exception):
            return call
        errors.append(result)
    raise ConversionError(
        f"forward does not take that input shape ({brief(errors[0])}); give the shape "
        "of one robot's input"
    )


def _infer_call(module: Any) -> Call:
    """Finds the one width that forward accepts, trying its tensors' lengths first."""
    arguments, required = _arguments(module)
    if len(names := _names_in(list(arguments.values())[:required])) > 1:
        flags = " ".join(f"--input-shape {name}=SHAPE" for name in names)
        raise ConversionError(f"forward has several inputs; give {flags}")
    if isinstance(module, torch.jit.ScriptModule) and any(
        isinstance(x.type, torch.DictType) for x in module.forward.schema.arguments[1:2]
    ):
        raise ConversionError(
            "forward takes a dictionary; give --input-shape KEY=SHAPE for each key"
        )
    memory, dtype = Memory(module), _float_type(module)
    tensors = [x for x in memory.start.values() if isinstance(x, torch.Tensor)]
    likely = list(dict.fromkeys(n for x in tensors for n in x.shape[::-1] if n > 1))
    # By how far forward came. The furthest try had the likeliest shape.
    errors: dict[float, Exception] = {}

    def call_at(batch: list[int], width: int) -> Call:
        return _call_of(module, [torch.full([*batch, width], 0.5, dtype=dtype)])

    def action_shape(batch: list[int], width: int) -> torch.Size | None:
        call, mode = call_at(batch, width), OnCpu()
        try:
            with running(mode):
                result = call(module, call.tensors)
        except Exception as error:
            errors.setdefault(mode.operators_run, error)
            return None
        memory.restore()
        return next(iter(_named_outputs(result).values())).shape

    # A width of 1 comes last, since it broadcasts against a normalizer of any width.
    tries = [(batch, width) for batch in ([1], [], [1, 1]) for width in likely]
    tries += [([1], width) for width in (*range(2, _MAX_TRIED_WIDTH + 1), 1)]
    with memory.restoring():
        for batch, width in tries:
            if (shape := action_shape(batch, width)) is None:
                continue
            if batch and len(shape) > 1 and shape[0] > 1:
                cause = ValueError(f"it returns {list(shape)} for one robot")
                errors[math.inf] = cause
                continue  # A view(-1, n) takes any multiple of n, as further robots.
            others = {*likely, width - 1, width + 1, 2 * width} - {width, 0, 1}
            for other in sorted(others):
                found = action_shape(batch, other)
                if found is not None and found[:-1] == shape[:-1]:
                    raise ConversionError(
                        f"forward accepts inputs of several widths, such as {width} "
                        f"and {other}; give the right one with --input-shape"
                    )
            if len(batch) == 2 and action_shape([1, 2], width) == shape:
                raise ConversionError(
                    f"forward accepts any number of frames of {width} values; give "
                    f"the right one, as in --input-shape 10,{width}"
                )
            return call_at(batch, width)
    raise ConversionError(
        f"the shape of its input could not be inferred ({brief(errors[max(errors)])}); "
        "give one robot's with --input-shape, such as 48 or 3,64,64, and if its "
        "buffers are for many robots, save it for a batch of one"
    )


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
    result = _try(module, Memory(module), call)
    if isinstance(result, Exception):
        raise ConversionError(
            f"forward fails for one robot ({brief(result)}); save the policy for a "
            "batch of one"
        ) from result
    outputs = _named_outputs(result)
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
                f"with {outputs[output].numel()}; name its next value"
            )
    ports = {name: x for name, x in call.tensors.items() if name not in fed_by}
    if not ports:
        raise ConversionError("the policy has no input; give it an observation")
    action, *others = outputs
    shape = outputs[action].shape
    if any(map(_has_batch_axis, ports.values())) and len(shape) > 1 and shape[0] > 1:
        raise ConversionError(
            f"forward returns {list(shape)} for one robot, so its buffers are for "
            f"{shape[0]}; save the policy for a batch of one"
        )

    statistics = find_statistics(module)
    inputs = []
    for name, like in ports.items():
        row = like[0] if _has_batch_axis(like) else like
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


def _as_example(name: str, value: Any) -> torch.Tensor:
    try:
        tensor = torch.as_tensor(value).detach().cpu()
    except (TypeError, ValueError, RuntimeError):
        raise ConversionError(
            f"the example input {name!r} is a {type(value).__name__}; give a tensor, "
            "or leave it to its default"
        ) from None
    keeps_width = isinstance(value, torch.Tensor) and tensor.dtype == torch.float64
    return tensor.float() if tensor.is_floating_point() and not keeps_width else tensor


def _as_arguments(given: Any) -> Any:
    """Example inputs as a list or a dictionary of arguments, with arrays as leaves."""

    def plain(value: Any) -> Any:
        if hasattr(value, "keys"):  # Such as a TensorDict.
            return {key: plain(value[key]) for key in list(value.keys())}
        if not isinstance(value, list | tuple):
            return value
        if all(isinstance(x, int | float) for x in leaves(value).values()):
            return np.array(value)
        return getattr(value, "_make", type(value))(map(plain, value))

    arguments = plain(given)
    return arguments if isinstance(arguments, dict | list | tuple) else [arguments]


def for_one_robot(module: Any, call: Call, fed: Sequence[str]) -> Call:
    """Cuts an example down to its first row, unless that axis is no batch's.

    It may be a history's. The first axis is the batch's only if the action has it too.
    """
    rows = {k: x[:1] for k, x in call.tensors.items() if k not in fed and x.dim() > 1}
    lengths = {len(call.tensors[name]) for name in rows} - {1}
    if not lengths:
        return call
    cut = dataclasses.replace(call, tensors=call.tensors | rows)
    whole, part = (_try(module, Memory(module), each) for each in (call, cut))
    if isinstance(whole, Exception):
        return cut
    shape = next(iter(_named_outputs(whole).values())).shape
    if isinstance(part, Exception):
        is_batch = len(shape) > 1 and shape[0] in lengths
    else:
        is_batch = shape != next(iter(_named_outputs(part).values())).shape
    return cut if is_batch else call


def read(source: str, module: Any, options: Options, traced: Any = None) -> Policy:
    module = _in_float32_on_cpu(module).eval()
    notices = _start_episode(module)
    fed = list(options.state or {})
    given = options.example_inputs
    if given is None and options.input_shape is not None:
        call, samples = _call_with_shapes(module, options.input_shape, fed), None
    elif given is None and traced is None:
        call, samples = _infer_call(module), None
    else:
        given = traced if given is None else given
        call = _call_of(module, _as_arguments(given))
        samples = call.tensors
        call = for_one_robot(module, call, fed)
    policy = policy_of(source, module, call, options, samples)
    policy.notices += notices
    return policy


def read_module(module: torch.nn.Module, options: Options) -> Policy:
    options.allow("a module", "example_inputs", "input_shape", "state")
    return read("PyTorch module", module, options)
