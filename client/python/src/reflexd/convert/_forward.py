"""Finds the arguments with which a module's forward runs for one robot."""

import dataclasses
import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from reflexd.convert._capture import running
from reflexd.convert._errors import ConversionError, brief
from reflexd.convert._memory import Memory, leaves, mapped
from reflexd.convert._options import Shapes
from reflexd.convert._recorder import OnCpu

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


def has_batch_axis(tensor: torch.Tensor) -> bool:
    return tensor.dim() > 1 and len(tensor) == 1


def named_outputs(result: Any) -> dict[str, torch.Tensor]:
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


def try_call(module: Any, memory: Memory, call: Call) -> Any:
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


def as_arguments(given: Any) -> Any:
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


def _call_with_arguments(arguments: Mapping[str, Any]) -> Call:
    """A part of an argument is named as in a .pt2, such as `hidden_0`."""
    tensors = {}

    def named(path: str, value: Any) -> str:
        name = path.replace(".", "_")
        tensors[name] = _as_example(name, value)
        return name

    return Call(tensors, [mapped(x, name, named) for name, x in arguments.items()])


def call_of(module: Any, given: Any) -> Call:
    arguments, required = _arguments(module)
    names, layout = list(arguments), list(arguments.values())
    if not isinstance(given, Mapping):
        if len(given) == 1 and isinstance(given[0], Mapping):
            return call_of(module, given[0])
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
        yield call_of(module, [*tensors.values()] if [*shapes] == [""] else tensors)


def call_with_shapes(module: Any, shapes: Shapes, fed: Sequence[str]) -> Call:
    memory, errors = Memory(module), []
    for call in _calls_with_shapes(module, shapes, fed):
        result = try_call(module, memory, call)
        if not isinstance(result, Exception):
            return call
        errors.append(result)
    raise ConversionError(
        f"forward does not take that input shape ({brief(errors[0])}); give the shape "
        "of one robot's input"
    )


def infer_call(module: Any) -> Call:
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
        return call_of(module, [torch.full([*batch, width], 0.5, dtype=dtype)])

    def action_shape(batch: list[int], width: int) -> torch.Size | None:
        call, mode = call_at(batch, width), OnCpu()
        try:
            with running(mode):
                result = call(module, call.tensors)
        except Exception as error:
            errors.setdefault(mode.operators_run, error)
            return None
        memory.restore()
        return next(iter(named_outputs(result).values())).shape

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


def for_one_robot(module: Any, call: Call, fed: Sequence[str]) -> Call:
    """Cuts an example down to its first row, unless that axis is no batch's.

    It may be a history's. The first axis is the batch's only if the action has it too.
    """
    rows = {k: x[:1] for k, x in call.tensors.items() if k not in fed and x.dim() > 1}
    lengths = {len(call.tensors[name]) for name in rows} - {1}
    if not lengths:
        return call
    cut = dataclasses.replace(call, tensors=call.tensors | rows)
    whole, part = (try_call(module, Memory(module), each) for each in (call, cut))
    if isinstance(whole, Exception):
        return cut
    shape = next(iter(named_outputs(whole).values())).shape
    if isinstance(part, Exception):
        is_batch = len(shape) > 1 and shape[0] in lengths
    else:
        is_batch = shape != next(iter(named_outputs(part).values())).shape
    return cut if is_batch else call
