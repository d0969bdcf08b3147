"""Adds ONNX nodes for one robot's row, and leaves out those that would do nothing."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper

from reflexd.convert.robot._onnx_policy import Array

_FIRST_OPSET_WITH_AXES_AS_INPUT = 13
_FIRST_IR_WITH_PLAIN_INITIALIZERS = 4


class Row(NamedTuple):
    """A tensor of shape [1, width]."""

    name: str
    width: int


def _declare(name: str, shape: Sequence[int], dtype: DTypeLike) -> onnx.ValueInfoProto:
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, code, shape)


def _add_prefix(graph: onnx.GraphProto, prefix: str) -> None:
    """To every value's name, so that the graph can join another."""
    for port in (*graph.input, *graph.output):
        port.name = prefix + port.name
    for tensor in graph.initializer:
        tensor.name = prefix + tensor.name
    del graph.value_info[:]
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [name and prefix + name for name in names]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _add_prefix(attribute.g, prefix)


class Builder:
    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._graph = onnx.GraphProto(name="robot")
        self._numbers = itertools.count()
        self._state_inputs: list[onnx.ValueInfoProto] = []
        self._state_outputs: list[onnx.ValueInfoProto] = []
        self.initial_states: dict[str, Array] = {}

    def input(self, name: str, width: int) -> Row:
        self._graph.input.append(_declare(name, [1, width], np.float32))
        return Row(name, width)

    def output(self, name: str, row: Row) -> None:
        self.assign(name, row.name)
        self._graph.output.append(_declare(name, [1, row.width], np.float32))

    def state(self, name: str, initial: Array) -> str:
        """Adds a state under this name, or under a longer one if that is taken."""
        taken = {port.name for port in (*self._graph.input, *self._state_inputs)}
        taken |= {"joint_target", "kp", "kd", *(x.name for x in self._state_outputs)}
        while taken & {name, f"next_{name}"}:
            name = f"policy_{name}"
        self._state_inputs.append(_declare(name, initial.shape, initial.dtype))
        self._state_outputs.append(
            _declare(f"next_{name}", initial.shape, initial.dtype)
        )
        self.initial_states[name] = initial
        return name

    def set_next(self, state: str, value: str) -> None:
        shape = self.initial_states[state].shape
        self.assign(f"next_{state}", self.reshape(value, shape))

    def assign(self, name: str, value: str) -> None:
        self._graph.node.append(helper.make_node("Identity", [value], [name]))

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"robot/{operator}_{next(self._numbers)}"
        node = helper.make_node(operator, inputs, [name], name, **attributes)
        self._graph.node.append(node)
        return name

    def constant(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        name = f"robot/constant_{next(self._numbers)}"
        tensor = onnx.numpy_helper.from_array(np.asarray(values, dtype), name)
        self._graph.initializer.append(tensor)
        return name

    def constant_row(self, values: Sequence[float]) -> Row:
        return Row(self.constant([values]), len(values))

    def reshape(self, value: str, shape: Sequence[int]) -> str:
        return self.node("Reshape", value, self.constant(shape, np.int64))

    def cast(self, value: str, held: DTypeLike, wanted: DTypeLike) -> str:
        if np.dtype(held) == np.dtype(wanted):
            return value
        code = helper.np_dtype_to_tensor_dtype(np.dtype(wanted))
        return self.node("Cast", value, to=code)

    def sum(self, value: str, axis: int, keep: bool) -> str:
        if self._opset < _FIRST_OPSET_WITH_AXES_AS_INPUT:
            return self.node("ReduceSum", value, axes=[axis], keepdims=int(keep))
        axes = self.constant([axis], np.int64)
        return self.node("ReduceSum", value, axes, keepdims=int(keep))

    def join(self, rows: Sequence[Row]) -> Row:
        if len(rows) == 1:
            return rows[0]
        name = self.node("Concat", *(row.name for row in rows), axis=1)
        return Row(name, sum(row.width for row in rows))

    def pick(self, row: Row, indices: Sequence[int]) -> Row:
        if list(indices) == list(range(row.width)):
            return row
        places = self.constant(indices, np.int64)
        return Row(self.node("Gather", row.name, places, axis=1), len(indices))

    def _apply(self, operator: str, row: Row, values: ArrayLike, neutral: float) -> Row:
        each = np.broadcast_to(values, row.width)
        if (each == neutral).all():
            return row
        return Row(self.node(operator, row.name, self.constant(each)), row.width)

    def scale_and_shift(self, row: Row, scale: ArrayLike, shift: ArrayLike) -> Row:
        """In this order, since the server would take (x - a) * b for a normalizer."""
        return self._apply("Add", self._apply("Mul", row, scale, 1), shift, 0)

    def clip(self, row: Row, lower: ArrayLike, upper: ArrayLike) -> Row:
        return self._apply(
            "Min", self._apply("Max", row, lower, -np.inf), upper, np.inf
        )

    def include(self, model: onnx.ModelProto, prefix: str) -> None:
        """Adds a model's nodes, once its inputs are assigned under the prefix."""
        graph = onnx.GraphProto()
        graph.CopyFrom(model.graph)
        _add_prefix(graph, prefix)
        self._graph.node.extend(graph.node)
        self._graph.initializer.extend(graph.initializer)

    def finish(self, like: onnx.ModelProto) -> onnx.ModelProto:
        """A model with the operator sets and the functions of `like`."""
        self._graph.input.extend(self._state_inputs)
        self._graph.output.extend(self._state_outputs)
        return onnx.ModelProto(
            ir_version=max(like.ir_version, _FIRST_IR_WITH_PLAIN_INITIALIZERS),
            producer_name="reflexd-convert",
            opset_import=like.opset_import,
            functions=like.functions,
            graph=self._graph,
        )
