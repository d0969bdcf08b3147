"""Plans for uploading and downloading versions. Version 0 is the active one."""

import functools
import hashlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from grpc import StatusCode

from reflexd import v1
from reflexd._calls import CHUNK_BYTES, Plan, Rpc, build, call, new_id
from reflexd._endpoint import FilePath
from reflexd._errors import error_for
from reflexd._files import replacing
from reflexd._model_files import size_of, upload_parts
from reflexd.convert._kinds import is_lerobot


def upload(
    model: str,
    checkpoint: FilePath | bytes,
    *,
    hold: bool = False,
    allow_port_change: bool = False,
    gru_fast_tanh: bool | None = None,
    td3_head: bool | None = None,
    onnx: v1.OnnxOptions | None = None,
    settings: v1.ModelSettings | None = None,
    request_id: str | None = None,
) -> Plan[v1.UploadCheckpointResponse]:
    """Adds a version from a path or from a file's bytes. Unless held, it is active.

    A path to an ONNX model also sends the external data that lies beside it. One
    to a PyTorch policy or checkpoint, or to LeRobot's folder, is converted first, as
    by `reflexd.convert`.
    """
    first = v1.UploadCheckpointRequest(
        model=model,
        hold=hold,
        allow_port_change=allow_port_change,
        gru_fast_tanh=gru_fast_tanh,
        td3_head=td3_head,
        onnx=onnx,
        settings=settings,
        request_id=new_id(request_id),
    )
    source = checkpoint if isinstance(checkpoint, bytes) else Path(checkpoint)
    if isinstance(source, Path) and not (source.is_file() or is_lerobot(source)):
        # A pipe can be read only once, and a wrong path raises here.
        source = source.read_bytes()

    @functools.cache  # A retry does not convert again.
    def find_parts() -> list[bytes | Path]:
        return [source] if isinstance(source, bytes) else upload_parts(source)

    def requests() -> Iterator[v1.UploadCheckpointRequest]:
        # Files are read here, since this does not run on asyncio's loop.
        parts = find_parts()
        first.size = sum(map(size_of, parts))
        yield first
        digest = hashlib.sha256()
        for part in parts:
            with (
                io.BytesIO(part) if isinstance(part, bytes) else open(part, "rb")
            ) as file:
                while data := file.read(CHUNK_BYTES):
                    digest.update(data)
                    yield v1.UploadCheckpointRequest(data=data)
        yield v1.UploadCheckpointRequest(sha256=digest.hexdigest())

    return call(Rpc("Models/UploadCheckpoint", v1.UploadCheckpointResponse, requests))


def _download(
    model: str, version: int, format: str, cpp_namespace: str, file: IO[bytes]
) -> Plan[v1.DownloadCheckpointResponse]:
    request = build(v1.DownloadCheckpointRequest, {"format": format})
    request.model, request.version = model, version
    request.cpp_namespace = cpp_namespace
    first, digest = v1.DownloadCheckpointResponse(), hashlib.sha256()

    def receive(piece: v1.DownloadCheckpointResponse) -> None:
        nonlocal first, digest
        if piece.sha256:  # Each attempt starts over.
            first, digest = piece, hashlib.sha256()
            file.seek(0)
            file.truncate()
        digest.update(piece.data)
        file.write(piece.data)

    yield Rpc(
        "Models/DownloadCheckpoint",
        v1.DownloadCheckpointResponse,
        lambda: [request],
        receive,
    )
    if digest.hexdigest() != first.sha256:
        raise error_for(StatusCode.DATA_LOSS, "the download is damaged; try again")
    first.ClearField("data")
    return first


def download(
    model: str, *, version: int = 0, format: str = "native", cpp_namespace: str = ""
) -> Plan[v1.DownloadCheckpointResponse]:
    """Returns a whole "native", "rltools", "onnx" or "cpp" file in `data`."""
    file = io.BytesIO()
    reply = yield from _download(model, version, format, cpp_namespace, file)
    reply.data = file.getvalue()
    return reply


def download_to(
    model: str,
    path: FilePath,
    *,
    version: int = 0,
    format: str = "native",
    cpp_namespace: str = "",
) -> Plan[v1.DownloadCheckpointResponse]:
    """Like `download`, into a file. A failure leaves an existing file as it was."""
    with replacing(path) as file:
        return (yield from _download(model, version, format, cpp_namespace, file))
