// Quantized operators: ONNX's own, and those that ONNX Runtime's quantizer
// writes. Each is computed in floats, and rounds where the file rounds.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "core/base/text.h"
#include "core/graph/builder.h"
#include "core/onnx/trace/node_reader.h"

namespace reflexd::onnx_import {
namespace {

// How integers stand for real numbers: (integer - zero) * scale. Both are
// floats that broadcast against the integers.
struct Quantization {
  Ref scale = nullptr;
  Ref zero = nullptr;
};

// A scale or a zero point as floats. One number is for all, a list runs along
// `axis` of `rank` axes, and anything else broadcasts as it is. Null is zero.
Ref Broadcastable(Program& p, Ref given, int64_t axis = -1, int64_t rank = 1) {
  if (given == nullptr) return p.Scalar(0);
  given = p.Cast(given, Type::kFloat);
  if (given->size() == 1) return p.Reshape(given, {});
  if (given->rank() > 1) return given;
  Shape shape(rank - Axis(axis, rank), 1);
  shape[0] = given->size();
  return p.Reshape(given, shape);
}

// The same where each number is for `block` entries of `axis` of `x`.
Ref PerBlock(Program& p, Ref given, Ref x, int64_t axis, int64_t block) {
  if (given == nullptr) return p.Scalar(0);
  axis = Axis(axis, x->rank());
  Shape blocks = x->shape;
  if (block > 0) blocks[axis] = (blocks[axis] - 1) / block + 1;
  if (block < 1 || given->shape != blocks) {
    Refuse("scales or zero points of %s do not fit blocks of %d in shape %s",
           ShapeText(given->shape), block, ShapeText(x->shape));
  }
  return p.Gather(
      p.Cast(given, Type::kFloat),
      p.Integers({x->shape[axis]}, [&](int64_t i) { return i / block; }), axis);
}

Ref Centered(Program& p, Ref integers, Ref zero) {
  const Ref x = p.Cast(integers, Type::kFloat);
  const bool symmetric =
      zero->constant() &&
      std::ranges::count(zero->values->floats, 0) == zero->size();
  return symmetric ? x : p.Sub(x, zero);
}

Ref Dequantized(Program& p, Ref integers, const Quantization& by) {
  return p.Mul(Centered(p, integers, by.zero), by.scale);
}

// `x` is whole already.
Ref Saturated(Program& p, Ref x, Type type) {
  if (type == Type::kFloat || type == Type::kBool || BitsOf(type) > 16) {
    Refuse("it can quantize only to integers of up to 16 bits");
  }
  const Interval range = RangeOf(type);
  x = p.Binary("minimum", p.Binary("maximum", x, range.lowest), range.highest);
  return p.Make({Op::kCast, type, x->shape, {x}});
}

Ref Quantized(Program& p, Ref x, const Quantization& by, Type type) {
  const Ref steps = p.Unary("round", p.Div(p.Cast(x, Type::kFloat), by.scale));
  return Saturated(p, p.Add(steps, by.zero), type);
}

// From the node's input `scale`, and the zero point that follows it.
Quantization QuantizationAt(Program& p, NodeReader& node, size_t scale,
                            int64_t axis = -1, int64_t rank = 1) {
  return {Broadcastable(p, node.Input(scale), axis, rank),
          Broadcastable(p, node.OptionalInput(scale + 1), axis, rank)};
}

// The node's input `index`, which its scale and its zero point follow.
Ref DequantizedInput(Program& p, NodeReader& node, size_t index) {
  return Dequantized(p, node.Input(index), QuantizationAt(p, node, index + 1));
}

// `y` in the output's type, which is `fallback` unless a zero point shows it.
Ref Requantized(Program& p, NodeReader& node, Ref y, size_t scale,
                Type fallback) {
  const Ref zero = node.OptionalInput(scale + 1);
  return Quantized(p, y, QuantizationAt(p, node, scale),
                   zero != nullptr ? zero->type : fallback);
}

Quantization OfLinearNode(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  const int64_t axis = node.Int("axis", 1);
  const int64_t block = node.Int("block_size", 0);
  if (block == 0) return QuantizationAt(p, node, 1, axis, x->rank());
  return {PerBlock(p, node.Input(1), x, axis, block),
          PerBlock(p, node.OptionalInput(2), x, axis, block)};
}

Ref DequantizeLinear(Program& p, NodeReader& node) {
  node.Ignore({"output_dtype"});
  return Dequantized(p, node.Input(0), OfLinearNode(p, node));
}

Ref QuantizeLinear(Program& p, NodeReader& node) {
  node.Ignore({"saturate", "precision"});
  const Ref zero = node.OptionalInput(2);
  const Type type = node.Int("output_dtype", 0) != 0
                        ? node.TypeNamed("output_dtype")
                    : zero != nullptr ? zero->type
                                      : Type::kUint8;
  return Quantized(p, node.Input(0), OfLinearNode(p, node), type);
}

// Spreads uint8 over the values of `x` and zero.
Quantization FittedTo(Program& p, Ref x) {
  const Ints all = Iota(x->rank());
  const auto end = [&](const char* method, const char* with_zero) {
    return p.Binary(with_zero, p.Reshape(p.Reduce(method, x, all), {}), 0.0);
  };
  const Ref lowest = end("min", "minimum");
  const Ref span = p.Sub(end("max", "maximum"), lowest);
  const Ref scale =
      p.Select(p.Binary("equal", span, 0.0), p.Scalar(1), p.Div(span, 255.0));
  const Ref zero = p.Unary("round", p.Div(p.Unary("negate", lowest), scale));
  return {scale, p.Cast(Saturated(p, zero, Type::kUint8), Type::kFloat)};
}

Ref DynamicQuantizeLinear(Program& p, NodeReader& node) {
  const Ref x = p.Cast(node.Input(0), Type::kFloat);
  const Quantization by = FittedTo(p, x);
  node.further_outputs = {by.scale, Saturated(p, by.zero, Type::kUint8)};
  return Quantized(p, x, by, Type::kUint8);
}

// `x` rounded as DynamicQuantizeLinear rounds it.
Ref RoundedToFit(Program& p, Ref x) {
  x = p.Cast(x, Type::kFloat);
  const Quantization by = FittedTo(p, x);
  return Dequantized(p, Quantized(p, x, by, Type::kUint8), by);
}

Ref AsInt32Sums(Program& p, Ref sums) {
  return p.Make({Op::kCast, Type::kInt32, sums->shape, {sums}, kQuantizedSum});
}

Ref PlusInput(Program& p, NodeReader& node, Ref y, size_t index) {
  const Ref bias = node.OptionalInput(index);
  return bias != nullptr ? p.Add(y, p.Cast(bias, Type::kFloat)) : y;
}

// In a product, a list of numbers is for the rows of the left matrix.
Ref PerRow(Program& p, Ref given) { return Broadcastable(p, given, 0, 2); }

Ref MatMulInteger(Program& p, NodeReader& node) {
  const Ref a = Centered(p, node.Input(0), PerRow(p, node.OptionalInput(2)));
  const Ref b =
      Centered(p, node.Input(1), Broadcastable(p, node.OptionalInput(3)));
  return AsInt32Sums(p, p.MatMul(a, b));
}

Ref MatMulIntegerToFloat(Program& p, NodeReader& node) {
  const Ref a =
      Dequantized(p, node.Input(0),
                  {PerRow(p, node.Input(2)), PerRow(p, node.OptionalInput(4))});
  const Ref b = Dequantized(p, node.Input(1),
                            {Broadcastable(p, node.Input(3)),
                             Broadcastable(p, node.OptionalInput(5))});
  return PlusInput(p, node, p.MatMul(a, b), 6);
}

Ref DynamicQuantizeMatMul(Program& p, NodeReader& node) {
  const Ref a = RoundedToFit(p, node.Input(0));
  return PlusInput(p, node, p.MatMul(a, DequantizedInput(p, node, 1)), 4);
}

Ref QLinearMatMul(Program& p, NodeReader& node) {
  const Ref a = Dequantized(p, node.Input(0), QuantizationAt(p, node, 1, 0, 2));
  const Ref y = p.MatMul(a, DequantizedInput(p, node, 3));
  return Requantized(p, node, y, 6, node.Input(0)->type);
}

// Its bias is in steps of the sums, and without a scale its result is float.
Ref QGemm(Program& p, NodeReader& node) {
  const Quantization of_a = QuantizationAt(p, node, 1);
  const int64_t columns = node.Int("transB", 0) != 0 ? 0 : 1;
  const Ref a = Centered(p, node.Input(0), of_a.zero);
  const Ref b = Centered(p, node.Input(3),
                         Broadcastable(p, node.OptionalInput(5), columns, 2));
  const Ref sums = PlusInput(
      p, node, node.LowerAs(p, "Gemm", {a, b}, {{"alpha", nullptr}}), 6);
  const Ref step = p.Mul(of_a.scale, Broadcastable(p, node.Input(4)));
  const Ref y = p.Mul(sums, p.Mul(step, node.Float("alpha", 1)));
  if (node.OptionalInput(7) == nullptr) return y;
  return Requantized(p, node, y, 7, node.Input(0)->type);
}

// The numbers of `bits` bits in the bytes of each row, low bits first.
Ref Unpacked(Program& p, Ref bytes, const Shape& shape, int64_t bits) {
  const int64_t rows = shape[0];
  const int64_t columns = shape[1];
  const int64_t row_bytes = bytes->size() / rows;
  if (bytes->type != Type::kUint8 || row_bytes * rows != bytes->size() ||
      row_bytes * 8 < columns * bits) {
    Refuse("shape %s is not the bytes of %s numbers of %d bits",
           ShapeText(bytes->shape), ShapeText(shape), bits);
  }
  return p.Floats(shape, [&](int64_t i) {
    const int64_t bit = i % columns * bits;
    const int64_t byte = bytes->values->ints[i / columns * row_bytes + bit / 8];
    return static_cast<float>((byte >> bit % 8) % (1 << bits));
  });
}

Ref MatMulNBits(Program& p, NodeReader& node) {
  node.Ignore({"accuracy_level"});  // It allows a lower precision than float32.
  const Shape shape = {node.Int("N"), node.Int("K")};
  const int64_t bits = node.Int("bits", 4);
  const int64_t block = node.Int("block_size");
  if (CheckedSize(shape, kMaxParameterCount) == 0 || block < 1 ||
      (bits != 2 && bits != 4 && bits != 8) ||
      node.Int("weight_prepacked", 0) != 0) {
    Refuse(
        "it needs blocks of weights with 2, 4 or 8 bits, which are not "
        "prepacked for one device");
  }
  const Ref weights = Unpacked(p, node.Known(1), shape, bits);
  const Shape blocks = {shape[0], (shape[1] - 1) / block + 1};
  const auto spread = [&](Ref given) {
    return PerBlock(p, p.Reshape(given, blocks), weights, 1, block);
  };
  Ref zero = p.Scalar(1 << (bits - 1));
  if (node.OptionalInput(3) != nullptr) {
    zero = node.Known(3);
    zero = spread(zero->type == Type::kFloat ? zero
                                             : Unpacked(p, zero, blocks, bits));
  }
  const Ref real = Dequantized(p, weights, {spread(node.Known(2)), zero});
  return PlusInput(p, node, p.Dense(node.Input(0), real), 5);
}

Ref GatherBlockQuantized(Program& p, NodeReader& node) {
  const Ref table = node.Known(0);
  if (node.Int("bits", 4) != 4 || BitsOf(table->type) != 4) {
    Refuse("its table must be of type int4 or uint4");
  }
  const int64_t axis = node.Int("quantize_axis", 1);
  const int64_t block = node.Int("block_size", 128);
  const Ref real =
      Dequantized(p, table,
                  {PerBlock(p, node.Input(2), table, axis, block),
                   PerBlock(p, node.OptionalInput(3), table, axis, block)});
  return p.Gather(real, node.Input(1),
                  Axis(node.Int("gather_axis", 0), table->rank()));
}

// ONNX Runtime's own image operators may have their channels last.
Ref ChannelsFirst(Program& p, NodeReader& node, Ref x) {
  if (node.Int("channels_last", 0) == 0) return x;
  Ints axes = Iota(x->rank());
  const auto second = axes.begin() + Axis(1, x->rank());
  std::rotate(second, axes.end() - 1, axes.end());
  return p.Transpose(x, axes);
}

Ref ChannelsAsGiven(Program& p, NodeReader& node, Ref y) {
  if (node.Int("channels_last", 0) == 0) return y;
  Ints axes = Iota(y->rank());
  const auto channels = axes.begin() + Axis(1, y->rank());
  std::rotate(channels, channels + 1, axes.end());
  return p.Transpose(y, axes);
}

Ref CenteredFilters(Program& p, NodeReader& node, size_t index,
                    size_t zero_index) {
  const Ref filters = node.Known(index);
  const Ref zero =
      node.OptionalInput(zero_index) ? node.Known(zero_index) : nullptr;
  return Centered(p, filters, Broadcastable(p, zero, 0, filters->rank()));
}

Ref ConvInteger(Program& p, NodeReader& node) {
  const Ref x =
      Centered(p, node.Input(0), Broadcastable(p, node.OptionalInput(2)));
  return AsInt32Sums(
      p, node.LowerAs(p, "Conv", {x, CenteredFilters(p, node, 1, 3)}));
}

Ref QLinearConv(Program& p, NodeReader& node) {
  const Quantization of_x = QuantizationAt(p, node, 1);
  const Ref x = ChannelsFirst(p, node, Centered(p, node.Input(0), of_x.zero));
  const Ref sums = node.LowerAs(
      p, "Conv", {x, CenteredFilters(p, node, 3, 5), node.OptionalInput(8)});
  const Ref step =
      p.Mul(of_x.scale, Broadcastable(p, node.Input(4), 1, x->rank()));
  return Requantized(p, node, ChannelsAsGiven(p, node, p.Mul(sums, step)), 6,
                     node.Input(0)->type);
}

// The operator of floats that a node named QLinear<operator> stands for.
std::string FloatOperator(const NodeReader& node) {
  return std::string(
      absl::StripPrefix(node.op(), absl::StrCat(kContrib, "QLinear")));
}

Ref QLinearUnary(Program& p, NodeReader& node) {
  const Ref x = ChannelsFirst(p, node, DequantizedInput(p, node, 0));
  const Ref y = node.LowerAs(p, FloatOperator(node), {x});
  return Requantized(p, node, ChannelsAsGiven(p, node, y), 3,
                     node.Input(0)->type);
}

Ref QLinearBinary(Program& p, NodeReader& node) {
  const Ref y = node.LowerAs(
      p, FloatOperator(node),
      {DequantizedInput(p, node, 0), DequantizedInput(p, node, 3)});
  return Requantized(p, node, y, 6, node.Input(0)->type);
}

// Before opset 13, a softmax was over all axes from `axis` on.
Ref QLinearSoftmax(Program& p, NodeReader& node) {
  const Ref x = DequantizedInput(p, node, 0);
  const int64_t axis = Axis(node.Int("axis", -1), x->rank());
  const int64_t end = node.Int("opset") < 13 ? x->rank() : axis + 1;
  const Ref lines =
      p.Reshape(x, {Product(x->shape, 0, axis), Product(x->shape, axis, end),
                    Product(x->shape, end, x->rank())});
  const Ref y = p.Reshape(p.Softmax("softmax", lines, 1), x->shape);
  return Requantized(p, node, y, 3, node.Input(0)->type);
}

Ref QLinearConcat(Program& p, NodeReader& node) {
  Refs parts;
  for (size_t i = 2; i < node.input_count(); i += 3) {
    parts.push_back(DequantizedInput(p, node, i));
  }
  return Requantized(p, node, node.LowerAs(p, "Concat", parts), 0,
                     node.Input(2)->type);
}

Ref QLinearWhere(Program& p, NodeReader& node) {
  const Ref yes = DequantizedInput(p, node, 1);
  const Ref y = p.Select(node.Input(0), yes, DequantizedInput(p, node, 4));
  return Requantized(p, node, y, 7, node.Input(1)->type);
}

// Its weights are transposed, with scales for each direction and perhaps each
// gate row. ONNX Runtime also rounds h in its product, by at most 1/255. Here h
// stays as it is, so that the step is one LSTM layer.
Ref DynamicQuantizeLstm(Program& p, NodeReader& node) {
  const auto weights = [&](size_t index, size_t scale) {
    const Ref integers = p.SwapLastAxes(node.Known(index));
    const int64_t directions = std::max<int64_t>(integers->shape[0], 1);
    const auto per_row = [&](Ref given) {
      return p.Reshape(p.Cast(given, Type::kFloat),
                       {directions, given->size() / directions, 1});
    };
    return Dequantized(
        p, integers,
        {per_row(node.Known(scale)), per_row(node.Known(scale + 1))});
  };
  Refs inputs = {RoundedToFit(p, node.Input(0)), weights(1, 8), weights(2, 10)};
  while (inputs.size() < 8) inputs.push_back(node.OptionalInput(inputs.size()));
  return node.LowerAs(p, "LSTM", inputs);
}

Ref QAttention(Program& p, NodeReader& node) {
  const auto real = [&](size_t index) {
    return Dequantized(p, node.Input(index),
                       {Broadcastable(p, node.Input(index + 3)),
                        Broadcastable(p, node.OptionalInput(index + 6))});
  };
  return node.LowerAs(p, absl::StrCat(kContrib, "Attention"),
                      {real(0), real(1), node.Input(2), node.OptionalInput(5)});
}

// Inputs 2 to 6 are quantized, with their scales from 8 and zeros from 13 on.
Ref QEmbedLayerNormalization(Program& p, NodeReader& node) {
  Refs inputs;
  for (size_t i = 0; i < 8; ++i) {
    inputs.push_back(node.OptionalInput(i));
    if (i < 2 || i > 6 || inputs[i] == nullptr) continue;
    inputs[i] = Dequantized(p, inputs[i],
                            {Broadcastable(p, node.Input(i + 6)),
                             Broadcastable(p, node.OptionalInput(i + 11))});
  }
  return node.LowerAs(p, absl::StrCat(kContrib, "EmbedLayerNormalization"),
                      inputs);
}

}  // namespace

void AddQuantizedOperators(Operators& operators) {
  operators.insert({{"ConvInteger", ConvInteger},
                    {"DequantizeLinear", DequantizeLinear},
                    {"DynamicQuantizeLinear", DynamicQuantizeLinear},
                    {"MatMulInteger", MatMulInteger},
                    {"QLinearConv", QLinearConv},
                    {"QLinearMatMul", QLinearMatMul},
                    {"QuantizeLinear", QuantizeLinear}});
  const std::pair<const char*, Lowering> contributed[] = {
      {"DequantizeLinear", DequantizeLinear},
      {"DynamicQuantizeLSTM", DynamicQuantizeLstm},
      {"DynamicQuantizeMatMul", DynamicQuantizeMatMul},
      {"GatherBlockQuantized", GatherBlockQuantized},
      {"MatMulIntegerToFloat", MatMulIntegerToFloat},
      {"MatMulNBits", MatMulNBits},
      {"QAttention", QAttention},
      {"QEmbedLayerNormalization", QEmbedLayerNormalization},
      {"QGemm", QGemm},
      {"QLinearAdd", QLinearBinary},
      {"QLinearAveragePool", QLinearUnary},
      {"QLinearConcat", QLinearConcat},
      {"QLinearConv", QLinearConv},
      {"QLinearGlobalAveragePool", QLinearUnary},
      {"QLinearLeakyRelu", QLinearUnary},
      {"QLinearMul", QLinearBinary},
      {"QLinearSigmoid", QLinearUnary},
      {"QLinearSoftmax", QLinearSoftmax},
      {"QLinearWhere", QLinearWhere},
      {"QuantizeLinear", QuantizeLinear}};
  for (const auto& [name, lowering] : contributed) {
    operators[absl::StrCat(kContrib, name)] = lowering;
  }
}

}  // namespace reflexd::onnx_import
