"""NumPy arrays as the protocol's tensors, and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from reflexd import v1

Floats: TypeAlias = NDArray[np.float32]
Arrays: TypeAlias = Mapping[str, ArrayLike]
Inputs: TypeAlias = ArrayLike | Arrays

_FLOAT32 = np.dtype("<f4")
_SENT_AS: dict[np.dtype[Any], v1.DataType] = {
    _FLOAT32: v1.DATA_TYPE_FLOAT32,
    np.dtype("u1"): v1.DATA_TYPE_UINT8,
    np.dtype("<i4"): v1.DATA_TYPE_INT32,
    np.dtype("<i8"): v1.DATA_TYPE_INT64,
    np.dtype("?"): v1.DATA_TYPE_BOOL,
}
_READ_AS: dict[int, np.dtype[Any]] = {
    v1.DATA_TYPE_UNSPECIFIED: _FLOAT32,
    v1.DATA_TYPE_FLOAT64: np.dtype("<f8"),
    **{code: dtype for dtype, code in _SENT_AS.items()},
}


def numbers(name: str, value: ArrayLike) -> NDArray[Any]:
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        what = repr(name) if name else "the input"
        raise TypeError(f"{what} must hold real numbers, not {array.dtype}")
    return array


def fill(tensor: v1.Tensor, array: NDArray[Any]) -> None:
    """Sets the tensor's elements, but not its shape."""
    if array.dtype not in _SENT_AS:
        array = array.astype(_FLOAT32)
    tensor.dtype = _SENT_AS[array.dtype]
    tensor.raw = array.tobytes()


def to_tensor(name: str, value: ArrayLike, leading: tuple[int, ...] = ()) -> v1.Tensor:
    array = numbers(name, value)
    tensor = v1.Tensor(name=name, shape=leading + array.shape)
    fill(tensor, array)
    return tensor


def to_tensors(inputs: Inputs, leading: tuple[int, ...] = ()) -> list[v1.Tensor]:
    if isinstance(inputs, Mapping):
        return [to_tensor(name, value, leading) for name, value in inputs.items()]
    return [to_tensor("", inputs, leading)]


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
    return np.frombuffer(data, _FLOAT32, count, len(data) - 4 * count).copy()


def to_array(tensor: v1.Tensor, skipped_axes: int = 0) -> NDArray[Any]:
    return elements(tensor).reshape(tensor.shape[skipped_axes:])


def choose_output(
    reply: v1.EvaluateResponse | v1.EvaluateStepResponse, name: str | None
) -> v1.Tensor:
    """Never guesses: unless it is marked, the first output need not be the action."""
    outputs = reply.outputs
    if name is None and reply.action_is_first:
        return outputs[0]
    chosen = [tensor for tensor in outputs if name in (None, tensor.name)]
    if len(chosen) == 1:
        return chosen[0]
    names = ", ".join(repr(tensor.name) for tensor in outputs)
    raise ValueError(f"the model's outputs are {names}; pass one of them as output=")
