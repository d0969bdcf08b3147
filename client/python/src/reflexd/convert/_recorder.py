"""Watches the operators that one run of a module calls, and writes them down purely.

Whatever the module is made of, Python or TorchScript, its operators pass through
PyTorch's dispatcher. Under inference mode they arrive whole, as `lstm` and `linear`.
A write in place, even through a view, becomes a new value of the memory it writes.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch._decomp
from torch.utils._python_dispatch import TorchDispatchMode

from reflexd.convert._errors import ConversionError
from reflexd.convert._program import Value, replaced

aten = torch.ops.aten

_READS_A_NUMBER = {"item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"}
_MAX_BRANCHES = 32


def served_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if served_type(tensor.dtype) == tensor.dtype else tensor.float()


def name_of(function: Any) -> str:
    return str(function.overloadpacket.__name__)


class OnCpu(TorchDispatchMode):
    """Keeps code that names a GPU or a 16-bit float on the CPU and in float32."""

    def __init__(self) -> None:
        super().__init__()
        self.operators_run = 0
        # TorchScript replaces an operator's error with one that has no message.
        self.last_error: Exception | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        given = arguments, keywords or {}
        given = replaced(given, torch.device, lambda _: torch.device("cpu"))
        given = replaced(given, torch.dtype, served_type)
        given = replaced(given, torch.Tensor, widened)  # Such as a frozen weight.
        try:
            result = self.run(function, *given)
        except Exception as error:
            self.last_error = error
            raise
        self.operators_run += 1
        self.last_error = None
        return result

    def run(self, function: Any, arguments: Any, keywords: Any) -> Any:
        return function(*arguments, **keywords)


class Values:
    """Makes each value once, so that the branches of a step share what they can."""

    def __init__(self) -> None:
        self._made: dict[str, Value] = {}

    def call(self, function: Any, *arguments: Any, **keywords: Any) -> Value:
        serials = replaced((arguments, keywords), Value, lambda v: f"#{v.serial}")
        key = f"{function}{serials}"
        if key not in self._made:
            value = Value(operator=function, arguments=arguments, keywords=keywords)
            value.varies = any(operand.varies for operand in value.operands())
            self._made[key] = value
        return self._made[key]


@dataclasses.dataclass(eq=False)
class _Storage:
    """Memory that tensors share, with the value that it now holds."""

    value: Value
    shape: torch.Size


@dataclasses.dataclass
class _View:
    """How a tensor reads a storage."""

    storage: _Storage
    # Each takes a tensor or a value, and the way to apply an operator to it.
    steps: tuple[Callable[[Any, Callable[..., Any]], Any], ...] = ()

    def of(self, whole: Any, apply: Callable[..., Any]) -> Any:
        for step in self.steps:
            whole = step(whole, apply)
        return whole


def _apply(function: Any, *arguments: Any, **keywords: Any) -> Any:
    return function(*arguments, **keywords)


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    replaced(tree, torch.Tensor, found.append)
    return found


def _address(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _scattered(view: Any) -> Callable[..., torch.Tensor]:
    def scatter(
        base: torch.Tensor, part: torch.Tensor, *where: Any, **more: Any
    ) -> Any:
        result = base.clone()
        view(result, *where, **more).copy_(part)
        return result

    return scatter


# Operators that the exporter lacks: what a functional graph has in place of writes, and
# some functions.
_SPELLED: dict[Any, Callable[..., Any]] = {
    aten.copy.default: _scattered(lambda base, *flags, **more: base),
    aten.fill.Scalar: lambda base, value: base.clone().fill_(value),
    aten.fill.Tensor: lambda base, value: base.clone().fill_(value),
    aten.index_put.default: lambda base, *rest: aten.index_put_(base.clone(), *rest),
    aten.lift_fresh_copy.default: torch.clone,
    aten.select_scatter.default: _scattered(aten.select.int),
    aten.slice_scatter.default: _scattered(aten.slice.Tensor),
    aten.atanh.default: lambda x: (x.log1p() - (-x).log1p()) / 2,
    aten.cosh.default: lambda x: (x.exp() + (-x).exp()) / 2,
    aten.expm1.default: lambda x: (x / 2).tanh() * (x.exp() + 1),
    aten.sinh.default: lambda x: x.tanh() * x.cosh(),
}


class Recorder(OnCpu):
    """Records one run. Where the run branches on its data, `choices` steer it."""

    def __init__(
        self,
        values: Values,
        known: Sequence[tuple[torch.Tensor, Value]],
        choices: Sequence[bool],
        decomposed: set[str],
    ) -> None:
        super().__init__()
        self._call = values.call
        self._choices = choices
        self._decomposed = decomposed
        # The tensors are kept so that their ids stay theirs.
        self._views: dict[int, tuple[torch.Tensor, _View]] = {}
        self._own_addresses: set[int] = set()
        for tensor, value in known:
            self._place(tensor, value)
        self.branches: dict[Value, bool] = {}  # Each condition, and the way it went.
        # TorchScript would turn an exception into its own.
        self.refusal: ConversionError | None = None

    def value_of(self, tensor: torch.Tensor) -> Value:
        view = self._view_of(tensor)
        value: Value = view.of(view.storage.value, self._call)
        return value

    def run(self, function: Any, arguments: Any, keywords: Any) -> Any:
        name = name_of(function)
        if function.namespace == "quantized" or name.startswith("quantize"):
            self._refuse(
                f"it is quantized (the operator {name!r}), which is not supported; "
                "convert the policy as it was before quantizing"
            )
        if function in _SPELLED or name in self._decomposed:
            result = self._run_in_parts(function, arguments, keywords)
            if result is not NotImplemented:
                return result
        if name in _READS_A_NUMBER:
            return self._read_number(function, arguments, keywords)
        operands = _tensors_in((arguments, keywords))
        if name == "lift_fresh":
            self._own_addresses.add(_address(operands[0]))
            return operands[0]
        # Operands are read first, since the operator may overwrite them.
        given, named = replaced((arguments, keywords), torch.Tensor, self.value_of)
        may_draw = torch.Tag.nondeterministic_seeded in function.tags
        generator = torch.get_rng_state() if may_draw else None
        result = function(*arguments, **keywords)
        if generator is not None and not torch.equal(generator, torch.get_rng_state()):
            return self._note_random(name, result)
        if not operands:
            # TorchScript fills such a tensor unseen, so it is read at its first use.
            self._own_addresses.update(map(_address, _tensors_in(result)))
        elif torch.Tag.inplace_view in function.tags:
            self._note_view(result, result, self._pure(function), given, named, None)
        elif function._schema.is_mutable:
            self._note_write(function, arguments, given, named)
        else:
            self._note_results(function, operands, given, named, result)
        return result

    def _refuse(self, message: str) -> NoReturn:
        self.refusal = ConversionError(message)
        raise self.refusal

    def _run_in_parts(self, function: Any, arguments: Any, keywords: Any) -> Any:
        with self:
            if function in _SPELLED:
                return _SPELLED[function](*arguments, **keywords)
            result = function.decompose(*arguments, **keywords)
            spelled = torch._decomp.decomposition_table.get(function)
            if result is NotImplemented and spelled is not None:
                return spelled(*arguments, **keywords)
            return result

    def _place(self, tensor: torch.Tensor, value: Value) -> None:
        self._views[id(tensor)] = tensor, _View(_Storage(value, tensor.shape))
        self._own_addresses.add(_address(tensor))

    def _view_of(self, tensor: torch.Tensor) -> _View:
        if id(tensor) not in self._views:
            storage = _Storage(Value(constant=tensor.detach().clone()), tensor.shape)
            self._views[id(tensor)] = tensor, _View(storage)
        return self._views[id(tensor)][1]

    def _note_random(self, name: str, result: Any) -> Any:
        """A sample is refused only if a result turns out to need it."""
        for tensor in _tensors_in(result):
            sample = Value(name=name, varies=True, is_random=True)
            if id(tensor) in self._views:
                self._write(tensor, sample)
            else:
                self._place(tensor, sample)
        return result

    def _note_results(
        self, function: Any, operands: Any, given: Any, named: Any, result: Any
    ) -> None:
        several = isinstance(result, list | tuple)
        for index, tensor in enumerate(result if several else [result]):
            if not isinstance(tensor, torch.Tensor) or any(
                tensor is operand for operand in operands
            ):
                continue
            if _address(tensor) == _address(operands[0]):
                part = index if several else None
                self._note_view(tensor, operands[0], function, given, named, part)
                continue
            value = self._call(function, *given, **named)
            if value.varies and self._has_varying_shape(function, operands):
                self._refuse(
                    f"the shape of the result of the operator {name_of(function)!r} "
                    "depends on the data, which is not supported; use torch.where"
                )
            self._place(
                tensor, self._call(operator.getitem, value, index) if several else value
            )

    def _has_varying_shape(self, function: Any, operands: Any) -> bool:
        if torch.Tag.dynamic_output_shape not in function.tags:
            return False
        if name_of(function) == "index":
            masks = [x for x in operands[1:] if x.dtype == torch.bool]
            return any(self.value_of(mask).varies for mask in masks)
        return name_of(function) not in ("one_hot", "repeat_interleave")

    def _note_view(
        self,
        tensor: torch.Tensor,
        base: torch.Tensor,
        function: Any,
        given: Any,
        named: Any,
        part: int | None,
    ) -> None:
        shape = list(tensor.shape)

        def step(whole: Any, apply: Callable[..., Any]) -> Any:
            # These take a second tensor only for its shape.
            if name_of(function) in ("view_as", "reshape_as", "view", "_unsafe_view"):
                return apply(aten.reshape.default, whole, shape)
            if name_of(function) == "expand_as":
                return apply(aten.expand.default, whole, shape)
            result = apply(function, whole, *given[1:], **named)
            return result if part is None else apply(operator.getitem, result, part)

        view = self._view_of(base)
        is_alias = name_of(function) in ("detach", "alias")
        steps = view.steps if is_alias else (*view.steps, step)
        self._views[id(tensor)] = tensor, _View(view.storage, steps)

    def _pure(self, function: Any) -> Any:
        packet = getattr(aten, name_of(function).removesuffix("_"), None)
        pure = getattr(packet, function._overloadname, None)
        if pure is None or pure._schema.is_mutable:
            self._refuse(
                f"the operator {str(function)!r} is not supported; use the form of it "
                "that returns a new tensor"
            )
        return pure

    def _note_write(
        self, function: Any, arguments: Any, given: Any, named: Any
    ) -> None:
        target, name = arguments[0], name_of(function)
        if name == "index_put_" and self._sets_fixed_places(arguments, given, named):
            # The exporter gets some of these wrong, such as x[:, [0, 2]] = y.
            everywhere = torch.arange(target.numel()).view(target.shape)
            written = aten.index.Tensor(everywhere, arguments[1])
            new = self._call(aten.expand.default, given[2], list(written.shape))
            value = self._merged(given[0], everywhere, new, written.flatten())
        elif name == "zero_" or (name == "fill_" and not isinstance(given[1], Value)):
            value = Value(constant=target.detach().clone())
        elif name in ("copy_", "fill_"):
            value, source = given[1], torch.as_tensor(arguments[1])
            if not isinstance(value, Value):
                value = Value(constant=source)
            if source.dtype != target.dtype:
                value = self._call(aten.to.dtype, value, target.dtype)
            if source.shape != target.shape:
                value = self._call(aten.expand.default, value, list(target.shape))
        else:
            value = self._call(self._pure(function), *given, **named)
            if any(x.dtype != target.dtype for x in _tensors_in(arguments)):
                value = self._call(aten.to.dtype, value, target.dtype)
        self._write(target, value)

    @staticmethod
    def _sets_fixed_places(arguments: Any, given: Any, named: Any) -> bool:
        accumulates = named.get("accumulate") or any(arguments[3:])
        return not accumulates and not any(x and x.varies for x in given[1])

    def _write(self, target: torch.Tensor, value: Value) -> None:
        if _address(target) not in self._own_addresses:
            self._refuse(
                "forward overwrites a tensor that is no attribute of the module, and "
                "so cannot become session state; add it with register_buffer"
            )
        view = self._view_of(target)
        if view.steps:
            everywhere = torch.arange(view.storage.shape.numel()).view(
                view.storage.shape
            )
            written = view.of(everywhere, _apply).flatten()
            value = self._merged(view.storage.value, everywhere, value, written)
        view.storage.value = value

    def _merged(
        self, old: Value, everywhere: torch.Tensor, new: Value, written: torch.Tensor
    ) -> Value:
        """`old`, with the elements of `new` at the flat positions `written`."""
        call, shape = self._call, list(everywhere.shape)
        if len(written) == 0:
            return old
        if torch.equal(written, everywhere.flatten()):
            return call(aten.reshape.default, new, shape)
        # A range along one axis, such as a history's newest frame, is the usual case.
        for axis, (length, stride) in enumerate(
            zip(shape, everywhere.stride(), strict=True)
        ):
            start, last = (int(written[end]) // stride % length for end in (0, -1))
            block = aten.slice.Tensor(everywhere, axis, start, last + 1)
            if not torch.equal(written, block.flatten()):
                continue
            parts = [call(aten.reshape.default, new, list(block.shape))]
            if start > 0:
                parts.insert(0, call(aten.slice.Tensor, old, axis, 0, start))
            if last + 1 < length:
                parts.append(call(aten.slice.Tensor, old, axis, last + 1, length))
            return call(aten.cat.default, parts, axis)
        sources = everywhere.flatten().clone()
        sources[written] = len(sources) + torch.arange(len(written))
        flat = [call(aten.reshape.default, each, [-1]) for each in (old, new)]
        both = call(aten.cat.default, flat, 0)
        chosen = call(aten.index_select.default, both, 0, Value(constant=sources))
        return call(aten.reshape.default, chosen, shape)

    def _read_number(self, function: Any, arguments: Any, keywords: Any) -> Any:
        result = function(*arguments, **keywords)
        given = [self.value_of(tensor) for tensor in _tensors_in(arguments)]
        if not any(value.varies for value in given):
            return result
        if not isinstance(result, bool) or name_of(function) == "allclose":
            self._refuse(
                "forward turns a tensor that depends on its input or state into a "
                f"plain number ({name_of(function)}); keep it a tensor, and index "
                "with index_select or index_copy"
            )
        if name_of(function) == "equal":
            if arguments[0].shape != arguments[1].shape:
                return False
            given = [self._call(aten.all.default, self._call(aten.eq.Tensor, *given))]
        truth = self._call(aten.to.dtype, given[0], torch.bool)
        condition = self._call(aten.reshape.default, truth, [])
        if condition not in self.branches:
            count = len(self.branches)
            if count == _MAX_BRANCHES:
                self._refuse(TOO_MANY_BRANCHES)
            steered = count < len(self._choices)
            self.branches[condition] = self._choices[count] if steered else result
        return self.branches[condition]


TOO_MANY_BRANCHES = (
    "forward has a loop that depends on the data, or too many such branches; give the "
    "loop a fixed count, and use torch.where"
)
