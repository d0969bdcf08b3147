"""Finds what an upload of a path sends.

An ONNX model may have external data, and a file of PyTorch's or a folder of LeRobot's
is converted first.
"""

import os
import tarfile
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from grpc import StatusCode

from reflexd._errors import error_for
from reflexd.convert import convert
from reflexd.convert._kinds import is_lerobot, kind_of

# The fields of onnx.proto that lead from a model to its tensors, by number.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
_EXTERNAL_DATA, _DATA_LOCATION = 13, 14
_MAX_DEPTH = 100  # Protobuf's.
_MAX_BYTES = 2 << 30  # The server's.


def _fields(message: bytes) -> list[tuple[int, object]]:
    """Empty for a damaged message, which is left for the server to explain."""
    try:
        fields = UnknownFieldSet(Empty.FromString(message))
    except DecodeError:
        return []
    return [(fields[i].field_number, fields[i].data) for i in range(len(fields))]


def _locations(message: bytes, kind: str = "model", depth: int = 0) -> Iterator[str]:
    if depth > _MAX_DEPTH or b"location" not in message:
        return
    fields = _fields(message)
    external = kind == "tensor" and (_DATA_LOCATION, 1) in fields
    for number, data in fields:
        if not isinstance(data, bytes):
            continue
        if number in _CHILDREN[kind]:
            yield from _locations(data, _CHILDREN[kind][number], depth + 1)
        elif external and number == _EXTERNAL_DATA:
            entry = dict(_fields(data))
            value = entry.get(2, b"")
            if entry.get(1) == b"location" and isinstance(value, bytes):
                yield os.fsdecode(value)


def _member_at(location: str) -> str:
    """A location as the server looks it up."""
    path = location.replace("\\", "/")
    parts = [part for part in path.split("/") if part not in ("", ".")]
    # On Windows, a drive would replace the folder.
    if not parts or ".." in parts or "\0" in path or Path(path).anchor:
        raise error_for(
            StatusCode.INVALID_ARGUMENT,
            f"its external data is at {location!r}, which is not a path within the "
            "model's folder; export it with the data beside it",
        )
    return "/".join(parts)


def _external_files(path: Path) -> dict[str, Path]:
    with path.open("rb") as file:
        # An ONNX model starts with the tag of its ir_version.
        if file.read(1) != b"\x08" or path.stat().st_size > _MAX_BYTES:
            return {}
    names = {_member_at(location) for location in _locations(path.read_bytes())}
    files = {name: path.parent / name for name in names}
    for name, beside in files.items():
        if not beside.is_file():
            raise error_for(
                StatusCode.INVALID_ARGUMENT,
                f"{str(path)!r}: its weights are in the file {name!r}, which is not "
                "beside it; copy that file from the export too, under that name",
            )
    return files


def converted(path: Path) -> bytes | None:
    """The ONNX form of a file that the server cannot read and the converter can."""
    return convert(path) if kind_of(path) or is_lerobot(path) else None


def upload_parts(path: Path) -> list[bytes | Path]:
    """The file, its conversion, or the pieces of a tar of it and its external data."""
    if data := converted(path):
        return [data]
    members = _external_files(path)
    if not members:
        return [path]
    name = "model.onnx"
    while name in members:
        name = "_" + name
    parts: list[bytes | Path] = []
    for member, file in sorted((members | {name: path}).items()):
        entry = tarfile.TarInfo(member)
        entry.size = file.stat().st_size
        padding = bytes(-entry.size % tarfile.BLOCKSIZE)
        parts += [entry.tobuf(tarfile.GNU_FORMAT), file, padding]
    return [*parts, bytes(2 * tarfile.BLOCKSIZE)]


def size_of(part: bytes | Path) -> int:
    return len(part) if isinstance(part, bytes) else part.stat().st_size
