"""Loops that are too long to be unrolled, or to be better so."""

import re
from collections.abc import Iterator

import numpy as np
import onnx
from cases import Case

# Values that trade places, one that only passes through, and whole numbers.
CARRIES = """
g (float[N,3] x, float[N,3] y) => (float[N,3] a, float[N,3] b, int64[N,1] count,
                                   float[N,66] sums)
<int64 n = {66}, float half = {0.5}, int64[1] one = {1}, float zero = {0}> {
  positive = Greater(x, zero)
  wholes = Cast<to = 7>(positive)
  start = ReduceSum(wholes, one)
  a, b, count, same, all = Loop(n, , x, y, start, w_3_3) <body = step (
      int64 i, bool go, float[N,3] p, float[N,3] q, int64[N,1] c, float[3,3] w)
      => (bool on, float[N,3] q2, float[N,3] r, int64[N,1] d, float[3,3] w2,
          float[N] sum) {
    on = Identity(go)
    q2 = Identity(q)
    w2 = Identity(w)
    mixed = MatMul(p, w)
    pushed = Add(mixed, x)
    r = Sin(pushed)
    d = Add(c, i)
    sum = ReduceSum<keepdims = 0>(r, one)
  }>
  sums = Transpose(all)
}
"""

# A scan backwards and along inner axes, and then a loop around a shorter one.
SCANS = """
g (float[N,65,2] x) => (float[N,2] last, float[N,2,65] shown, float[N,2] nested)
<int64 outer = {65}, int64 inner = {2}, float[1,2] start = {1, -1},
 float half = {0.5}> {
  last, shown = Scan(start, x, x) <num_scan_inputs = 2, scan_input_axes = [1, 1],
      scan_input_directions = [1, 0], scan_output_axes = [2],
      scan_output_directions = [1],
      body = step (float[N,2] s, float[N,2] back, float[N,2] forth)
          => (float[N,2] t, float[N,2] seen) {
    kept = Mul(s, half)
    t = Add(kept, back)
    seen = Mul(t, forth)
  }>
  nested = Loop(outer, , last) <body = around (int64 i, bool go, float[N,2] u)
      => (bool on, float[N,2] v) {
    on = Identity(go)
    entry = Gather<axis = 1>(x, i)
    v = Loop(inner, , u) <body = within (int64 j, bool go2, float[N,2] a)
        => (bool on2, float[N,2] b) {
      on2 = Identity(go2)
      damped = Mul(a, half)
      b = Add(damped, entry)
    }>
  }>
}
"""

# Euler's steps. Most of the first layer's inputs are the same in each.
FLOW = """
g (float[N,4] start, float[N,6] state) => (float[N,4] action)
<int64 n = {TURNS}, float count = {TURNS}, int64[2] one = {1, 1}> {
  action = Loop(n, , start) <body = step (int64 i, bool go, float[N,4] x)
      => (bool on, float[N,4] y) {
    on = Identity(go)
    seen = MatMul(state, w_6_130)
    number = Cast<to = 1>(i)
    share = Div(number, count)
    time = Reshape(share, one)
    joined = Concat<axis = 1>(x, seen, time)
    bent = Softsign(joined)
    sums = Gemm(bent, w_135_32, w_32)
    hidden = Tanh(sums)
    speed = MatMul(hidden, w_32_4)
    move = Div(speed, count)
    y = Add(x, move)
  }>
}
"""


def with_weights(graph: str) -> bytes:
    """A name such as w_2_3 stands for random weights of that shape."""
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 18]>' + graph)
    rng = np.random.default_rng(0)
    for name in sorted(set(re.findall(r"\bw(?:_\d+)+", graph))):
        shape = [int(size) for size in name.split("_")[1:]]
        values = rng.uniform(-1, 1, shape) / np.sqrt(shape[0])
        tensor = onnx.numpy_helper.from_array(values.astype(np.float32), name)
        model.graph.initializer.append(tensor)
    return bytes(model.SerializeToString())


def flow(turns: int) -> Case:
    return Case(f"flow_{turns}", with_weights(FLOW.replace("TURNS", str(turns))))


def loops() -> Iterator[Case]:
    yield Case("loop_carries", with_weights(CARRIES))
    yield Case("loop_scans", with_weights(SCANS))
