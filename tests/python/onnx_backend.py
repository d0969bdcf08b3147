"""The node cases of ONNX's own backend tests, in the form that a server takes."""

import re
import warnings
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case import node

from harness import ROOT
from reflexd import v1

MANUAL = ROOT / "docs/onnx-operators.md"

# The inputs that decide a shape or hold a layer's weights, by their position.
# The cases send them with each request, and an exporter makes them constant.
CONSTANT_INPUTS = {
    "ConstantOfShape": [0],
    "Conv": [1, 2],
    "ConvInteger": [1, 3],
    "ConvTranspose": [1, 2],
    "CumSum": [1],
    "Dropout": [1, 2],
    "Expand": [1],
    "GRU": [1, 2, 3, 4],
    "Loop": [0, 1],
    "LSTM": [1, 2, 3, 4, 7],
    "NonZero": [0],
    "OneHot": [1],
    "Pad": [1, 2, 3],
    "QLinearConv": [3, 4, 5, 8],
    "Range": [0, 1, 2],
    "Reduce": [1],
    "Reshape": [1],
    "Resize": [1, 2, 3],
    "RNN": [1, 2, 3, 4],
    "SequenceInsert": [2],
    "Slice": [1, 2, 3, 4],
    "Split": [1],
    "SplitToSequence": [1],
    "Squeeze": [1],
    "Tile": [1],
    "TopK": [1],
    "Trilu": [1],
    "Unsqueeze": [1],
    "Upsample": [1],
}


def table(heading):
    """The rows of the first table under a heading of the manual, as cells."""
    section = MANUAL.read_text().split(f"# {heading}\n")[1]
    rows = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0].splitlines()[2:]
    return [[cell.strip() for cell in row.strip("|").split("|")] for row in rows]


def nodes_of(graph):
    for each in graph.node:
        yield each
        for attribute in each.attribute:
            if attribute.HasField("g"):
                yield from nodes_of(attribute.g)


def as_array(value):
    """A sequence or an absent value stays as it is."""
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def is_whole(array):
    return "int" in array.dtype.name or array.dtype == bool


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    inputs: dict
    outputs: dict
    rtol: float
    atol: float

    def needed_constants(self):
        """The inputs from which some node's CONSTANT_INPUTS are computed."""
        needed = set()
        for each in reversed(list(nodes_of(self.model.graph))):
            kind = "Reduce" if each.op_type.startswith("Reduce") else each.op_type
            positions = CONSTANT_INPUTS.get(kind, [])
            needed |= {name for i, name in enumerate(each.input) if i in positions}
            if kind not in ("Shape", "Size") and needed & set(each.output):
                read = each.input[:1] if kind == "CastLike" else each.input
                needed |= set(read) - {""}
            needed.discard("")
        return needed & set(self.inputs)

    def graph_and_request(self, folded):
        """With `folded`, all inputs are constants, which the import computes with."""
        constants = self.inputs if folded else self.needed_constants()
        graph = onnx.GraphProto()
        graph.CopyFrom(self.model.graph)
        del graph.input[:]
        request = {}
        for port in self.model.graph.input:
            value = self.inputs[port.name]
            if not isinstance(value, np.ndarray) or value.dtype == object:
                graph.input.append(port)
            elif port.name in constants or not can_be_sent(value):
                graph.initializer.append(numpy_helper.from_array(value, port.name))
            else:
                kind = port.type.tensor_type.elem_type
                info = onnx.helper.make_tensor_value_info(port.name, kind, value.shape)
                graph.input.append(info)
                sent = value.astype(np.int64 if is_whole(value) else np.float32)
                request[port.name] = sent[None]
        return graph, request

    def check(self, results, prefix):
        for name, expected in self.outputs.items():
            result = results[prefix + name][0]
            assert result.shape == expected.shape, f"{name} has shape {result.shape}"
            rtol, atol = self.tolerances(expected)
            np.testing.assert_allclose(
                result.astype(np.float64), expected.astype(np.float64), rtol, atol
            )

    def tolerances(self, expected):
        if is_whole(expected):
            return 0, 0
        # The cases round each step to their own width, and the server does not.
        width = {"float16": 2e-3, "bfloat16": 2**-6}.get(expected.dtype.name, 0)
        # ONNX's default atol. A few cases ask for none, which float32 cannot give.
        return max(self.rtol, width), max(self.atol, 1e-7)


def can_be_sent(array):
    """A request has only finite numbers, and no empty tensor."""
    return array.size > 0 and np.isfinite(array.astype(np.float32)).all()


def add_prefix(graph, prefix):
    """onnx.compose would miss the outer names that a branch or a loop reads."""
    for value in [*graph.input, *graph.output, *graph.initializer, *graph.value_info]:
        value.name = prefix + value.name
    for each in graph.node:
        for names in (each.input, each.output):
            names[:] = [name and prefix + name for name in names]
        for attribute in each.attribute:
            if attribute.HasField("g"):
                add_prefix(attribute.g, prefix)


def run_together(client, group, folded):
    """Runs cases of one opset side by side in one model, since uploads are slow.

    Raises reflexd.Error for a refusal, and AssertionError for a wrong result.
    """
    model = onnx.ModelProto(ir_version=10, opset_import=group[0].model.opset_import)
    model.graph.input.append(onnx.helper.make_tensor_value_info("unread", 1, [1]))
    request = {"unread": np.zeros((1, 1), np.float32)}
    for number, case in enumerate(group):
        graph, inputs = case.graph_and_request(folded)
        add_prefix(graph, f"{number}/")
        model.graph.MergeFrom(graph)
        request |= {f"{number}/{name}": value for name, value in inputs.items()}
    options = v1.OnnxOptions(batch_axis=False, not_state=list(request))
    file = model.SerializeToString()
    client.models.upload("cases", file, onnx=options, allow_port_change=True)
    results = client.evaluate_all("cases", request)
    for number, case in enumerate(group):
        case.check(results, f"{number}/")


def cases():
    """Those that have only operators which the manual names."""
    named = {
        name for row in table("Operators") for name in re.findall(r"`(\w+)`", row[1])
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The cases overflow on purpose.
        generated = node.collect_testcases(None)
    for case in generated:
        graph = case.model.graph
        if any(each.op_type not in named or each.domain for each in nodes_of(graph)):
            continue
        inputs, outputs = case.data_sets[0]
        yield Case(
            case.name,
            case.model,
            {
                port.name: as_array(x)
                for port, x in zip(graph.input, inputs, strict=True)
            },
            {
                port.name: as_array(y)
                for port, y in zip(graph.output, outputs, strict=True)
            },
            case.rtol,
            case.atol,
        )
