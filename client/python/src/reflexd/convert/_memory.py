"""What a module holds in its attributes, which is where a policy hides its state."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from reflexd.convert._errors import ConversionError

_MODULES_OWN = vars(torch.nn.Module()).keys() - {"training"}
_NUMBERS = (bool, int, float, str)


def _join(path: str, name: object) -> str:
    return f"{path}.{name}" if path else str(name)


def leaves(value: Any, path: str = "") -> dict[str, Any]:
    """What nested containers hold, by path."""
    if isinstance(value, dict):
        items: Any = value.items()
    elif isinstance(value, list | tuple | collections.deque):
        items = enumerate(value)
    else:
        return {path: value}
    found: dict[str, Any] = {}
    for key, item in items:
        found |= leaves(item, _join(path, key))
    return found


def mapped(value: Any, path: str, change: Callable[[str, Any], Any]) -> Any:
    """A copy of nested containers, with other leaves."""
    if isinstance(value, dict):
        copy = value.copy()
        copy.update({k: mapped(v, _join(path, k), change) for k, v in value.items()})
        return copy
    if not isinstance(value, list | tuple | collections.deque):
        return change(path, value)
    items = [mapped(v, _join(path, i), change) for i, v in enumerate(value)]
    if isinstance(value, collections.deque):
        return collections.deque(items, value.maxlen)
    return getattr(value, "_make", type(value))(items)


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (
        isinstance(a, _NUMBERS) and type(a) is type(b) and str(a) == str(b)
    )


@dataclasses.dataclass
class Attribute:
    path: str
    owner: torch.nn.Module
    name: str

    def get(self) -> Any:
        return getattr(self.owner, self.name, None)

    def set(self, value: Any) -> None:
        setattr(self.owner, self.name, value)


def attributes(root: torch.nn.Module) -> Iterator[Attribute]:
    for path, owner in root.named_modules():
        if isinstance(owner, torch.jit.ScriptModule):
            listing = torch._C._jit_debug_module_iterators(owner._c)
            names = [name for name, _ in listing["named_attributes"]]
            names = [name for name in names if name not in owner._modules]
        else:
            names = [*owner._parameters, *owner._buffers]
            names += [name for name in vars(owner) if name not in _MODULES_OWN]
        for name in names:
            yield Attribute(_join(path, name), owner, name)


def change_tensors(
    module: torch.nn.Module, change: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    """Unlike the module's own `to`, it also reaches tensors that are no buffers."""
    for leaf in held_by(module).values():
        if isinstance(leaf, torch.Tensor):
            leaf.data = change(leaf.data)


def held_by(module: torch.nn.Module) -> dict[str, Any]:
    """All that a module and its parts hold, by path."""
    return leaves({each.path: each.get() for each in attributes(module)})


class Memory:
    """A snapshot of a module's attributes, to compare with and to go back to."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._saved = {
            each.path: mapped(each.get(), "", lambda _, leaf: leaf)
            for each in attributes(module)
        }
        self.start = leaves(self._saved)
        self._values = {
            id(leaf): (leaf, leaf.detach().clone())
            for leaf in self.start.values()
            if isinstance(leaf, torch.Tensor)
        }

    def first_value(self, tensor: object) -> torch.Tensor | None:
        """What a tensor of the snapshot held then."""
        return self._values[id(tensor)][1] if id(tensor) in self._values else None

    def is_unchanged(self, tensor: torch.Tensor) -> bool:
        first = self.first_value(tensor)
        return first is not None and torch.equal(tensor, first)

    def _rebound(self) -> Iterator[Attribute]:
        for each in list(attributes(self._module)):
            old, new = leaves(self._saved.get(each.path)), leaves(each.get())
            if old.keys() != new.keys() or not all(
                _is_same(old[key], new[key]) for key in old
            ):
                yield each

    def restore(self) -> None:
        for each in self._rebound():
            if each.path in self._saved:
                each.set(mapped(self._saved[each.path], "", lambda _, leaf: leaf))
            else:
                delattr(each.owner, each.name)
        with torch.inference_mode():
            for tensor, value in self._values.values():
                if tensor.shape != value.shape:
                    tensor.resize_(value.shape)
                if not torch.equal(tensor, value):
                    tensor.copy_(value)

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.restore()

    def check_numbers_are_unchanged(self) -> None:
        """Only tensors can be followed into the next step."""
        for path, leaf in held_by(self._module).items():
            if isinstance(leaf, _NUMBERS) and not _is_same(self.start.get(path), leaf):
                raise ConversionError(
                    f"forward changes {path!r}, which is a plain {type(leaf).__name__} "
                    "and cannot become session state; make it a tensor with "
                    "register_buffer"
                )

    def restore_for_recording(self) -> None:
        """Goes back after a step, but leaves each state as later steps will find it.

        A state that starts as None becomes zeros, one that starts as a scalar gets its
        full shape, and two that start as one tensor become two.
        """

        def first(path: str, new: Any) -> Any:
            old = self.start.get(path)
            if not isinstance(new, torch.Tensor) or old is new:
                return old
            value = self.first_value(old)
            if value is None or value.numel() == 0:
                return torch.zeros_like(new)
            if value.numel() == new.numel():
                value = value.reshape(new.shape)
            with contextlib.suppress(RuntimeError):  # The recorder names the shapes.
                value = value.expand(new.shape)
            return value.to(new.dtype).clone(memory_format=torch.contiguous_format)

        starts = [(x, mapped(x.get(), x.path, first)) for x in self._rebound()]
        self.restore()
        for each, value in starts:
            each.set(value)
