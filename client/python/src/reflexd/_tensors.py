"""NumPy arrays as the protocol's tensors, and back."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from reflexd import v1

Floats: TypeAlias = NDArray[np.float32]
Arrays: TypeAlias = Mapping[str, ArrayLike]
Inputs: TypeAlias = ArrayLike | Arrays

FLOAT32 = np.dtype("<f4")
SENT_AS: dict[np.dtype[Any], v1.DataType] = {
    FLOAT32: v1.DATA_TYPE_FLOAT32,
    np.dtype("u1"): v1.DATA_TYPE_UINT8,
    np.dtype("<i4"): v1.DATA_TYPE_INT32,
    np.dtype("<i8"): v1.DATA_TYPE_INT64,
    np.dtype("?"): v1.DATA_TYPE_BOOL,
}
_READ_AS: dict[int, np.dtype[Any]] = {
    v1.DATA_TYPE_UNSPECIFIED: FLOAT32,
    v1.DATA_TYPE_FLOAT64: np.dtype("<f8"),
    **{code: dtype for dtype, code in SENT_AS.items()},
}


def by_name(inputs: Any) -> Mapping[str, Any]:
    """A lone array has the empty name, which stands for a model's only input."""
    return inputs if isinstance(inputs, Mapping) else {"": inputs}


def free_name(name: str, taken: Container[str]) -> str:
    """In a recording a port keeps its name, so another array may need a suffix."""
    while name in taken:
        name += "_"
    return name


def numbers(name: str, value: ArrayLike) -> NDArray[Any]:
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        what = repr(name) if name else "the input"
        raise TypeError(f"{what} must hold real numbers, not {array.dtype}")
    return array


def fill(tensor: v1.Tensor, array: NDArray[Any]) -> None:
    """Sets the tensor's elements, but not its shape."""
    if array.dtype not in SENT_AS:
        array = array.astype(FLOAT32)
    tensor.dtype = SENT_AS[array.dtype]
    tensor.raw = array.tobytes()


def to_tensor(name: str, value: ArrayLike) -> v1.Tensor:
    array = numbers(name, value)
    tensor = v1.Tensor(name=name, shape=array.shape)
    fill(tensor, array)
    return tensor


def to_tensors(inputs: Inputs) -> list[v1.Tensor]:
    return [to_tensor(name, value) for name, value in by_name(inputs).items()]


def elements(tensor: v1.Tensor) -> NDArray[Any]:
    """The tensor's elements, flat and writable."""
    count = len(tensor.values)
    if count == 0:
        return np.frombuffer(tensor.raw, _READ_AS[tensor.dtype]).copy()
    if count < 64:
        return np.array(tensor.values[:], np.float32)
    # Serialized alone, the values end the message as an array. Reading that is
    # many times quicker than making a Python float of each.
    alone = v1.Tensor()
    alone.CopyFrom(tensor)
    for field in ("name", "shape", "raw", "dtype"):
        alone.ClearField(field)
    alone.DiscardUnknownFields()
    data = alone.SerializeToString()
    return np.frombuffer(data, FLOAT32, count, len(data) - 4 * count).copy()


def to_array(tensor: v1.Tensor, skipped_axes: int = 0) -> NDArray[Any]:
    return elements(tensor).reshape(tensor.shape[skipped_axes:])


def choose_output(
    reply: v1.EvaluateResponse | v1.EvaluateStepResponse, name: str | None
) -> int:
    """Never guesses: unless it is marked, the first output need not be the action."""
    names = [tensor.name for tensor in reply.outputs]
    if name is None and (reply.action_is_first or len(names) == 1):
        return 0
    if name in names:
        return names.index(name)
    listed = ", ".join(map(repr, names))
    raise ValueError(f"the model's outputs are {listed}; pass one of them as output=")
