"""A recording as an MCAP file, with the same content as reflexctl gives it.

The messages are Protobuf, since both Foxglove and Rerun decode that.
"""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from mcap.writer import Writer
from numpy.typing import NDArray

from reflexd import v1
from reflexd._recorded_rows import RecordedRows
from reflexd._recording import Recording

_Field = descriptor_pb2.FieldDescriptorProto
_File = descriptor_pb2.FileDescriptorProto

_PACKAGE = "reflexd.recording"
_NUMBERS = ("step", "version", "revision", "clamped")
_FLAGS = ("started", "gap")
_ENDINGS = ("terminated", "truncated")
_MAX_CHANNELS = 65535
# Protobuf reserves the field numbers from 19,000 on.
_MOST_NAMED_ELEMENTS = 18_999


class _MessageBuilder:
    """Adds fields to a message, under names that Protobuf accepts."""

    def __init__(self, file: _File, name: str) -> None:
        self._file = file
        self._message = file.message_type.add(name=name)
        self._taken: set[str] = set()

    def add(self, name: str, kind: "_Field.Type.ValueType") -> _Field:
        return self._message.field.add(
            name=self._free_name(name),
            number=len(self._message.field) + 1,
            label=_Field.LABEL_OPTIONAL,
            type=kind,
        )

    def add_message(self, name: str, kind: str) -> _Field:
        field = self.add(name, _Field.TYPE_MESSAGE)
        field.type_name = f".{_PACKAGE}.{kind}"
        return field

    def add_port(self, name: str, port: v1.PortInfo, kind: str) -> None:
        """Its values go by name if they have names, and are otherwise a flat list."""
        if not 0 < len(port.element_names) <= _MOST_NAMED_ELEMENTS:
            field = self.add(name, _Field.TYPE_FLOAT)
            field.label = _Field.LABEL_REPEATED
            field.options.packed = True
            return
        elements = _MessageBuilder(self._file, kind)
        for element in port.element_names:
            elements.add(element, _Field.TYPE_FLOAT)
        field = self.add_message(name, kind)
        if math.prod(port.shape) > len(port.element_names):
            field.label = _Field.LABEL_REPEATED

    def _free_name(self, name: str) -> str:
        name = re.sub(rb"\W", b"_", name.encode()).decode()
        if not name or name[0].isdigit():
            name = f"_{name}"
        free, copy = name, 1
        # Names that differ only in case or underscores would clash in JSON.
        while (key := free.replace("_", "").lower()) in self._taken:
            copy += 1
            free = f"{name}_{copy}"
        self._taken.add(key)
        return free


def _schema(recording: Recording) -> _File:
    file = _File(name="reflexd/recording.proto", package=_PACKAGE)
    step = _MessageBuilder(file, "Step")
    step.add("session", _Field.TYPE_STRING)
    for name in _NUMBERS:
        step.add(name, _Field.TYPE_INT64)
    for name in _FLAGS + _ENDINGS:
        step.add(name, _Field.TYPE_BOOL)
    step.add("reward", _Field.TYPE_FLOAT)
    step.add_message("inputs", "Inputs")
    step.add_message("outputs", "Outputs")
    step.add_message("final_observation", "Inputs")
    for side, ports in ("Input", recording.inputs), ("Output", recording.outputs):
        group = _MessageBuilder(file, f"{side}s")
        for index, port in enumerate(ports):
            group.add_port(port.name, port, f"{side}{index}")
            if port.is_action:
                step.add_port("executed", port, "Executed")
    return file


def _set_port(message: Any, field: Any, values: NDArray[Any]) -> None:
    target = getattr(message, field.name)
    if field.message_type is None:
        target.extend(values.reshape(-1).tolist())
        return
    names = [element.name for element in field.message_type.fields]
    for row in values.reshape(-1, len(names)).tolist():
        named = target.add() if values.size > len(names) else target
        for name, value in zip(names, row, strict=True):
            setattr(named, name, value)


def _set_ports(group: Any, ports: Iterable[NDArray[Any]]) -> None:
    for field, values in zip(group.DESCRIPTOR.fields, ports, strict=True):
        _set_port(group, field, values)


def _fill(step: Any, recording: Recording, rows: RecordedRows, row: int) -> None:
    step.session = recording.session_names[rows["session"][row]]
    # A viewer would plot a reward of 0 that nobody reported.
    outcome = ("reward", *_ENDINGS) if rows["reported"][row] else ()
    for name in _NUMBERS + _FLAGS + outcome:
        setattr(step, name, rows[name][row].item())
    _set_ports(step.inputs, (rows.port(p.name)[row] for p in recording.inputs))
    _set_ports(step.outputs, (rows.port(p.name)[row] for p in recording.outputs))
    _set_port(step, step.DESCRIPTOR.fields_by_name["executed"], rows["executed"][row])
    if (index := rows["final_index"][row]) >= 0:
        final = (rows.final(port.name, index) for port in recording.inputs)
        _set_ports(step.final_observation, final)


def _topic(session: str) -> str:
    """Viewers read a topic as a path, so an id must not add to that."""
    plain = re.sub(rb"[^\w-]", lambda found: b"%%%02X" % found[0][0], session.encode())
    return f"/steps/{plain.decode()}"


def _describe(ports: Sequence[v1.PortInfo], group: Any, writer: Writer) -> None:
    """Keeps the names and shapes that the schema could not."""
    for port, field in zip(ports, group.message_type.fields, strict=True):
        facts = {
            "elements": "\n".join(port.element_names),
            "port": port.name,
            "shape": ",".join(map(str, port.shape)),
        }
        writer.add_metadata(f"{group.name}.{field.name}", facts)


def write(recording: Recording, file: BinaryIO) -> None:
    if len(recording.session_names) > _MAX_CHANNELS:
        raise ValueError(
            f"an MCAP file holds {_MAX_CHANNELS} sessions, and this recording has "
            f"{len(recording.session_names)}; select fewer, or save an .npz"
        )
    schema = descriptor_pb2.FileDescriptorSet(file=[_schema(recording)])
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema.file[0])
    kind = pool.FindMessageTypeByName(f"{_PACKAGE}.Step")
    step_class = message_factory.GetMessageClass(kind)

    writer = Writer(file)
    writer.start(library="reflexd")
    schema_id = writer.register_schema(
        kind.full_name, "protobuf", schema.SerializeToString()
    )
    _describe(recording.inputs, kind.fields_by_name["inputs"], writer)
    _describe(recording.outputs, kind.fields_by_name["outputs"], writer)
    channels = [
        writer.register_channel(_topic(name), "protobuf", schema_id, {"session": name})
        for name in recording.session_names
    ]
    rows = RecordedRows(recording)
    sessions = rows["session"]
    times = np.round(rows["time"] * 1e6).astype(np.int64) * 1000
    sent = [0] * len(channels)
    for row in np.argsort(times, kind="stable").tolist():
        if (session := sessions[row]) < 0:
            continue
        step = step_class()
        _fill(step, recording, rows, row)
        time, data = int(times[row]), step.SerializeToString()
        writer.add_message(channels[session], time, data, time, sent[session])
        sent[session] += 1
    writer.finish()  # type: ignore[no-untyped-call]
