"""Plans for the statistics of Standardize layers. Version 0 is the active one."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from reflexd import v1
from reflexd._calls import Plan, Rpc, build, call, new_id
from reflexd._models import get
from reflexd._tensors import Arrays, Inputs, free_name, numbers, to_tensor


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
    name = free_name("mask", ports)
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
