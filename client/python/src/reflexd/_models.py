"""Plans for the service Models. In all of them, version 0 is the active one."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from reflexd import v1
from reflexd._calls import CHUNK_BYTES, Plan, Rpc, build, call, new_id
from reflexd._tensors import Inputs, to_tensors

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
