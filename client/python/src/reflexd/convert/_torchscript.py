"""Loads a TorchScript file onto the CPU."""

import io
import pickletools
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.jit._serialization import load  # PyTorch 2.16 has no torch.jit.load.

from reflexd.convert import _modules
from reflexd.convert._errors import ConversionError
from reflexd.convert._memory import attributes
from reflexd.convert._options import Options
from reflexd.convert._pickles import would_run
from reflexd.convert._policy import Policy

# TorchScript's own classes, and the helpers that its loader has built in.
_ALLOWED = re.compile(
    r"__torch__(\.\S+)? \S+|torch\._utils _rebuild_\w+|torch\.jit\._pickle \w+"
    r"|torch (\w+Storage|Tensor|device|per_\w+)|torch\._tensor _rebuild_from_type_v2"
    r"|collections OrderedDict|builtins complex"
)
_GPU = r"(?:cuda|mps|xpu)(?::\d+)?"


def _check_names(archive: zipfile.ZipFile) -> None:
    """PyTorch's loader cannot call Python here, but does not say so plainly."""
    for member in archive.namelist():
        if re.fullmatch(r"[^/]+/(data|constants)\.pkl", member):
            for code, name, _ in pickletools.genops(archive.read(member)):
                if code.name == "GLOBAL" and not _ALLOWED.fullmatch(str(name)):
                    raise would_run(str(name).replace(" ", "."))


def _with_code_for_cpu(archive: zipfile.ZipFile) -> bytes:
    """`map_location` moves tensors, but a trace made on a GPU also names it in code."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as copy:
        for member in archive.namelist():
            data = archive.read(member)
            if member.endswith(".py"):
                data = re.sub(f'"{_GPU}"'.encode(), b'"cpu"', data)
            copy.writestr(member, data)
    return file.getvalue()


def _on_cpu(data: bytes) -> Any:
    module = load(io.BytesIO(data), map_location="cpu")
    for each in attributes(module):
        value = each.get()
        if isinstance(value, str | torch.device) and re.fullmatch(_GPU, str(value)):
            each.set(type(value)("cpu"))
    return module


def _traced_inputs(data: bytes) -> list[torch.Tensor] | None:
    """Tensors like those that a trace was made with."""
    try:
        module = load(io.BytesIO(data), "cpu", _restore_shapes=True)
        types = [value.type() for value in module.graph.inputs()][1:]
        return [torch.zeros(each.sizes(), dtype=each.dtype()) for each in types]
    except (RuntimeError, TypeError, AttributeError):
        return None  # Inferring the shape, or asking for it, remains.


def read(path: Path, options: Options) -> Policy:
    options.allow(
        "TorchScript, which holds its whole computation",
        "example_inputs",
        "input_shape",
        "state",
    )
    with zipfile.ZipFile(path) as archive:
        _check_names(archive)
        is_trace = any(x.endswith("/traced_inputs.pkl") for x in archive.namelist())
        data = _with_code_for_cpu(archive)
    module = _on_cpu(data)
    if not hasattr(getattr(module, "forward", None), "schema"):
        raise ConversionError(
            "it has no method forward; script the policy's step as that"
        )
    # A trace saves a number as a float64 tensor. PyTorch's optimizer, which is off
    # here, makes it a number again, and so keeps a counter times 0.02 in float32.
    graph = module.graph
    torch._C._jit_pass_inline(graph)
    torch._C._jit_pass_canonicalize_graph_fuser_ops(graph)
    traced = _traced_inputs(data) if is_trace else None
    return _modules.read("TorchScript module", module, options, traced)
