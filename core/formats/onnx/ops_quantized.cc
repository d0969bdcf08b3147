// Quantized operators: ONNX's own, and those that ONNX Runtime's quantizer
// writes. Each is computed in floats, and rounds where the file rounds.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "core/base/text.h"
#include "core/formats/onnx/call.h"
#include "core/graph/builder.h"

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
Quantization QuantizationAt(Program& p, Call& call, size_t scale,
                            int64_t axis = -1, int64_t rank = 1) {
  return {Broadcastable(p, call.Input(scale), axis, rank),
          Broadcastable(p, call.OptionalInput(scale + 1), axis, rank)};
}

// The node's input `index`, which its scale and its zero point follow.
Ref DequantizedInput(Program& p, Call& call, size_t index) {
  return Dequantized(p, call.Input(index), QuantizationAt(p, call, index + 1));
}

// `y` in the output's type, which is `fallback` unless a zero point shows it.
Ref Requantized(Program& p, Call& call, Ref y, size_t scale, Type fallback) {
  const Ref zero = call.OptionalInput(scale + 1);
  return Quantized(p, y, QuantizationAt(p, call, scale),
                   zero != nullptr ? zero->type : fallback);
}

Quantization OfLinearNode(Program& p, Call& call) {
  const Ref x = call.Input(0);
  const int64_t axis = call.Int("axis", 1);
  const int64_t block = call.Int("block_size", 0);
  if (block == 0) return QuantizationAt(p, call, 1, axis, x->rank());
  return {PerBlock(p, call.Input(1), x, axis, block),
          PerBlock(p, call.OptionalInput(2), x, axis, block)};
}

Ref DequantizeLinear(Program& p, Call& call) {
  call.Ignore({"output_dtype"});
  return Dequantized(p, call.Input(0), OfLinearNode(p, call));
}

Ref QuantizeLinear(Program& p, Call& call) {
  call.Ignore({"saturate", "precision"});
  const Ref zero = call.OptionalInput(2);
  const Type type = call.Int("output_dtype", 0) != 0
                        ? call.TypeNamed("output_dtype")
                    : zero != nullptr ? zero->type
                                      : Type::kUint8;
  return Quantized(p, call.Input(0), OfLinearNode(p, call), type);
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

Ref DynamicQuantizeLinear(Program& p, Call& call) {
  const Ref x = p.Cast(call.Input(0), Type::kFloat);
  const Quantization by = FittedTo(p, x);
  call.further_outputs = {by.scale, Saturated(p, by.zero, Type::kUint8)};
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

Ref PlusInput(Program& p, Call& call, Ref y, size_t index) {
  const Ref bias = call.OptionalInput(index);
  return bias != nullptr ? p.Add(y, p.Cast(bias, Type::kFloat)) : y;
}

// In a product, a list of numbers is for the rows of the left matrix.
Ref PerRow(Program& p, Ref given) { return Broadcastable(p, given, 0, 2); }

Ref MatMulInteger(Program& p, Call& call) {
  const Ref a = Centered(p, call.Input(0), PerRow(p, call.OptionalInput(2)));
  const Ref b =
      Centered(p, call.Input(1), Broadcastable(p, call.OptionalInput(3)));
  return AsInt32Sums(p, p.MatMul(a, b));
}

Ref MatMulIntegerToFloat(Program& p, Call& call) {
  const Ref a =
      Dequantized(p, call.Input(0),
                  {PerRow(p, call.Input(2)), PerRow(p, call.OptionalInput(4))});
  const Ref b = Dequantized(p, call.Input(1),
                            {Broadcastable(p, call.Input(3)),
                             Broadcastable(p, call.OptionalInput(5))});
  return PlusInput(p, call, p.MatMul(a, b), 6);
}

Ref DynamicQuantizeMatMul(Program& p, Call& call) {
  const Ref a = RoundedToFit(p, call.Input(0));
  return PlusInput(p, call, p.MatMul(a, DequantizedInput(p, call, 1)), 4);
}

Ref QLinearMatMul(Program& p, Call& call) {
  const Ref a = Dequantized(p, call.Input(0), QuantizationAt(p, call, 1, 0, 2));
  const Ref y = p.MatMul(a, DequantizedInput(p, call, 3));
  return Requantized(p, call, y, 6, call.Input(0)->type);
}

// Its bias is in steps of the sums, and without a scale its result is float.
Ref QGemm(Program& p, Call& call) {
  const Quantization of_a = QuantizationAt(p, call, 1);
  const int64_t columns = call.Int("transB", 0) != 0 ? 0 : 1;
  const Ref a = Centered(p, call.Input(0), of_a.zero);
  const Ref b = Centered(p, call.Input(3),
                         Broadcastable(p, call.OptionalInput(5), columns, 2));
  const Ref sums = PlusInput(
      p, call, call.LowerAs(p, "Gemm", {a, b}, {{"alpha", nullptr}}), 6);
  const Ref step = p.Mul(of_a.scale, Broadcastable(p, call.Input(4)));
  const Ref y = p.Mul(sums, p.Mul(step, call.Float("alpha", 1)));
  if (call.OptionalInput(7) == nullptr) return y;
  return Requantized(p, call, y, 7, call.Input(0)->type);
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

Ref MatMulNBits(Program& p, Call& call) {
  call.Ignore({"accuracy_level"});  // It allows a lower precision than float32.
  const Shape shape = {call.Int("N"), call.Int("K")};
  const int64_t bits = call.Int("bits", 4);
  const int64_t block = call.Int("block_size");
  if (CheckedSize(shape, kMaxParameterCount) == 0 || block < 1 ||
      (bits != 2 && bits != 4 && bits != 8) ||
      call.Int("weight_prepacked", 0) != 0) {
    Refuse(
        "it needs blocks of weights with 2, 4 or 8 bits, which are not "
        "prepacked for one device");
  }
  const Ref weights = Unpacked(p, call.Known(1), shape, bits);
  const Shape blocks = {shape[0], (shape[1] - 1) / block + 1};
  const auto spread = [&](Ref given) {
    return PerBlock(p, p.Reshape(given, blocks), weights, 1, block);
  };
  Ref zero = p.Scalar(1 << (bits - 1));
  if (call.OptionalInput(3) != nullptr) {
    zero = call.Known(3);
    zero = spread(zero->type == Type::kFloat ? zero
                                             : Unpacked(p, zero, blocks, bits));
  }
  const Ref real = Dequantized(p, weights, {spread(call.Known(2)), zero});
  return PlusInput(p, call, p.Dense(call.Input(0), real), 5);
}

Ref GatherBlockQuantized(Program& p, Call& call) {
  const Ref table = call.Known(0);
  if (call.Int("bits", 4) != 4 || BitsOf(table->type) != 4) {
    Refuse("its table must be of type int4 or uint4");
  }
  const int64_t axis = call.Int("quantize_axis", 1);
  const int64_t block = call.Int("block_size", 128);
  const Ref real =
      Dequantized(p, table,
                  {PerBlock(p, call.Input(2), table, axis, block),
                   PerBlock(p, call.OptionalInput(3), table, axis, block)});
  return p.Gather(real, call.Input(1),
                  Axis(call.Int("gather_axis", 0), table->rank()));
}

// ONNX Runtime's own image operators may have their channels last.
Ref ChannelsFirst(Program& p, Call& call, Ref x) {
  if (call.Int("channels_last", 0) == 0) return x;
  Ints axes = Iota(x->rank());
  const auto second = axes.begin() + Axis(1, x->rank());
  std::rotate(second, axes.end() - 1, axes.end());
  return p.Transpose(x, axes);
}

Ref ChannelsAsGiven(Program& p, Call& call, Ref y) {
  if (call.Int("channels_last", 0) == 0) return y;
  Ints axes = Iota(y->rank());
  const auto channels = axes.begin() + Axis(1, y->rank());
  std::rotate(channels, channels + 1, axes.end());
  return p.Transpose(y, axes);
}

Ref CenteredFilters(Program& p, Call& call, size_t index, size_t zero_index) {
  const Ref filters = call.Known(index);
  const Ref zero =
      call.OptionalInput(zero_index) ? call.Known(zero_index) : nullptr;
  return Centered(p, filters, Broadcastable(p, zero, 0, filters->rank()));
}

Ref ConvInteger(Program& p, Call& call) {
  const Ref x =
      Centered(p, call.Input(0), Broadcastable(p, call.OptionalInput(2)));
  return AsInt32Sums(
      p, call.LowerAs(p, "Conv", {x, CenteredFilters(p, call, 1, 3)}));
}

Ref QLinearConv(Program& p, Call& call) {
  const Quantization of_x = QuantizationAt(p, call, 1);
  const Ref x = ChannelsFirst(p, call, Centered(p, call.Input(0), of_x.zero));
  const Ref sums = call.LowerAs(
      p, "Conv", {x, CenteredFilters(p, call, 3, 5), call.OptionalInput(8)});
  const Ref step =
      p.Mul(of_x.scale, Broadcastable(p, call.Input(4), 1, x->rank()));
  return Requantized(p, call, ChannelsAsGiven(p, call, p.Mul(sums, step)), 6,
                     call.Input(0)->type);
}

// The operator of floats that a node named QLinear<operator> stands for.
std::string FloatOperator(const Call& call) {
  return std::string(
      absl::StripPrefix(call.op(), absl::StrCat(kContrib, "QLinear")));
}

Ref QLinearUnary(Program& p, Call& call) {
  const Ref x = ChannelsFirst(p, call, DequantizedInput(p, call, 0));
  const Ref y = call.LowerAs(p, FloatOperator(call), {x});
  return Requantized(p, call, ChannelsAsGiven(p, call, y), 3,
                     call.Input(0)->type);
}

Ref QLinearBinary(Program& p, Call& call) {
  const Ref y = call.LowerAs(
      p, FloatOperator(call),
      {DequantizedInput(p, call, 0), DequantizedInput(p, call, 3)});
  return Requantized(p, call, y, 6, call.Input(0)->type);
}

// Before opset 13, a softmax was over all axes from `axis` on.
Ref QLinearSoftmax(Program& p, Call& call) {
  const Ref x = DequantizedInput(p, call, 0);
  const int64_t axis = Axis(call.Int("axis", -1), x->rank());
  const int64_t end = call.Int("opset") < 13 ? x->rank() : axis + 1;
  const Ref lines =
      p.Reshape(x, {Product(x->shape, 0, axis), Product(x->shape, axis, end),
                    Product(x->shape, end, x->rank())});
  const Ref y = p.Reshape(p.Softmax("softmax", lines, 1), x->shape);
  return Requantized(p, call, y, 3, call.Input(0)->type);
}

Ref QLinearConcat(Program& p, Call& call) {
  Refs parts;
  for (size_t i = 2; i < call.input_count(); i += 3) {
    parts.push_back(DequantizedInput(p, call, i));
  }
  return Requantized(p, call, call.LowerAs(p, "Concat", parts), 0,
                     call.Input(2)->type);
}

Ref QLinearWhere(Program& p, Call& call) {
  const Ref yes = DequantizedInput(p, call, 1);
  const Ref y = p.Select(call.Input(0), yes, DequantizedInput(p, call, 4));
  return Requantized(p, call, y, 7, call.Input(1)->type);
}

// Its weights are transposed, with scales for each direction and perhaps each
// gate row. ONNX Runtime also rounds h in its product, by at most 1/255. Here h
// stays as it is, so that the step is one LSTM layer.
Ref DynamicQuantizeLstm(Program& p, Call& call) {
  const auto weights = [&](size_t index, size_t scale) {
    const Ref integers = p.SwapLastAxes(call.Known(index));
    const int64_t directions = std::max<int64_t>(integers->shape[0], 1);
    const auto per_row = [&](Ref given) {
      return p.Reshape(p.Cast(given, Type::kFloat),
                       {directions, given->size() / directions, 1});
    };
    return Dequantized(
        p, integers,
        {per_row(call.Known(scale)), per_row(call.Known(scale + 1))});
  };
  Refs inputs = {RoundedToFit(p, call.Input(0)), weights(1, 8), weights(2, 10)};
  while (inputs.size() < 8) inputs.push_back(call.OptionalInput(inputs.size()));
  return call.LowerAs(p, "LSTM", inputs);
}

Ref QAttention(Program& p, Call& call) {
  const auto real = [&](size_t index) {
    return Dequantized(p, call.Input(index),
                       {Broadcastable(p, call.Input(index + 3)),
                        Broadcastable(p, call.OptionalInput(index + 6))});
  };
  return call.LowerAs(p, absl::StrCat(kContrib, "Attention"),
                      {real(0), real(1), call.Input(2), call.OptionalInput(5)});
}

// Inputs 2 to 6 are quantized, with their scales from 8 and zeros from 13 on.
Ref QEmbedLayerNormalization(Program& p, Call& call) {
  Refs inputs;
  for (size_t i = 0; i < 8; ++i) {
    inputs.push_back(call.OptionalInput(i));
    if (i < 2 || i > 6 || inputs[i] == nullptr) continue;
    inputs[i] = Dequantized(p, inputs[i],
                            {Broadcastable(p, call.Input(i + 6)),
                             Broadcastable(p, call.OptionalInput(i + 11))});
  }
  return call.LowerAs(p, absl::StrCat(kContrib, "EmbedLayerNormalization"),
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
