"""Exports a program, and adds what ONNX has no place for as docs/onnx.md lists it."""

import io
import re
from collections.abc import Sequence
from typing import Any

import onnx
import torch
from numpy.typing import NDArray

from reflexd.convert._annotations import (
    annotate,
    annotate_example,
    annotate_states,
    encode_floats,
)
from reflexd.convert._errors import ConversionError, brief
from reflexd.convert._example import Example
from reflexd.convert._normalizers import find_statistics
from reflexd.convert._operators import SERVED_OPERATORS
from reflexd.convert._policy import Policy
from reflexd.convert._program import Program

_OPSET = 17


class UnsupportedOperatorError(ConversionError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"it uses the operator {name!r}, which is not supported; compute that part "
            "with other operators, or outside the policy"
        )
        self.name = name


def _array(tensor: torch.Tensor) -> NDArray[Any]:
    values: NDArray[Any] = tensor.detach().float().numpy()
    return values


def state_names(policy: Policy, program: Program) -> list[str]:
    """The last name in each state's path, numbered where that is taken."""
    taken = {*(port.name for port in policy.inputs), *policy.outputs}
    names = []
    for state in program.states:
        last = re.search(r"[^.]*[^.\d][^.]*(\.\d+)*$", state.current.name)
        name = stem = re.sub(r"\W", "_", last[0] if last else "state", flags=re.ASCII)
        number = 1
        while taken & {name, f"next_{name}"}:
            name, number = f"{stem}_{number}", number + 1
        taken |= {name, f"next_{name}"}
        names.append(name)
    return names


def _not_exported(error: Exception) -> ConversionError:
    return ConversionError(
        f"PyTorch cannot export it to ONNX ({brief(error)}); compute that part with "
        "other operators"
    )


def _export(
    module: torch.nn.Module,
    arguments: Sequence[torch.Tensor],
    inputs: Sequence[str],
    outputs: Sequence[str],
) -> onnx.ModelProto:
    file = io.BytesIO()
    # The exporter always turns on a log that prints whole graphs when it fails.
    switch_log = torch._C._jit_set_onnx_log_enabled
    switch_log(False)
    torch._C._jit_set_onnx_log_enabled = lambda on: None
    try:
        torch.onnx.export(
            module,
            tuple(arguments),
            file,
            input_names=inputs,
            output_names=outputs,
            opset_version=_OPSET,
            # The newer exporter takes seconds to start, and would trace again.
            dynamo=False,
            # The server finds a normalizer's epsilon only if it is not folded.
            do_constant_folding=False,
        )
    except Exception as error:
        if named := re.search(r"operator '?\w+::(\w+)", str(error)):
            raise UnsupportedOperatorError(named[1]) from error
        raise _not_exported(error) from error
    finally:
        torch._C._jit_set_onnx_log_enabled = switch_log
    return onnx.load_from_string(file.getvalue())


def _check_operators(graph: onnx.GraphProto) -> None:
    for node in graph.node:
        if node.op_type not in SERVED_OPERATORS:
            raise UnsupportedOperatorError(node.op_type)
        for attribute in node.attribute:
            if attribute.name == "kernel_shape" and len(attribute.ints) > 2:
                raise UnsupportedOperatorError(f"{node.op_type} in three dimensions")
            if attribute.name == "mode" and attribute.s == b"cubic":
                raise UnsupportedOperatorError(f"cubic {node.op_type}")
            _check_operators(attribute.g)


def _port(name: str, like: torch.Tensor) -> onnx.ValueInfoProto:
    code = onnx.helper.np_dtype_to_tensor_dtype(like.detach().numpy().dtype)
    return onnx.helper.make_tensor_value_info(name, code, like.shape)


def export_graph(
    module: torch.nn.Module,
    arguments: Sequence[torch.Tensor],
    inputs: Sequence[str],
    outputs: Sequence[str],
) -> onnx.ModelProto:
    """A module without state or branches, with the shapes of these arguments."""
    model = _export(module, arguments, inputs, outputs)
    graph = model.graph
    _check_operators(graph)
    # The exporter drops an input that is not read, and leaves some shapes open.
    del graph.input[:], graph.output[:]
    results = module(*arguments)
    graph.input.extend(map(_port, inputs, arguments))
    graph.output.extend(
        map(_port, outputs, [results] if torch.is_tensor(results) else results)
    )
    try:
        onnx.checker.check_model(model)
    except onnx.checker.ValidationError as error:
        raise _not_exported(error) from error
    return model


def add_example(model: onnx.ModelProto, example: Example) -> None:
    """The example's tensors are those of the graph's first inputs and outputs."""
    inputs, outputs = (
        {port.name: _array(x) for port, x in zip(ports, tensors, strict=False)}
        for ports, tensors in (
            (model.graph.input, example.inputs),
            (model.graph.output, example.outputs),
        )
    )
    annotate_example(model, inputs, outputs)


def to_onnx(policy: Policy, program: Program, example: Example) -> onnx.ModelProto:
    states = state_names(policy, program)
    inputs = [*(port.name for port in policy.inputs), *states]
    outputs = [*policy.outputs, *(f"next_{name}" for name in states)]
    arguments = [*example.inputs_at(0, 0), *(x.initial.clone() for x in program.states)]
    model = export_graph(program, arguments, inputs, outputs)
    initial = (_array(state.initial) for state in program.states)
    annotate_states(model, dict(zip(states, initial, strict=True)))
    for number, each in enumerate(find_statistics(policy.module)):
        if each.count > 0:
            text = f"{each.count!r} {encode_floats(_array(each.mean))}"
            annotate(model, {f"normalizer.{number}": text})
    add_example(model, example)
    return model
