"""Reads what torch.export.save wrote, as data.

`torch.export.load` unpickles parts of the file without restriction, evaluates its
shape expressions and guards as Python, and needs the GPU that the file names. So the
graph's JSON is run here instead, by calling PyTorch's operators and nothing else.
"""

import io
import json
import math
import operator
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from reflexd.convert._errors import ConversionError
from reflexd.convert._forward import Call, for_one_robot
from reflexd.convert._modules import policy_of
from reflexd.convert._onnx_file import UnsupportedOperatorError
from reflexd.convert._options import Options
from reflexd.convert._pickles import load_checkpoint
from reflexd.convert._policy import Policy
from reflexd.convert._recorder import served_type, widened

Json = Any

_DTYPES = {
    1: torch.uint8,
    2: torch.int8,
    3: torch.int16,
    4: torch.int32,
    5: torch.int64,
    6: torch.float16,
    7: torch.float32,
    8: torch.float64,
    12: torch.bool,
    13: torch.bfloat16,
}
# A graph computes its dynamic shapes with these.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{
        f"_operator.{name}": getattr(operator, name)
        for name in (
            *("add", "sub", "mul", "floordiv", "truediv", "mod", "neg", "getitem"),
            *("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_"),
        )
    },
    "math.trunc": math.trunc,
    "torch.sym_float": float,
    "torch.sym_int": int,
    "torch.sym_max": max,
    "torch.sym_min": min,
    "torch.sym_not": operator.not_,
}
_TOUCHES_FILES = ("from_file", "save", "_print")
# They check what held at the export, such as the device and the size of the batch.
_ASSERTIONS = ("_assert_", "sym_constrain_range")


def _only(union: Json) -> tuple[str, Json]:
    ((tag, content),) = union.items()
    return tag, content


def _name(argument: Json) -> str:
    """Of a tensor, or of a number that the graph computes."""
    content = _only(argument)[1]
    return (
        str(content.get("name") or content.get("as_name"))
        if isinstance(content, dict)
        else ""
    )


def _argument(argument: Json, known: Mapping[str, Any]) -> Any:
    tag, content = _only(argument)
    match tag.removeprefix("as_"):
        case "none" | "memory_format":
            return (
                torch.contiguous_format if content == 1 and tag != "as_none" else None
            )
        case "tensor":
            return known[content["name"]]
        case "name":
            return known[content]
        case "tensors":
            return [known[each["name"]] for each in content]
        case "sym_int" | "sym_bool" | "sym_float" | "optional_tensor":
            return _argument(content, known)
        case "sym_ints" | "sym_bools" | "sym_floats" | "optional_tensors":
            return [_argument(each, known) for each in content]
        case "float":
            return float(content)  # Infinity is written as text.
        case "floats":
            return [float(each) for each in content]
        case "int" | "ints" | "int_lists" | "bool" | "bools" | "string" | "strings":
            return content
        case "scalar_type":
            return served_type(_DTYPES[content])
        case "layout":
            return torch.strided
        case "device":
            return torch.device("cpu")
        case "graph":
            return lambda *inputs: _run(content["graph"], inputs)
    raise ConversionError(
        f"its graph has an argument of the kind {tag!r}, which is not supported; "
        "export the policy with tensors and numbers only"
    )


def _operator(target: str) -> Any:
    match target.split("."):
        case ["torch", "ops", "aten", name, _] if name.startswith(_ASSERTIONS):
            return lambda *arguments, **keywords: None
        case ["torch", "ops", "aten", name, overload] if name not in _TOUCHES_FILES:
            found = getattr(getattr(torch.ops.aten, name, None), overload, None)
            if isinstance(found, torch._ops.OpOverload):
                return found
        case ["torch", "ops", "higher_order", "wrap_with_set_grad_enabled"]:
            return lambda enabled, graph, *inputs: graph(*inputs)
        case ["torch", "ops", "higher_order", "wrap_with_autocast"]:
            return lambda device, dtype, enabled, cache, graph, *inputs: graph(*inputs)
        case ["torch", "ops", "higher_order", "cond"]:
            return lambda holds, yes, no, inputs: (yes if holds else no)(*inputs)
        case _ if target in _ARITHMETIC:
            return _ARITHMETIC[target]
    raise UnsupportedOperatorError(target[:200])


def _check_operators(graph: Json) -> None:
    for node in graph["nodes"]:
        _operator(node["target"])
        for each in node["inputs"]:
            if "as_graph" in each["arg"]:
                _check_operators(each["arg"]["as_graph"]["graph"])


def _run(graph: Json, inputs: Any) -> list[Any]:
    known = dict(zip(map(_name, graph["inputs"]), inputs, strict=True))
    for node in graph["nodes"]:
        function = _operator(node["target"])
        arguments = [(x["name"], _argument(x["arg"], known)) for x in node["inputs"]]
        if isinstance(function, torch._ops.OpOverload):
            result = function(**dict(arguments))
        else:
            result = function(*(value for _, value in arguments))
        names = []
        for output in node["outputs"]:
            listed = output.get("as_tensors")
            names += [each["name"] for each in listed] if listed else [_name(output)]
        results = result if isinstance(result, list | tuple) else [result]
        known.update(zip(names, results, strict=False))
    return [_argument(output, known) for output in graph["outputs"]]


class _Exported(torch.nn.Module):
    def __init__(self, module: Json, tensors: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.tensors = tensors
        # A function hides the graph from the search for state.
        self._read: Callable[[], Json] = lambda: module

    def forward(self, *given: torch.Tensor) -> Any:
        module, remaining = self._read(), iter(given)
        inputs = []
        for kind, spec in map(_only, module["signature"]["input_specs"]):
            if kind == "constant_input":
                inputs.append(_argument(spec["value"], {}))
            elif kind == "user_input":
                is_tensor = "as_tensor" in spec["arg"]
                inputs.append(
                    next(remaining) if is_tensor else _argument(spec["arg"], {})
                )
            else:
                inputs.append(self.tensors[spec[f"{kind}_name"]])
        outputs, written = [], {}
        specs = map(_only, module["signature"]["output_specs"])
        for (kind, spec), value in zip(
            specs, _run(module["graph"], inputs), strict=True
        ):
            if kind == "user_output":
                outputs.append(value)
            elif kind in ("buffer_mutation", "parameter_mutation"):
                written[spec[kind.replace("mutation", "name")]] = value.clone()
        self.tensors.update(written)
        tree = json.loads(module["module_call_graph"][0]["signature"]["out_spec"])[1]
        if tree["type"] in ("builtins.dict", "collections.OrderedDict"):
            return dict(zip(json.loads(tree["context"]), outputs, strict=True))
        return outputs


def _length(size: Json) -> int:
    """A dynamic axis has the length that it had at the export."""
    return int(
        size["as_int"] if "as_int" in size else size["as_expr"]["hint"]["as_int"]
    )


def _raw_tensor(data: bytes, meta: Json) -> torch.Tensor:
    dtype, shape = _DTYPES[meta["dtype"]], [*map(_length, meta["sizes"])]
    if math.prod(shape) == 0:
        return torch.zeros(shape, dtype=dtype)
    flat = torch.frombuffer(bytearray(data), dtype=dtype)
    strides = [*map(_length, meta["strides"])]
    return flat.as_strided(shape, strides, _length(meta["storage_offset"])).clone()


def _tensors(read: Callable[[str], bytes], members: set[str]) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for part, old in (("weights", "state_dict"), ("constants", "constants")):
        folder = f"data/{part}"
        # Before PyTorch 2.9, each part was one file of torch.save's.
        for saved in members & {f"{folder}/model.pt", f"serialized_{old}.pt"}:
            if data := read(saved):
                tensors |= load_checkpoint(io.BytesIO(data))
        for listing in members & {f"{folder}/model_{part}_config.json"}:
            for name, entry in json.loads(read(listing))["config"].items():
                data = read(f"{folder}/{entry['path_name']}")
                if entry["use_pickle"]:
                    raise ConversionError(
                        f"its {name!r} is a pickled object (use_pickle), which could "
                        "run code; export the policy with plain tensors"
                    )
                tensors[name] = _raw_tensor(data, entry["tensor_meta"])
    return {name: widened(x) for name, x in tensors.items()}


def _call(module: Json, options: Options) -> Call:
    tensors = {}
    for kind, spec in map(_only, module["signature"]["input_specs"]):
        if kind != "user_input" or "as_tensor" not in spec["arg"]:
            continue
        name = _name(spec["arg"])
        meta = module["graph"]["tensor_values"][name]
        shape = [*map(_length, meta["sizes"])]
        if name in (options.state or {}):
            shape = [size.get("as_int", 1) for size in meta["sizes"]]
        tensors[name] = torch.zeros(shape, dtype=served_type(_DTYPES[meta["dtype"]]))
    return Call(tensors)


def read(path: Path, options: Options) -> Policy:
    options.allow("a .pt2 file, which holds its whole computation", "state")
    with zipfile.ZipFile(path) as archive:
        marks = [x for x in archive.namelist() if x.endswith("/archive_format")]
        top = marks[0].removesuffix("archive_format") if marks else ""
        members = {name.removeprefix(top) for name in archive.namelist()}
        if any(name.startswith("data/aotinductor/") for name in members):
            raise ConversionError(
                "it holds native code from AOTInductor (data/aotinductor), which is "
                "never loaded; save the program with torch.export.save"
            )
        graph = "models/model.json" if marks else "serialized_exported_program.json"
        module = json.loads(archive.read(top + graph))["graph_module"]
        _check_operators(module["graph"])
        tensors = _tensors(lambda name: archive.read(top + name), members)
    program = _Exported(module, tensors)
    call = for_one_robot(program, _call(module, options), list(options.state or {}))
    return policy_of("exported program", program, call, options)
