"""A DDPM sampler as one ONNX Loop, around a 1-D U-Net with FiLM and group norms.

record.py records a small one. Run by itself, this writes one of the size of LeRobot's
default Diffusion Policy, without its cameras: python diffusion.py FILE [STEPS]
"""

import sys
from itertools import count, pairwise

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

ACTIONS, HORIZON, KERNEL = 2, 16, 5


class Body:
    """One step of the loop. Its weights belong to the graph around it."""

    def __init__(self, groups: int, features: int) -> None:
        self.groups, self.features = groups, features
        self.nodes: list[NodeProto] = []
        self.tensors: list[TensorProto] = []
        self.numbers = count()
        self.random = np.random.default_rng(0)

    def op(self, kind: str, *inputs: str, **attributes: object) -> str:
        name = f"{kind}{next(self.numbers)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def constant(self, values: object, dtype: type = np.float32) -> str:
        name = f"c{next(self.numbers)}"
        self.tensors.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def weights(self, *shape: int, around: float = 0) -> str:
        bound = np.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.1
        draws = self.random.random(shape, np.float32)
        return self.constant(around + float(bound) * (2 * draws - 1))

    def reshape(self, x: str, *shape: int) -> str:
        return self.op("Reshape", x, self.constant(shape, np.int64))

    def dense(self, x: str, n: int, m: int) -> str:
        return self.op("Gemm", x, self.weights(m, n), self.weights(m), transB=1)

    def conv(self, x: str, n: int, m: int, kernel: int, stride: int = 1) -> str:
        parameters = self.weights(m, n, kernel), self.weights(m)
        pads = [kernel // 2] * 2
        return self.op("Conv", x, *parameters, pads=pads, strides=[stride])

    def block(self, x: str, n: int, m: int) -> str:
        x = self.reshape(self.conv(x, n, m, KERNEL), 0, self.groups, -1)
        plain = (self.constant([value] * self.groups) for value in (1, 0))
        x = self.reshape(self.op("InstanceNormalization", x, *plain), 0, m, -1)
        x = self.op("Mul", x, self.reshape(self.weights(m, around=1), m, 1))
        return self.op("Mish", self.op("Add", x, self.reshape(self.weights(m), m, 1)))

    def residual(self, x: str, condition: str, n: int, m: int) -> str:
        film = self.reshape(self.dense(condition, self.features, 2 * m), 0, 2, m, 1)
        scale, shift = (
            self.op("Gather", film, self.constant(i, np.int64), axis=1) for i in (0, 1)
        )
        y = self.op("Add", self.op("Mul", scale, self.block(x, n, m)), shift)
        skip = x if n == m else self.conv(x, n, m, 1)
        return self.op("Add", self.block(y, m, m), skip)

    def unet(self, x: str, condition: str, widths: tuple[int, ...]) -> str:
        levels = list(pairwise((ACTIONS, *widths)))
        skips = []
        for n, m in levels:
            x = self.residual(self.residual(x, condition, n, m), condition, m, m)
            skips.append(x)
            if m != widths[-1]:
                x = self.conv(x, m, m, 3, stride=2)
        for _ in range(2):
            x = self.residual(x, condition, widths[-1], widths[-1])
        for m, n in reversed(levels[1:]):
            x = self.op("Concat", x, skips.pop(), axis=1)
            x = self.residual(self.residual(x, condition, 2 * n, m), condition, m, m)
            parameters = self.weights(m, m, 4), self.weights(m)
            x = self.op("ConvTranspose", x, *parameters, pads=[1, 1], strides=[2])
        return self.conv(self.block(x, widths[0], widths[0]), widths[0], ACTIONS, 1)


def graph_of(steps: int, widths: tuple[int, ...], groups: int, size: int) -> GraphProto:
    b = Body(groups, 2 * size)
    angles = np.arange(steps)[::-1, None] / 100 ** (np.arange(size) / size)
    time = b.op("Gather", b.constant(np.sin(angles)[:, None]), "i")
    time = b.dense(b.op("Mish", b.dense(time, size, 4 * size)), 4 * size, size)
    seen = b.op("Tanh", b.dense("state", size, size))
    time = b.op("Expand", time, b.op("Shape", seen))
    noise = b.unet("x", b.op("Mish", b.op("Concat", time, seen, axis=1)), widths)

    def scaled(x: str, first: float, last: float) -> str:
        factors = b.constant(np.linspace(first, last, steps))
        return b.op("Mul", x, b.op("Gather", factors, "i"))

    clean = b.op("Sub", "x", scaled(noise, 0.9, 0.1))
    clean = b.op("Clip", clean, b.constant(-1), b.constant(1))
    mean = b.op("Add", scaled(clean, 0.1, 0.9), scaled("x", 0.9, 0.1))
    after = b.op("Add", mean, scaled(b.op("Gather", "noise", "i", axis=1), 0.3, 0))

    port, real = helper.make_tensor_value_info, TensorProto.FLOAT
    chunk = ["batch", ACTIONS, HORIZON]
    going = port("going", TensorProto.BOOL, [])
    body = helper.make_graph(
        b.nodes,
        "step",
        [port("i", TensorProto.INT64, []), going, port("x", real, chunk)],
        [going, port(after, real, chunk)],
    )
    inputs = [b.constant(steps, np.int64), b.constant(True, bool), "start"]
    return helper.make_graph(
        [helper.make_node("Loop", inputs, ["action"], body=body)],
        "sampler",
        [
            port("state", real, ["batch", size]),
            port("start", real, chunk),
            port("noise", real, ["batch", steps, ACTIONS, HORIZON]),
        ],
        [port("action", real, chunk)],
        b.tensors,
    )


def sampler(steps: int, widths: tuple[int, ...], groups: int, size: int) -> bytes:
    graph = graph_of(steps, widths, groups, size)
    opsets = [helper.make_opsetid("", 18)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    return bytes(model.SerializeToString())


if __name__ == "__main__":
    steps = int(sys.argv[2]) if len(sys.argv) > 2 else 100
    with open(sys.argv[1], "wb") as file:
        file.write(sampler(steps, (512, 1024, 2048), 8, 128))
