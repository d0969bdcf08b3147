"""Models that put each operator on an output of its own, with no batch axis."""

import re
from collections.abc import Iterator

import numpy as np
import onnx
import onnx.parser
from cases import Case, below

ELEMENTWISE = """
p = Abs(x); big = Add(p, f(1.5)); small = Div(x, f(2.5)); Neg(x); Sign(x); Sqrt(p)
Exp(x); Log(big); Sin(x); Cos(x); Tan(small); Asin(small); Acos(small); Atan(x); Erf(x)
Sinh(x); Cosh(x); Asinh(x); Acosh(big); Atanh(small); Floor(x); Ceil(x); Round(x)
Reciprocal(big); Softplus(x); Softsign(x); Mish(x); Selu(x); HardSwish(x)
Selu<alpha=2.0, gamma=3.0>(x); Celu<alpha=0.5>(x); Elu<alpha=0.3>(x); HardSigmoid(x)
LeakyRelu(x); PRelu(x, w(3)); ThresholdedRelu(x); Shrink<bias=0.2>(x); Gelu(x)
Gelu<approximate="tanh">(x); Clip(x, , f(0.5)); Clip(x, f(1.0), f(-1.0)); Dropout(x)
Pow(big, y); Pow(x, f(3.0)); Pow(big, f(-0.5)); Min(x, y, w(2,1)); Max(w(3), x)
Sum(x, y, x); Mean(x, y); Mod<fmod=1>(x, f(0.75)); Sub(w(2,1), y)
a = Less(x, y); b = GreaterOrEqual(x, f(0.0)); And(a, b); Or(a, b); Xor(a, b); Not(a)
Greater(x, y); LessOrEqual(x, y); Where(a, x, y); Cast<to=9>(x); IsNaN(x); IsInf(x)
t = Mul(x, f(5.0)); n = Cast<to=7>(t); Div(n, i(3)); Mod(n, i(-3)); Equal(n, i(2))
Cast<to=2>(n); CastLike(n, x); q = QuantizeLinear(x, f(0.01))
DequantizeLinear(q, f(0.1))
"""

SHAPES = """
t = Transpose<perm=[2,0,1]>(x); r = Reshape(t, i[0,-1]); Transpose(r)
s = Reshape(t, i[3,8]); u = Transpose(s); v = Reshape(x, i[8,3]); Add(u, v)
Flatten<axis=2>(t); e = Unsqueeze(t, i[-1,1]); Squeeze(e); Expand(e, i[2,1,1,1])
Slice(t, i[-1,1], i[-9223372036854775807,9223372036854775807], i[0,2], i[-2,1])
Concat<axis=-1>(t, w(4,2,1)); a, b = Split<axis=1, num_outputs=2>(x); Tile(a, i[1,2,1])
Pad(t, i[0,1,-1,0,0,1], f(2.0)); Pad<mode="reflect">(r, i[1,2], , i[1])
Pad<mode="edge">(r, i[0,2,1,0]); Pad<mode="wrap">(r, i[1,0,0,1])
low_ = Pad(r, i[0,1,0,0], f(-inf)); Relu(low_); Trilu<upper=0>(r, i(1)); EyeLike(r)
Gather<axis=2>(t, k); Gather<axis=1>(x, i[2,-3,2]); kk = Reshape(k, i[2,1])
GatherElements<axis=1>(r, kk); GatherND<batch_dims=1>(x, kk); OneHot(k, i(3), w(2))
ScatterElements<axis=1>(r, kk, w(2,1)); ScatterND(t, i[[3],[0]], w(2,2,3))
ScatterND<reduction="add">(t, i[[3],[0],[3]], w(3,2,3))
ScatterElements<axis=1, reduction="max">(r, kk, w(2,1))
best, where = TopK<axis=1>(x, i[2]); least, at = TopK<largest=0>(r, i[6])
image = Reshape(x, i[1,4,2,3]); wide = DepthToSpace<blocksize=2, mode="CRD">(image)
SpaceToDepth<blocksize=2>(wide); n = Size(x); Range(i(20), n, i(3)); Shape<start=1>(t)
NonZero(i[0,2,0,5]); list_ = SplitToSequence<axis=1, keepdims=0>(x)
item = SequenceAt(list_, i(-1)); more_ = SequenceInsert(list_, item, i(0))
ConcatFromSequence<axis=1, new_axis=1>(more_)
"""

REDUCTIONS = """
t = Transpose<perm=[0,2,1]>(x); ReduceSum(t, i[0,2]); ReduceMean<keepdims=0>(t, i[1])
ReduceMax(t); ReduceMin(t, i[-1]); ReduceProd(t, i[2]); ReduceL1(x, i[1])
ReduceL2(x, i[2]); ReduceSumSquare(x, i[0]); ReduceLogSumExp(x, i[1])
ReduceSum<noop_with_empty_axes=1>(x); whole = Round(x); ArgMin<axis=1>(whole)
ArgMax<axis=-1, select_last_index=1, keepdims=0>(whole); Softmax<axis=1>(t)
LogSoftmax<axis=0>(x); Hardmax(x); CumSum<exclusive=1, reverse=1>(x, i(2))
LpNormalization<axis=1>(x); LayerNormalization<axis=1>(t, w(4,3), w(4,3))
InstanceNormalization(x, w(3), w(3)); GroupNormalization<num_groups=2>(t, w(4), w(4))
variance = Abs(w(3)); BatchNormalization(x, w(3), w(3), w(3), variance)
GlobalAveragePool(t); GlobalMaxPool(x); MatMul(x, t); MatMul(w(2,3), x); MatMul(x, w(4))
MatMul(x, w(2,4,1)); m = Reshape(x, i[6,4]); Gemm<transA=1, alpha=0.5>(m, m)
one_ = MatMul(m, w(4,2)); two_ = MatMul(m, w(4,2)); s_ = Add(one_, two_); Add(s_, w(2))
Gemm<transB=1, beta=2.0>(m, w(2,4), w(6,1)); Einsum<equation="...ij,...jk->k...">(x, t)
"""

WINDOWS = """
x = Unsqueeze(image, i[0])
Conv<auto_pad="SAME_LOWER", strides=[2,2]>(x, w(2,2,3,2), w(2))
Conv<pads=[0,1,2,0], dilations=[2,1], group=2>(x, w(2,1,2,2))
ConvTranspose<strides=[2,1], pads=[1,0,0,1], output_padding=[1,0]>(x, w(2,1,2,2), w(1))
MaxPool<kernel_shape=[2,3], strides=[2,2], ceil_mode=1>(x)
MaxPool<kernel_shape=[2,2], dilations=[2,2], pads=[1,0,0,1]>(x)
AveragePool<kernel_shape=[3,2], strides=[2,2], auto_pad="SAME_UPPER">(x)
AveragePool<kernel_shape=[3,3], strides=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)
Resize(x, , , i[1,2,3,6]); Resize<mode="linear">(x, , f[1,1,0.5,1.5])
two = Reshape(x, i[2,1,4,5]); Conv<strides=[2,2]>(two, w(2,1,2,2))
"""

RECURRENT = """
x = Unsqueeze(steps, i[1])
y, h, c = LSTM<hidden_size=2, direction="bidirectional">(x, w(2,8,3), w(2,8,2), w(2,16))
peeking = LSTM<hidden_size=2>(x, w(1,8,3), w(1,8,2), , , w(1,1,2), w(1,1,2), w(1,6))
reset_first = GRU<hidden_size=2, direction="reverse">(x, w(1,6,3), w(1,6,2), w(1,12))
GRU<hidden_size=2, linear_before_reset=1>(x, w(1,6,3), w(1,6,2), w(1,12))
RNN<hidden_size=2, activations=["Relu"]>(x, w(1,2,3), w(1,2,2))
"""

OPSET_9 = """
Softmax(x); LogSoftmax<axis=0>(x); Slice<starts=[1], ends=[1000], axes=[2]>(x)
Clip<min=-0.5>(x); u = Unsqueeze<axes=[0]>(x); Squeeze<axes=[0]>(u)
a, b = Split<axis=2, split=[1,3]>(x); ReduceSum<axes=[1], keepdims=0>(x)
Pad<pads=[0,0,1,0,0,0], value=2.0>(x); Upsample(u, f[1,1,2,1]); v, k = TopK<k=1>(x)
"""

CONTROL_FLOW = """
<ir_version: 10, opset_import: ["": 18, "local": 1]>
g (float[3,2] x) => (float[] called, float[] chosen, float[] last, float[] all,
                     float[] total, float[] sums)
<int64 trips = {3}, bool yes = {1}, float zero = {0}, float[2] start = {1, 2}> {
  leaky = local.Leak<slope = 0.25>(x)
  called = local.Leak(leaky)
  sum = ReduceSum<keepdims = 0>(x)
  positive = Greater(sum, zero)
  chosen = If(positive) <then_branch = a () => (float[3,2] r) { r = Sin(x) },
                         else_branch = b () => (float[3,2] s) { s = Cos(x) }>
  last, all = Loop(trips, yes, start) <
    body = c (int64 i, bool go, float[2] v) => (bool on, float[2] w, float[2] out) {
      on = Identity(go)
      row = Gather(x, i)
      w = Mul(v, row)
      out = Tanh(w)
    }>
  total, sums = Scan(start, x) <num_scan_inputs = 1, scan_input_directions = [1],
    scan_output_axes = [1],
    body = d (float[2] t, float[2] entry) => (float[2] u, float[2] shown) {
      u = Add(t, entry)
      shown = Neg(u)
    }>
}
<domain: "local", opset_import: ["": 18]>
Leak <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }
"""

CONSTANT = re.compile(r"\b([fiw])(\([^)]*\)|\[[-\d.,\[\]]*\])")


def assemble(inputs: str, statements: str, opset: int) -> bytes:
    """A model from nodes in ONNX's text syntax, with two short forms.

    `f(1)` and `i[1,2]` are float and int64 constants, and `w(2,3)` is a random one of
    that shape. Each result is an output, named after its operator if it has no name,
    unless its name ends in an underscore.
    """
    rng = np.random.default_rng(1)
    constants: list[onnx.TensorProto] = []

    def constant(match: re.Match[str]) -> str:
        kind, text = match.groups()
        value = eval(text, {"inf": np.inf})
        array = rng.uniform(-1, 1, value) if kind == "w" else np.array(value)
        array = array.astype("int64" if kind == "i" else "float32")
        constants.append(onnx.numpy_helper.from_array(array, f"c{len(constants)}"))
        return str(constants[-1].name)

    nodes = []
    for number, text in enumerate(re.split(r"[;\n] ?", statements.strip())):
        node = CONSTANT.sub(constant, text)
        operator = re.split(r"[<(]", node)[0]
        nodes.append(node if "=" in operator else f"{operator}{number} = {node}")
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}]>'
        f"g ({inputs}) => () {{ {' '.join(nodes)} }}"
    )
    model.graph.initializer.extend(constants)
    for name in (name for node in model.graph.node for name in node.output):
        if not name.endswith("_"):
            model.graph.output.add().name = name
    return bytes(model.SerializeToString())


def operators() -> Iterator[Case]:
    block = "float[2,3,4] x"
    models = {
        "elementwise": assemble("float[2,3] x, float[3] y", ELEMENTWISE, 21),
        "shapes": assemble(f"{block}, int64[2] k", SHAPES, 19),
        "reductions": assemble(block, REDUCTIONS, 21),
        "windows": assemble("float[2,4,5] image", WINDOWS, 19),
        "recurrent": assemble("float[3,3] steps", RECURRENT, 14),
        "opset9": assemble(block, OPSET_9, 9),
        "control_flow": onnx.parser.parse_model(CONTROL_FLOW).SerializeToString(),
    }
    # The same once more on constants, which the import computes by itself.
    known = "x = Identity(w(2,3,4)); k = Identity(i[2,-3])"
    for name, statements in {
        "elementwise": "x = Mul(w(2,3), f(2.0)); y = Identity(w(3))" + ELEMENTWISE,
        "shapes": known + SHAPES,
        "reductions": known + REDUCTIONS,
    }.items():
        models[f"folded_{name}"] = assemble("float[1] z", statements, 21)
    for name, model in models.items():
        yield Case(f"ops_{name}", model, draws={"k": below(3)}, batched=False)
