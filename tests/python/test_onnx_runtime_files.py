"""Files that ONNX Runtime's quantizer and optimizer write give its results."""

import json

import numpy as np
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import reflexd
from harness import corpus
from onnx_text import model_of, runtime_of
from reflexd import v1

Level = onnxruntime.GraphOptimizationLevel

POLICIES = {
    "mlp": """(float[N,8] obs) => (float[N,4] action) {
        a = Gemm<transB=1>(obs, w(16,8), w(16))  b = Elu<alpha=0.7>(a)
        c = Gemm(b, w(16,16), w(16))  d = Sigmoid(c)  e = Mul(c, d)
        f = MatMul(e, w(16,16))  g = Add(f, w(16))  h = LeakyRelu<alpha=0.2>(g)
        i = Gemm<transB=1>(h, w(4,16), w(4))  action = Tanh(i)
    }""",
    "cnn": """(float[N,3,8,8] obs) => (float[N,4] action)
    <float zero = {0}, float six = {6}> {
        a = Conv<pads=[1,1,1,1]>(obs, w(8,3,3,3), w(8))  b = Relu(a)
        c = MaxPool<kernel_shape=[2,2], strides=[2,2]>(b)
        d = Conv<pads=[1,1,1,1], group=8>(c, w(8,1,3,3), w(8))  e = Clip(d, zero, six)
        f = Conv(e, w(8,8,1,1))  g = Add(f, c)  h = Concat<axis=1>(g, c)
        i = AveragePool<kernel_shape=[2,2]>(h)
        j = Conv(i, w(8,16,1,1), w(8))  k = HardSigmoid<alpha=0.1, beta=0.4>(j)
        l = GlobalAveragePool(k)  m = Flatten(l)  action = Gemm(m, w(8,4), w(4))
    }""",
    "lstm": """(float[1,8] obs, float[1,1,16] h_in, float[1,1,16] c_in)
    => (float[1,4] action, float[1,1,16] h_out, float[1,1,16] c_out)
    <int64[1] first = {0}> {
        x = Unsqueeze(obs, first)
        y, h_out, c_out = LSTM<hidden_size=16>(
            x, w(1,64,8), w(1,64,16), w(1,128), , h_in, c_in)
        h = Squeeze(h_out, first)  action = Gemm(h, w(16,4), w(4))
    }""",
    "transformer": """(float[1,5,16] obs) => (float[1,5,16] action)
    <int64[4] heads = {1,5,2,8}, int64[3] merged = {1,5,16}, float root = {2.828},
     float root2 = {1.4142135}, float one = {1}, float half = {0.5}> {
        q = MatMul(obs, w(16,16))  k = MatMul(obs, w(16,16))  v = MatMul(obs, w(16,16))
        q2 = Reshape(q, heads)  k2 = Reshape(k, heads)  v2 = Reshape(v, heads)
        q3 = Transpose<perm=[0,2,1,3]>(q2)  k3 = Transpose<perm=[0,2,3,1]>(k2)
        v3 = Transpose<perm=[0,2,1,3]>(v2)
        s = MatMul(q3, k3)  s2 = Div(s, root)  p = Softmax(s2)  a = MatMul(p, v3)
        a2 = Transpose<perm=[0,2,1,3]>(a)  a3 = Reshape(a2, merged)  r = Add(a3, obs)
        n = LayerNormalization(r, w(16), w(16))
        f = MatMul(n, w(16,32))  f2 = Add(f, w(32))
        g = Div(f2, root2)  g2 = Erf(g)  g3 = Add(g2, one)  g4 = Mul(f2, g3)
        g5 = Mul(g4, half)  o = MatMul(g5, w(32,16))  action = Add(o, n)
    }""",
}


def draw(runtime, rng):
    """Inputs with a batch of one. Integers are small, so that they can be ids."""
    inputs = {}
    for port in runtime.get_inputs():
        shape = [length if isinstance(length, int) else 1 for length in port.shape]
        kind = port.type.removeprefix("tensor(")[:-1].replace("float", "float32")
        values = rng.normal(size=shape)
        if kind != "float32":
            values = rng.integers(0, 256 if kind == "uint8" else 2, shape)
        inputs[port.name] = values.astype(kind)
    return inputs


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, path):
        runtime, rng = runtime_of(path), np.random.default_rng(2)
        self.left = [draw(runtime, rng) for _ in range(8)]

    def get_next(self):
        return self.left.pop() if self.left else None


def optimized(source, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = Level.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    options.log_severity_level = 3
    onnxruntime.InferenceSession(source, options)


# The weights have 7 bits, since some processors saturate sums of 8-bit products.
def dynamic(**options):
    return lambda source, target: quantization.quantize_dynamic(
        source, target, reduce_range=True, **options
    )


def static(form, activations, weights=QuantType.QInt8, **options):
    return lambda source, target: quantization.quantize_static(
        source,
        target,
        Calibration(source),
        form,
        activation_type=activations,
        weight_type=weights,
        reduce_range=weights == QuantType.QInt8,
        **options,
    )


QDQ = static(QuantFormat.QDQ, QuantType.QUInt8, per_channel=True)
QOPERATOR = static(QuantFormat.QOperator, QuantType.QUInt8)
TOOLS = {
    "optimized": [optimized],
    "dynamic": [dynamic()],
    "dynamic_per_channel_optimized": [
        dynamic(per_channel=True, extra_options={"MatMulConstBOnly": False}),
        optimized,
    ],
    "qdq": [QDQ],
    "qdq_optimized": [QDQ, optimized],
    "qdq_16_bits": [static(QuantFormat.QDQ, QuantType.QUInt16, QuantType.QInt16)],
    "qdq_4_bits": [static(QuantFormat.QDQ, QuantType.QUInt8, QuantType.QInt4)],
    "qoperator": [QOPERATOR],
    "qoperator_signed_per_channel": [
        static(QuantFormat.QOperator, QuantType.QInt8, per_channel=True)
    ],
}


def written(folder, policy, tools):
    path = folder / "0.onnx"
    path.write_bytes(model_of(POLICIES[policy]))
    for number, tool in enumerate(tools, 1):
        tool(path, folder / f"{number}.onnx")
        path = folder / f"{number}.onnx"
    return path


@pytest.mark.parametrize("tools", TOOLS)
@pytest.mark.parametrize("policy", POLICIES)
def test_an_episode_has_the_actions_of_onnx_runtime(client, tmp_path, policy, tools):
    path = written(tmp_path, policy, TOOLS[tools])
    runtime, rng = runtime_of(path), np.random.default_rng(3)
    state = {name: 0 * x for name, x in draw(runtime, rng).items() if name != "obs"}
    observations, expected = [], []
    for step in range(20):
        obs = draw(runtime, rng)["obs"] * (step != 0)  # Zeros have no range to fit.
        action, *rest = runtime.run(None, {"obs": obs, **state})
        state = dict(zip(state, rest, strict=True))
        observations.append(obs)
        expected.append(action)

    client.models.upload("m", path, allow_port_change=True)
    errors = np.abs(client.evaluate("m", observations) - expected) / np.ptp(expected)
    # A number that lies between two steps may be rounded either way.
    assert errors.max() < (1e-5 if tools == "optimized" else 0.05)
    assert errors.mean() < 0.004


def test_channels_that_are_laid_out_for_one_processor_are_refused(client):
    file = model_of(
        "(float[1,8,2,2] x) => (float[1,8,2,2] y) { y = ms.nchwc.ReorderInput(x) }"
    )
    with pytest.raises(reflexd.InvalidArgumentError, match="ORT_ENABLE_EXTENDED"):
        client.models.upload("blocked", file)


@pytest.mark.parametrize("name", ["dynamic_int8", "ort_fused"])
def test_the_files_of_the_corpus_are_served(client, name):
    case = json.loads(corpus(f"faults/{name}.json").read_text())
    obs, action = (
        np.reshape(tensor["data"], tensor["shape"])
        for tensor in (case["inputs"]["obs"], case["outputs"]["action"])
    )
    client.models.upload(name, corpus(f"faults/{name}.onnx"))
    np.testing.assert_allclose(client.evaluate(name, obs), action, atol=1e-5)


# What the tools write only for other models or processors, or with other packages.
PORTS = """(float[2,3,8] x, float[2,3,8] z, uint8[2,3,8] q, uint8[1,4,4,3] image,
            int32[2,3] ids, int32[2,3] marks) => (float[] y)
<float s = {0.02}, float t = {0.05}, uint8 zu = {120}, int8 zi = {3},
 int32[2] lengths = {2, 3}, int32[2,3] mask = {1,1,0,1,0,1}, int32[2] bias = {900, -50},
 int64[2] matrix = {6, 8}, int64[4] planes = {2,2,2,6}>"""
HEADS = "num_heads=2"
NODES = [
    "y = ms.QuickGelu(x)",
    "y = ms.Gelu(x)",
    "y = ms.BiasGelu(x, w(8))",
    "y = ms.FastGelu(x, w(8))",
    "y = SimplifiedLayerNormalization<epsilon=0.1>(x, w(8))",
    "y = ms.SkipLayerNormalization(x, z, w(8), w(8), w(8))",
    "a, , , b = ms.SkipLayerNormalization<epsilon=0.1>(x, z, w(8))  y = Add(a, b)",
    "a, , , b = ms.SkipSimplifiedLayerNormalization(x, z, w(8), w(8))  y = Add(a, b)",
    "y = ms.FusedMatMul<transA=1, alpha=0.5>(x, z)",
    "y = ms.FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(x, z)",
    'a = Reshape(x, matrix)  y = ms.FusedGemm<alpha=2.0, activation="HardSigmoid", '
    "activation_alpha=0.3, activation_beta=0.1>(a, w(8,2), w(2))",
    "a = Reshape(x, planes)  b = Reshape(z, planes)  y = ms.FusedConv<"
    'activation="LeakyRelu", activation_params=[0.3]>(a, w(2,2,1,1), w(2), b)',
    f"y = ms.Attention<{HEADS}>(x, w(8,24), w(24), mask)",
    f"y = ms.Attention<{HEADS}, unidirectional=1>(x, w(8,24), w(24), lengths)",
    f"y = ms.Attention<{HEADS}, scale=0.3, qkv_hidden_sizes=[4,4,8]>"
    "(x, w(8,16), w(16), , , w(1,2,3,3))",
    f"y = ms.MultiHeadAttention<{HEADS}>(x, z, z, w(24), mask, w(2,1,3,3))",
    f"y = ms.QAttention<{HEADS}>(q, i8(8,24), w(24), s, s, mask, zu, zi)",
    "y, n = ms.EmbedLayerNormalization(ids, marks, w(2,8), w(4,8), w(2,8), w(8), w(8))",
    "a, n = ms.EmbedLayerNormalization(ids, , w(2,8), w(4,8), , w(8), w(8), mask, "
    "marks)  y = Cast<to=1>(n)",
    "y, n = ms.QEmbedLayerNormalization(ids, marks, u8(2,8), u8(4,8), u8(2,8), u8(8), "
    "u8(8), mask, s, t, s, t, s, zu, zu, zu, zu, zu)",
    "y = ms.MatMulIntegerToFloat(q, i8(8,2), s, w(2), zu, , w(2))",
    "y = ms.DynamicQuantizeMatMul(x, i8(8,2), w(2), , w(2))",
    "a = Reshape(q, matrix)  y = ms.QGemm<alpha=0.5>(a, s, zu, i8(8,2), t, zi, bias)",
    "a = Concat<axis=2>(x, z, x)  "
    "y = ms.MatMulNBits<K=24, N=3, bits=4, block_size=16>(a, u8(3,2,8), w(6))",
    "a = Concat<axis=2>(x, z, x, z, x)  y = ms.MatMulNBits<K=40, N=3, bits=4, "
    "block_size=16>(a, u8(3,3,8), w(9), u8(6), , w(3))",
    "a = Concat<axis=2>(x, z)  "
    "y = ms.MatMulNBits<K=16, N=3, bits=8, block_size=16>(a, u8(3,1,16), w(3))",
    "y = ms.GatherBlockQuantized<block_size=16>(i4(2,32), ids, w(2,2), i4(2,2))",
    "a = ms.NhwcMaxPool<kernel_shape=[2,3]>(image)  y = Cast<to=1>(a)",
    "a = ms.QLinearConv<channels_last=1, pads=[1,0,0,1]>(image, s, zu, i8(2,3,2,2), s, "
    "zi, t, zu, bias)  y = Cast<to=1>(a)",
    "a = ms.QLinearGlobalAveragePool<channels_last=1>(image, s, zu, t, zu)  "
    "y = Cast<to=1>(a)",
    "c = Less(x, z)  a = ms.QLinearWhere(c, q, s, zu, u8(8), t, zu, t, zu)  "
    "y = Cast<to=1>(a)",
    "a = ms.QuantizeLinear(x, s, zu)  y = ms.DequantizeLinear(a, t, zu)",
]


@pytest.mark.parametrize("nodes", NODES)
def test_a_contributed_operator_has_the_result_of_onnx_runtime(client, nodes):
    file = model_of(f"{PORTS} {{ {nodes} }}")
    runtime = runtime_of(file)
    inputs = draw(runtime, np.random.default_rng(4))
    (expected,) = runtime.run(None, inputs)
    options = v1.OnnxOptions(batch_axis=False)
    client.models.upload("m", file, onnx=options, allow_port_change=True)
    result = client.evaluate("m", {name: x[None] for name, x in inputs.items()})
    np.testing.assert_allclose(result[0], expected, rtol=1e-4, atol=1e-4)
