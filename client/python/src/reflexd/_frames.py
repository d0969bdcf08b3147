"""Compressed pictures, which the server decodes."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from reflexd import v1
from reflexd._tensors import numbers


class Frame:
    def __init__(
        self,
        data: bytes | bytearray | memoryview | NDArray[np.uint8],
        *,
        bgr: bool = False,
        range: tuple[float, float] | None = None,
    ) -> None:
        """`data` is a file's contents, of the size that the model's port takes.

        `bgr` says that the port takes blue first. `range` says what the samples 0 and
        255 become, such as (0, 1). Every port needs it unless it is uint8.
        """
        if isinstance(data, str | os.PathLike):
            raise TypeError(
                f"{type(self).__name__} takes a file's contents, not its path; give "
                "pathlib.Path(path).read_bytes()"
            )
        # A camera's driver may use its buffer again.
        self.data = data if type(data) is bytes else bytes(memoryview(data))  # type: ignore[arg-type]
        self.bgr = bool(bgr)
        self.range: tuple[float, float] | None = None
        if range is not None:
            black, white = range
            self.range = float(black), float(white)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self.data)} bytes>"


class Jpeg(Frame):
    """A JPEG file in place of an array of pixels. A list of them is one more axis."""


class Png(Frame):
    """A PNG file in place of an array of pixels. A list of them is one more axis."""


Frames: TypeAlias = Frame | Sequence["Frames"]
# What a step or an evaluation takes.
Observed: TypeAlias = ArrayLike | Frames | Mapping[str, ArrayLike | Frames]


def numbers_or_frames(name: str, value: Any) -> NDArray[Any]:
    """Frames come back as an array of objects."""
    array = np.asarray(value)
    has_objects = array.dtype.kind == "O" and array.size > 0
    if has_objects and all(isinstance(each, Frame) for each in array.flat):
        return array
    if array.dtype.kind == "S":
        raise TypeError(
            f"{repr(name) if name else 'the input'} must hold real numbers, not bytes; "
            "wrap a picture's file in reflexd.Jpeg or reflexd.Png"
        )
    return numbers(name, array)


def to_message(
    name: str, frames: NDArray[Any], leading: tuple[int, ...] = ()
) -> v1.Frames:
    first: Frame = frames.flat[0]
    if any((each.bgr, each.range) != (first.bgr, first.range) for each in frames.flat):
        raise ValueError(f"the frames of input {name!r} differ in their bgr or range")
    message = v1.Frames(
        name=name,
        files=[each.data for each in frames.flat],
        shape=leading + frames.shape,
        bgr=first.bgr,
    )
    if first.range is not None:
        message.range.SetInParent()
        message.range.black, message.range.white = first.range
    return message
