"""Plans for the service Models. In all of them, version 0 is the active one."""

import functools
import hashlib
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from grpc import StatusCode
from numpy.typing import ArrayLike

from reflexd import v1
from reflexd._calls import CHUNK_BYTES, Plan, Rpc, build, call, new_id
from reflexd._endpoint import FilePath
from reflexd._errors import error_for
from reflexd._files import replacing
from reflexd._model_files import size_of, upload_parts
from reflexd._tensors import Arrays, Inputs, numbers, to_tensor, to_tensors
from reflexd.convert._kinds import is_lerobot

_BOUNDS = ("action_min", "action_max", "max_action_change", "max_input_deviation")


def get(model: str, *, version: int = 0) -> Plan[v1.ModelInfo]:
    """Describes a model, and one of its versions in detail."""
    request = v1.GetModelRequest(model=model, version=version)
    return (yield from call(Rpc("Models/GetModel", v1.GetModelResponse, request))).model


def list_models() -> Plan[list[v1.ModelInfo]]:
    """Describes every model, sorted by name."""
    rpc = Rpc("Models/ListModels", v1.ListModelsResponse, v1.ListModelsRequest())
    return list((yield from call(rpc)).models)


def update(
    model: str, *, request_id: str | None = None, **settings: Any
) -> Plan[v1.ModelSettings]:
    """Changes the given fields of `v1.ModelSettings`, and returns them all.

    A guard's bound may also be a number or an array.
    """
    for name in settings.keys() & _BOUNDS:
        if not isinstance(settings[name], str | None):
            settings[name] = "/".join(map(str, np.ravel(settings[name])))
    request = v1.UpdateModelRequest(
        model=model,
        settings=build(v1.ModelSettings, settings),
        request_id=new_id(request_id),
    )
    rpc = Rpc("Models/UpdateModel", v1.UpdateModelResponse, request)
    return (yield from call(rpc)).settings


def delete(
    model: str, *, force: bool = False, request_id: str | None = None
) -> Plan[None]:
    """Removes a model. With open sessions, that takes `force`."""
    request = v1.DeleteModelRequest(
        model=model, force=force, request_id=new_id(request_id)
    )
    yield Rpc("Models/DeleteModel", v1.DeleteModelResponse, request)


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


def analyze(
    model: str,
    inputs: Inputs | None = None,
    *,
    targets: Inputs | None = None,
    loss: str = "mse",
    version: int = 0,
    baseline_version: int = 0,
    layers: Sequence[str] = (),
    return_values: bool = False,
) -> Plan[v1.AnalyzeModelResponse]:
    """Sums up each layer. Inputs add its activations, and targets its gradients.

    A mapping of inputs may also have `mask`, `resets` and `weights`, as in training.
    """
    fields = {
        "model": model,
        "version": version,
        "inputs": None if inputs is None else to_tensors(inputs),
        "targets": None if targets is None else to_tensors(targets),
        "loss": loss,
        "baseline_version": baseline_version,
        "layers": [layers] if isinstance(layers, str) else layers,
        "return_values": return_values,
    }
    request = build(v1.AnalyzeModelRequest, fields)
    return call(Rpc("Models/AnalyzeModel", v1.AnalyzeModelResponse, request))


def activate(
    model: str,
    version: int,
    *,
    allow_port_change: bool = False,
    now: bool = False,
    request_id: str | None = None,
) -> Plan[v1.ActivateVersionResponse]:
    """Chooses the version for sessions that start or reset from now on.

    With `now`, recurrent sessions move too: each starts a new episode at its next step.
    """
    request = v1.ActivateVersionRequest(
        model=model,
        version=version,
        allow_port_change=allow_port_change,
        now=now,
        request_id=new_id(request_id),
    )
    return call(Rpc("Models/ActivateVersion", v1.ActivateVersionResponse, request))


def set_canary(
    model: str,
    version: int,
    share: float | None = None,
    *,
    sessions: Iterable[str] = (),
    end_if_worse: bool = False,
    max_violations: int | None = None,
    request_id: str | None = None,
) -> Plan[None]:
    """Gives a version a share of new episodes, from 0 to 1, and those of `sessions`.

    The canary can end itself: once `compare` would name the active version, or after
    more than `max_violations` of its steps have broken a guard. A share of 0 without
    sessions ends it.
    """
    ids = [sessions] if isinstance(sessions, str) else list(sessions)
    if share is None and not ids:
        raise ValueError("give the canary a share or sessions, or call end_canary")
    request = v1.SetCanaryRequest(
        model=model,
        version=version,
        share=share,
        sessions=ids,
        request_id=new_id(request_id),
    )
    if end_if_worse:
        request.rules.end_if_worse = True
    if max_violations is not None:
        request.rules.max_violations = max_violations
    yield Rpc("Models/SetCanary", v1.SetCanaryResponse, request)


def end_canary(
    model: str, *, now: bool = False, request_id: str | None = None
) -> Plan[None]:
    """Ends the canary. With `now`, its recurrent sessions leave at their next step."""
    request = v1.SetCanaryRequest(model=model, now=now, request_id=new_id(request_id))
    yield Rpc("Models/SetCanary", v1.SetCanaryResponse, request)


def set_shadow(
    model: str, version: int, *, request_id: str | None = None
) -> Plan[None]:
    """Runs a version on live inputs, for no robot. Version 0 ends the shadow."""
    request = v1.SetShadowRequest(
        model=model, version=version, request_id=new_id(request_id)
    )
    yield Rpc("Models/SetShadow", v1.SetShadowResponse, request)


def get_shadow(model: str) -> Plan[v1.ShadowReport]:
    """Says how the shadow's actions differ from those that the robots got."""
    request = v1.GetShadowRequest(model=model)
    return call(Rpc("Models/GetShadow", v1.ShadowReport, request))


def metrics(*names: str) -> Plan[list[v1.Metric]]:
    """Returns the server's metrics of these names, or all of them."""
    request = v1.GetMetricsRequest(names=names)
    rpc = Rpc("Models/GetMetrics", v1.GetMetricsResponse, request)
    return list((yield from call(rpc)).metrics)


def outcomes(
    model: str, *, last: float | None = None
) -> Plan[list[v1.VersionOutcomes]]:
    """Sums up each version's episodes: of the `last` seconds, or all that are kept."""
    request = v1.GetOutcomesRequest(model=model)
    if last is not None:
        request.window.FromNanoseconds(round(last * 1e9))
    rpc = Rpc("Models/GetOutcomes", v1.GetOutcomesResponse, request)
    return list((yield from call(rpc)).versions)


def compare(
    model: str, *versions: int, last: float | None = None
) -> Plan[v1.CompareVersionsResponse]:
    """Compares the returns of two versions, or of the active one and the canary.

    The reply's `better` is 0 until the evidence names a version. `last` counts only
    that many seconds.
    """
    request = v1.CompareVersionsRequest(model=model, versions=versions)
    if last is not None:
        request.window.FromNanoseconds(round(last * 1e9))
    return call(Rpc("Models/CompareVersions", v1.CompareVersionsResponse, request))


def revoke(
    model: str, version: int, *, undo: bool = False, request_id: str | None = None
) -> Plan[v1.RevokeVersionResponse]:
    """Stops a version from running. Its sessions are refused until they reset."""
    request = v1.RevokeVersionRequest(
        model=model, version=version, undo=undo, request_id=new_id(request_id)
    )
    return call(Rpc("Models/RevokeVersion", v1.RevokeVersionResponse, request))


def get_normalization(
    model: str, *, version: int = 0, layer: str = "", revision: int | None = None
) -> Plan[v1.Normalization]:
    """Returns a Standardize layer's statistics: those in force, or a revision's."""
    request = v1.GetNormalizationRequest(
        model=model, version=version, layer=layer, revision=revision
    )
    return call(Rpc("Models/GetNormalization", v1.Normalization, request))


def _unmasked_samples(
    model: str, version: int, layer: str, arrays: Arrays
) -> Plan[ArrayLike]:
    """The rows of the layer's input that count, from arrays such as a recording's."""
    port = (yield from get_normalization(model, version=version, layer=layer)).input
    if port not in arrays:
        raise ValueError(
            f"the arrays lack {port!r}, which the layer reads"
            if port
            else "the layer does not read an input directly; pass one array of samples"
        )
    info = yield from get(model, version=version)
    ports = {each.name for each in (*info.inputs, *info.outputs)}
    name = "mask"
    while name in ports:  # A port keeps its name, so the mask has a suffix.
        name += "_"
    samples = numbers(port, arrays[port])
    if name not in arrays:
        return samples
    mask = numbers(name, arrays[name])
    if mask.ndim > 1 and mask.shape[-1] == 1:
        mask = mask[..., 0]
    if mask.shape != samples.shape[: mask.ndim] or not np.isin(mask, (0, 1)).all():
        raise ValueError(
            f"{name!r} must hold 0 or 1 for each row of {port!r}, which has shape "
            f"{samples.shape}"
        )
    unmasked: ArrayLike = samples[mask.astype(bool)]
    return unmasked


def update_normalization(
    model: str,
    samples: Inputs | None = None,
    *,
    moments: v1.Moments | None = None,
    gathered: bool = False,
    version: int = 0,
    layer: str = "",
    rule: Literal["pooled", "batch_average"] = "pooled",
    prior_count: float | None = None,
    dry_run: bool = False,
    request_id: str | None = None,
) -> Plan[v1.Normalization]:
    """Adds samples [..., features], their moments, or what the server has gathered.

    The samples may also be arrays by name, such as a recording's, whose `mask` is then
    honoured. The reply's `action_shift` says how far the actions move, and a dry run
    only says so.
    """
    if (samples is not None) + (moments is not None) + gathered != 1:
        raise ValueError("give exactly one of samples, moments and gathered=True")
    if isinstance(samples, Mapping):
        samples = yield from _unmasked_samples(model, version, layer, samples)
    fields = {
        "model": model,
        "version": version,
        "layer": layer,
        "samples": None if samples is None else to_tensor("", samples),
        "moments": moments,
        "gathered": gathered or None,
        "rule": rule,
        "prior_count": prior_count,
        "dry_run": dry_run,
        "request_id": new_id(request_id),
    }
    request = build(v1.UpdateNormalizationRequest, fields)
    rpc = Rpc("Models/UpdateNormalization", v1.Normalization, request)
    return (yield from call(rpc))


def rollback_normalization(
    model: str,
    revision: int,
    *,
    version: int = 0,
    dry_run: bool = False,
    request_id: str | None = None,
) -> Plan[v1.RollbackNormalizationResponse]:
    """Makes a new revision with the values of an earlier one, or only tries them."""
    request = v1.RollbackNormalizationRequest(
        model=model,
        version=version,
        revision=revision,
        dry_run=dry_run,
        request_id=new_id(request_id),
    )
    return call(
        Rpc("Models/RollbackNormalization", v1.RollbackNormalizationResponse, request)
    )


def freeze_normalization(
    model: str, *, version: int = 0, undo: bool = False, request_id: str | None = None
) -> Plan[v1.FreezeNormalizationResponse]:
    """Makes a version refuse updates to its statistics."""
    request = v1.FreezeNormalizationRequest(
        model=model, version=version, undo=undo, request_id=new_id(request_id)
    )
    return call(
        Rpc("Models/FreezeNormalization", v1.FreezeNormalizationResponse, request)
    )


def list_sessions(model: str) -> Plan[list[v1.SessionInfo]]:
    """Returns the model's open sessions, in no particular order."""
    sessions: list[v1.SessionInfo] = []
    request = v1.ListSessionsRequest(model=model, page_size=10_000)
    while True:
        page = yield from call(
            Rpc("Models/ListSessions", v1.ListSessionsResponse, request)
        )
        sessions += page.sessions
        if not page.next_page_token:
            return sessions
        request.page_token = page.next_page_token


def export_sessions(model: str) -> Plan[list[v1.SavedSession]]:
    """Returns all that the server holds for the model's sessions. They stay open."""
    sessions: list[v1.SavedSession] = []

    def requests() -> list[v1.ExportSessionsRequest]:
        sessions.clear()  # Of an earlier attempt.
        return [v1.ExportSessionsRequest(model=model)]

    yield Rpc(
        "Models/ExportSessions",
        v1.ExportSessionsResponse,
        requests,
        lambda piece: sessions.extend(piece.sessions),
    )
    return sessions


def import_sessions(
    model: str, sessions: Iterable[v1.SavedSession]
) -> Plan[v1.ImportSessionsResponse]:
    """Opens exported sessions: all of them, or none."""
    saved = list(sessions)

    def requests() -> Iterator[v1.ImportSessionsRequest]:
        request, size = v1.ImportSessionsRequest(model=model), 0
        for session in saved:
            request.sessions.append(session)
            size += session.ByteSize()
            if size >= CHUNK_BYTES:
                yield request
                request, size = v1.ImportSessionsRequest(), 0
        yield request

    return call(Rpc("Models/ImportSessions", v1.ImportSessionsResponse, requests))
