"""Small ONNX models from text, and ONNX Runtime's results for them."""

import re

import numpy as np
import onnx
import onnx.parser
import onnxruntime

INT4 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)
WEIGHTS = re.compile(r"\b(w|u8|i8|i4)\(([\d, ]*)\)")


def model_of(graph, opset=20):
    """A model in ONNX's text syntax, with a short form for random constants.

    `w(2,3)` is floats of that shape, and `u8`, `i8` and `i4` make integers. Those of
    `i8` have 7 bits, since some processors saturate sums of 8-bit products.
    """
    rng = np.random.default_rng(1)
    constants = []

    def constant(match):
        shape = [int(length) for length in re.findall(r"\d+", match[2])]
        array = {
            "w": rng.uniform(-0.5, 0.5, shape).astype(np.float32),
            "u8": rng.integers(0, 256, shape, np.uint8),
            "i8": rng.integers(-64, 64, shape, np.int8),
            "i4": rng.integers(-8, 8, shape).astype(INT4),
        }[match[1]]
        constants.append(onnx.numpy_helper.from_array(array, f"w{len(constants)}"))
        return constants[-1].name

    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> g '
        + WEIGHTS.sub(constant, graph).replace("ms.", "com.microsoft.")
    )
    model.graph.initializer.extend(constants)
    for number, node in enumerate(model.graph.node):
        node.name = f"n{number}"
    return model.SerializeToString()


def runtime_of(file):
    """Runs the nodes as the file has them."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = (
        onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    )
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(file, options)
