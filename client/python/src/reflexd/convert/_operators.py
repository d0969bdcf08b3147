"""The ONNX operators that the server reads, as docs/onnx-operators.md lists them."""

_NAMES = """
Add Sub Mul Div Pow Mod Min Max Sum Mean Neg Abs Sign Reciprocal Sqrt Exp Log Erf Floor
Ceil Round Clip Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Relu
LeakyRelu PRelu ThresholdedRelu Elu Selu Celu Gelu Mish Swish Sigmoid HardSigmoid
HardSwish Softplus Softsign Shrink Softmax LogSoftmax Hardmax Dropout Equal Less
LessOrEqual Greater GreaterOrEqual And Or Xor Not Where IsNaN IsInf Cast CastLike Gemm
MatMul Einsum Attention ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1
ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp ArgMax ArgMin CumSum TopK
BatchNormalization LayerNormalization RMSNormalization InstanceNormalization
GroupNormalization LpNormalization Conv ConvTranspose MaxPool AveragePool GlobalMaxPool
GlobalAveragePool Resize Upsample DepthToSpace SpaceToDepth RNN GRU LSTM Constant
ConstantOfShape EyeLike Range Shape Size Identity Reshape Flatten Squeeze Unsqueeze
Transpose Slice Split Concat Expand Tile Pad Trilu Gather GatherElements GatherND
Scatter ScatterElements ScatterND OneHot NonZero If Loop Scan SequenceEmpty
SequenceConstruct SequenceInsert SequenceAt SequenceLength SplitToSequence
ConcatFromSequence QuantizeLinear DequantizeLinear DynamicQuantizeLinear MatMulInteger
ConvInteger QLinearMatMul QLinearConv
"""
SERVED_OPERATORS = frozenset(_NAMES.split())
