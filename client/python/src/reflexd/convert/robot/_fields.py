"""Takes checked values from a description. A refusal names the file's own key."""

import collections
import math
import reprlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from reflexd.convert._errors import ConversionError
from reflexd.convert.robot._description import MAX_JOINTS, Bounds, Numbers

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def shown(value: object) -> str:
    """Short, even if YAML's aliases have made the value huge."""
    brief = reprlib.Repr()
    brief.maxlevel, brief.maxstring = 2, 80
    return brief.repr(value)


class Field:
    """A value, which is None if it is absent, and the path of keys that leads to it."""

    def __init__(self, value: Any, path: str = "") -> None:
        self.value = value
        self.path = path

    def __getitem__(self, key: str) -> "Field":
        value = None if self.value is None else self.mapping().get(key)
        return Field(value, f"{self.path}.{key}" if self.path else key)

    def __bool__(self) -> bool:
        return self.value is not None

    def otherwise(self, default: Any) -> "Field":
        return self if self else Field(default, self.path)

    def refuse(self, problem: str) -> NoReturn:
        raise ConversionError(f"{self.path or 'it'} {problem}")

    def _refuse_as_not(self, expected: str) -> NoReturn:
        found = f"is {shown(self.value)}" if self else "is missing"
        self.refuse(f"{found}; it must be {expected}")

    def mapping(self) -> Mapping[Any, Any]:
        if not isinstance(self.value, Mapping):
            self._refuse_as_not("a mapping")
        return self.value

    def allow_only(self, *keys: str) -> None:
        for key in self.otherwise({}).mapping():
            if key not in keys:
                self.refuse(
                    f"has the unknown key {shown(key)}; the known ones are "
                    + ", ".join(keys)
                )

    def is_list(self) -> bool:
        return isinstance(self.value, list | tuple)

    def items(self, count: int | None = None, per: str = "joint") -> list["Field"]:
        """A list of `count` entries, or else of at least one."""
        if not self.is_list():
            self._refuse_as_not("a list")
        found = len(self.value)
        if count is not None and found != count:
            self.refuse(
                f"has {found} entries, but needs {count}: give one for each {per}"
            )
        if count is None and not 1 <= found <= MAX_JOINTS:
            self.refuse(f"has {found} entries; it must have 1 to {MAX_JOINTS}")
        return [Field(x, f"{self.path}[{i}]") for i, x in enumerate(self.value)]

    def number(self, finite: bool = True) -> float:
        try:  # YAML reads 1e2 as text.
            value = math.nan if isinstance(self.value, bool) else float(self.value)
        except (TypeError, ValueError, OverflowError):
            value = math.nan
        if abs(value) <= _LARGEST_FLOAT:
            return value
        if finite or math.isnan(value):
            self._refuse_as_not("a finite number" if finite else "a number")
        return math.copysign(math.inf, value)

    def non_negative(self) -> float:
        if self.number() < 0:
            self._refuse_as_not("0 or more")
        return self.number()

    def seconds(self) -> float:
        if not 1e-6 <= self.number() <= 1e6:
            self._refuse_as_not("a time in seconds, from 1e-6 to 1e6")
        return self.number()

    def whole(self, lowest: int, highest: int) -> int:
        value = self.number()
        if not value.is_integer() or not lowest <= value <= highest:
            self._refuse_as_not(f"a whole number from {lowest} to {highest}")
        return int(value)

    def flag(self) -> bool:
        if not isinstance(self.value, bool):
            self._refuse_as_not("true or false")
        return self.value

    def choice(self, choices: Collection[str]) -> str:
        if not isinstance(self.value, str) or self.value not in choices:
            self._refuse_as_not("one of " + ", ".join(choices))
        return self.value

    def term(self, kinds: Mapping[str, Any]) -> str:
        """The name of an observation term that `kinds` has."""
        if not isinstance(self.value, str) or self.value not in kinds:
            self.refuse(
                f"has the unknown term {shown(self.value)}; the known ones are "
                f"{', '.join(kinds)}. If the policy needs another, serve it without "
                "--robot and send its observation"
            )
        return self.value

    def vector(self, count: int | None = None) -> list[float]:
        return [item.number() for item in self.items(count)]

    def gains(self, count: int | None = None) -> list[float]:
        return [item.non_negative() for item in self.items(count)]

    def numbers(self, count: int, finite: bool = True) -> Numbers:
        """One number, or `count` of them. Equal ones become one."""
        if not self.is_list():
            return self.number(finite)
        values = [item.number(finite) for item in self.items(count, "element")]
        return values[0] if len(set(values)) == 1 else values

    def bounds_up_to(self, upper: "Field", count: int) -> Bounds:
        """With this field as the lower bound."""
        bounds = Bounds(
            self.otherwise(-math.inf).numbers(count, finite=False),
            upper.otherwise(math.inf).numbers(count, finite=False),
        )
        for low, high in np.broadcast(*bounds):
            if low > high or low == math.inf or high == -math.inf:
                self.refuse(
                    f"gives the lower bound {low:g} and the upper bound {high:g}; put "
                    "the smaller one first"
                )
        return bounds

    def bounds(self, count: int) -> Bounds:
        """[lower, upper], each for all elements or for each. Absent is unbounded."""
        if not self:
            return Bounds()
        lower, upper = self.items(2, "end")
        return lower.bounds_up_to(upper, count)

    def bounds_of(self, pairs: Sequence["Field"]) -> Bounds:
        """From a [lower, upper] for each element."""
        for pair in pairs:
            pair.items(2, "end")
        ends = zip(*(pair.bounds(1) for pair in pairs), strict=True)
        return Field(list(ends), self.path).bounds(len(pairs))

    def names(self, count: int | None = None) -> list[str]:
        for item in self.items(count):
            if not isinstance(item.value, str) or not item.value.strip():
                item._refuse_as_not("a name")
            if not item.value.isprintable() or len(item.value.encode()) > 128:
                item._refuse_as_not("a printable name of at most 128 bytes")
        self._check_distinct(self.value)
        return list(self.value)

    def joints(self, count: int, names: Sequence[str] | None = None) -> list[int]:
        """Distinct joints of a robot that has `count`, by index or by name."""
        indices = []
        for item in self.items():
            if isinstance(item.value, str) and item.value in (names or ()):
                indices.append(list(names or ()).index(item.value))
            elif isinstance(item.value, str):
                item.refuse(f"is {shown(item.value)}, which joint_names does not have")
            elif not 0 <= item.number() < count:
                item.refuse(
                    f"is {shown(item.value)}, but there are {count} joints; number "
                    f"them from 0 to {count - 1}"
                )
            else:
                indices.append(item.whole(0, count - 1))
        self._check_distinct([names[i] for i in indices] if names else indices)
        return indices

    def permutation(self, count: int) -> list[int]:
        self.items(count)
        return self.joints(count)

    def _check_distinct(self, joints: Sequence[Any]) -> None:
        counts = collections.Counter(joints)
        for joint, times in counts.items():
            if times > 1:
                self.refuse(
                    f"has the joint {shown(joint)} {times} times, so its {len(joints)} "
                    f"entries cover only {len(counts)} joints; list each joint once"
                )


def product_of_decimals(seconds: float, times: int) -> float:
    """Without the rounding error that would make 0.002 * 9 differ from 0.018."""
    return float(f"{seconds * times:.15g}")
