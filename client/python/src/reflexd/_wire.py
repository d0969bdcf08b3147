"""A step's messages as Protobuf's bytes, without its objects.

Making and reading those objects takes longer than most policies do. A request is a
tuple of parts, since a message is just its fields one after the other.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from grpc import StatusCode

from reflexd import v1
from reflexd._errors import error_for
from reflexd._frames import Observed, numbers_or_frames, to_message
from reflexd._tensors import FLOAT32, SENT_AS, Floats, choose_output

Request: TypeAlias = tuple[bytes, ...]
# Of each input: its name, its type and its elements. Frames have none here, since
# the server gives their steps a token.
Observation: TypeAlias = tuple[tuple[str, np.dtype[Any], bytes], ...]

_VARINT, _BYTES = 0, 2  # Protobuf's wire types.
_ONE_BYTE = [bytes((value,)) for value in range(128)]


def _tag(message: Any, field: str, wire_type: int = _BYTES) -> int:
    return int(message.DESCRIPTOR.fields_by_name[field].number) << 3 | wire_type


_INPUTS, _STEPS, _RESETS, _STATES, _MARKS = (
    _tag(v1.EvaluateStepRequest, field)
    for field in ("inputs", "steps", "resets", "states", "marks")
)
_VALUES, _RAW = _tag(v1.Tensor, "values"), _tag(v1.Tensor, "raw")
OUTPUTS, STEPS, STATES, MARKS, DUE_STATES, VERSIONS = (
    _tag(v1.EvaluateStepResponse, field)
    for field in ("outputs", "steps", "states", "marks", "due_states", "versions")
)
ERROR, ROW_ERRORS, REPORT_ERROR = (
    _tag(v1.EvaluateStepResponse, field)
    for field in ("error", "row_errors", "report_error")
)
IN_JOINT_ORDER = _tag(v1.EvaluateStepResponse, "in_joint_order", _VARINT)
_REPORTS = _tag(v1.EvaluateStepRequest, "reports")
_REPORT_COLUMNS = [
    _tag(v1.Report, field)
    for field in ("steps", "versions", "rewards", "terminated", "truncated")
]
_ACTION_IS_FIRST = _tag(v1.EvaluateStepResponse, "action_is_first", _VARINT)


def varint(value: int) -> bytes:
    if value < 128:
        return _ONE_BYTE[value]
    if value < 1 << 14:
        return bytes((value & 127 | 128, value >> 7))
    return bytes((value & 127 | 128, value >> 7 & 127 | 128)) + varint(value >> 14)


@functools.lru_cache(maxsize=1024)
def _field_start(tag: int, size: int) -> bytes:
    return varint(tag) + varint(size)


def numbering(numbers: bytes, marks: bytes) -> bytes:
    """The fields `steps` and `marks`, from their packed values."""
    steps = _field_start(_STEPS, len(numbers)) + numbers
    return steps + _field_start(_MARKS, len(marks)) + marks


def resets(flags: bytes) -> bytes:
    return _field_start(_RESETS, len(flags)) + flags


def states(each: Iterable[bytes]) -> bytes:
    return b"".join([_field_start(_STATES, len(state)) + state for state in each])


def report(columns: Iterable[bytes], rest: bytes) -> bytes:
    """One of the `reports`, from its packed columns and its other fields' bytes."""
    fields = zip(_REPORT_COLUMNS, columns, strict=False)
    body = b"".join([_field_start(tag, len(data)) + data for tag, data in fields])
    return _field_start(_REPORTS, len(body) + len(rest)) + body + rest


@functools.cache
def logged_steps(count: int) -> bytes:
    return v1.EvaluateStepRequest(logged_steps=count).SerializeToString()


@functools.lru_cache(maxsize=64)
def last_version(number: int) -> bytes:
    return v1.EvaluateStepRequest(last_version=number).SerializeToString()


@functools.lru_cache(maxsize=1024)
def timeout(tenths_of_a_millisecond: int) -> bytes:
    request = v1.EvaluateStepRequest()
    request.timeout.FromMicroseconds(100 * tenths_of_a_millisecond)
    return request.SerializeToString()


@functools.lru_cache(maxsize=1024)
def _before_elements(
    name: str, dtype: np.dtype[Any], shape: tuple[int, ...], size: int
) -> bytes:
    tensor = v1.Tensor(name=name, shape=shape, dtype=SENT_AS[dtype])
    start = tensor.SerializeToString()
    start += _field_start(_VALUES if dtype == FLOAT32 else _RAW, size)
    return _field_start(_INPUTS, len(start) + size) + start


def inputs(given: Observed, leading: tuple[int, ...]) -> tuple[Request, Observation]:
    """The request's parts, and the same bytes for the log."""
    named: Iterable[tuple[str, Any]] = (("", given),)
    if type(given) is not np.ndarray and isinstance(given, Mapping):
        named = given.items()
    parts: Request = ()
    observation: Observation = ()
    for name, array in named:
        if type(array) is not np.ndarray or array.dtype is not FLOAT32:
            array = numbers_or_frames(name, array)
            if array.dtype not in SENT_AS:
                if array.dtype.kind == "O":
                    frames = [to_message(name, array, leading)]
                    parts += (
                        v1.EvaluateStepRequest(frames=frames).SerializeToString(),
                    )
                    observation += ((name, FLOAT32, b""),)
                    continue
                array = array.astype(FLOAT32)
        dtype, data = array.dtype, array.tobytes()
        parts += (_before_elements(name, dtype, leading + array.shape, len(data)), data)
        observation += ((name, dtype, data),)
    return parts, observation


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[at]) > 127:
        value |= (byte & 127) << shift
        shift += 7
        at += 1
    return value | byte << shift, at + 1


Spans: TypeAlias = dict[int, tuple[int, int]]
# A reply's bytes, and what `spans` finds in them.
Reply: TypeAlias = tuple[bytes, Spans, list[tuple[int, int]]]


def spans(data: bytes, at: int, end: int) -> tuple[Spans, list[tuple[int, int]]]:
    """Where each tag's last value lies in a message, and where a reply's outputs do."""
    last: Spans = {}
    outputs = []
    try:
        while at < end:
            tag = data[at]
            at += 1
            if tag > 127:
                tag, at = _read_varint(data, at - 1)
            size = data[at]
            at += 1
            if size > 127:
                size, at = _read_varint(data, at - 1)
            if tag & 7 == _BYTES:
                span = last[tag] = (at, at + size)
                at += size
                if tag == OUTPUTS:
                    outputs.append(span)
            elif tag & 7 == _VARINT:
                last[tag] = (at, at)
            else:
                break
        if at == end:
            return last, outputs
    except IndexError:
        pass
    raise error_for(StatusCode.INTERNAL, "the reply is damaged")


def count_due(data: bytes, span: tuple[int, int]) -> int:
    """How many rows a DueStates lists, which it does first."""
    return _read_varint(data, span[0] + 1)[0] // 4 if span[1] > span[0] else 0


class ActionReader:
    """Finds the action in replies, which nearly always look like the one before."""

    def __init__(self, output: str | None, skipped_axes: int) -> None:
        self._output = output
        self._skipped_axes = skipped_axes
        # How the action was chosen, its index, the bytes around its values, and its
        # shape.
        self._known: tuple[object, int, bytes, bytes, tuple[int, ...]] | None = None
        # Of the latest action.
        self.name = ""
        self.shape: tuple[int, ...] = ()

    def read(self, reply: Reply) -> Floats:
        data, fields, outputs = reply
        choice = len(outputs), _ACTION_IS_FIRST in fields
        if self._known is not None:
            known_choice, index, before, after, shape = self._known
            if choice == known_choice:
                start, end = outputs[index]
                if data.startswith(before, start) and data.endswith(after, start, end):
                    return np.ndarray(shape, FLOAT32, data, start + len(before)).copy()
        message = v1.EvaluateStepResponse.FromString(data)
        index = choose_output(message, self._output)
        start, end = outputs[index]
        first, last = spans(data, start, end)[0].get(_VALUES, (end, end))
        shape = tuple(message.outputs[index].shape[self._skipped_axes :])
        action = np.frombuffer(data[first:last], FLOAT32).reshape(shape).copy()
        self._known = (choice, index, data[start:first], data[last:end], shape)
        self.name, self.shape = message.outputs[index].name, shape
        return action
