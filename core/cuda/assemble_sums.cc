// The assembler's products and reductions.

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <utility>

#include "core/cuda/assembler.h"

namespace reflexd::cuda {
namespace {

using Floats = absl::Span<const float>;
using Method = ops::Reduce::Method;

// Tensor cores want lines of 16-bit numbers in multiples of 16 bytes.
constexpr int kNarrowAlignment = 8;
// A shorter share of a sum does not pay for its shuffle.
constexpr int kLeastTermsPerThread = 8;
// A longer share is cut into stages, for more threads and less rounding.
constexpr int kMostTermsPerThread = 128;

// How many threads share a line of `terms` neighbouring values.
int SplitOf(int64_t terms) {
  return static_cast<int>(std::bit_floor(static_cast<uint64_t>(
      std::clamp<int64_t>(terms / kLeastTermsPerThread, 1, kWarpSize))));
}

// The largest input for which no sum of this layer can overflow.
float SafeInputLimit(Floats weights, Floats bias, int depth) {
  constexpr double kRoom = FLT_MAX / 2;
  double limit = kRoom;
  for (size_t unit = 0; unit < weights.size() / depth; ++unit) {
    double gain = 0;
    for (const float w : weights.subspan(unit * depth, depth)) {
      gain += std::abs(w);
    }
    const double room = kRoom - (bias.empty() ? 0 : std::abs(bias[unit]) / 2);
    if (!std::isfinite(gain + room)) return 0;
    if (gain * limit > room) limit = room / gain;
  }
  return static_cast<float>(limit);
}

}  // namespace

void Assembler::Emit(const ops::Dense& op, Operands in, Operands out) {
  Instruction dense{.code = Code::kDense,
                    .items = out[0].stride,
                    .lines = Int(op.lines),
                    .depth = Int(op.depth),
                    .width = Int(op.width),
                    .f = op.f,
                    .out = {out[0]}};
  std::ranges::copy(in, dense.in);
  if (!fused()) return LibraryDense(dense);
  dense.split = SplitOf(dense.depth);
  while (dense.split > 1 &&
         dense.items > program_.target.threads / dense.split) {
    dense.split /= 2;
  }
  dense.in[1] =
      Packed(in[1], Constant::Layout::kInterleaved, dense.width, dense.split);
  Append(dense);
}

void Assembler::LibraryDense(Instruction product) {
  product.code = Code::kMatMul;
  product.site = Site::kLibrary;
  product.product = {.transpose_b = true,
                     .type = TypeOf(program_.target.precision)};
  Nonlinearity rest = std::exchange(product.f, {});
  const Operand x = product.in[0];
  if (product.product.type != DataType::kFloat) {
    const int padded = (product.depth + kNarrowAlignment - 1) /
                       kNarrowAlignment * kNarrowAlignment;
    product.in[0] = Narrow(x, product.depth, padded, product.product.type);
    product.in[1] = Packed(product.in[1], Constant::Layout::kNarrow,
                           product.width, kNarrowAlignment);
    product.depth = padded;
  } else if (rest.function == Function::kRelu && serving() &&
             !IsLarge(x.stride)) {
    // The epilogue is max(x, 0), which may turn NaN into 0. So the step flags
    // the rows whose input could have made one.
    const auto values = [&](const Operand& constant) {
      return constant.home == Home::kConstant
                 ? program_.constants[constant.offset].values
                 : Floats();
    };
    const float limit = SafeInputLimit(values(product.in[1]),
                                       values(product.in[2]), product.depth);
    if (limit > 0) {
      std::swap(product.f, rest);
      RequireWithin(x, limit);
    }
  }
  if (rest.function == Function::kIdentity) return Append(product);
  const Operand y = std::exchange(product.out[0], NewValue(product.items));
  Append(product);
  Append({.code = Code::kFinish,
          .items = product.items,
          .f = rest,
          .out = {y},
          .in = {product.out[0]}});
}

Operand Assembler::Narrow(const Operand& x, int depth, int width,
                          DataType type) {
  const int items = Int(int64_t{x.stride} / depth * width);
  const Operand y = NewValue(items / 2);
  Append({.code = type == DataType::kHalf ? Code::kToHalf : Code::kToBfloat16,
          .items = items,
          .depth = depth,
          .width = width,
          .out = {y},
          .in = {x}});
  return y;
}

void Assembler::Emit(const ops::DenseWeightGradient& op, Operands in,
                     Operands out) {
  Append({.code = Code::kMatMul,
          .site = Site::kLibrary,
          .accumulates = true,
          .lines = Int(op.of.width),
          .depth = Int(op.of.lines),
          .width = Int(op.of.depth),
          .out = {out[0]},
          .in = {in[1], in[0]},
          .product = {.transpose_a = true}});
}

void Assembler::Emit(const ops::MatMul& op, Operands in, Operands out) {
  Instruction product{.code = Code::kMatMul,
                      .site = fused() ? Site::kTile : Site::kLibrary,
                      .items = out[0].stride,
                      .count = Int(op.count),
                      .lines = Int(op.m),
                      .depth = Int(op.k),
                      .width = Int(op.n),
                      .out = {out[0]},
                      .in = {in[0], in[1]},
                      .product = {op.transpose_a, op.transpose_b}};
  // cuBLASLt has one stride from each matrix to the next, across the rows too.
  for (const int i : {0, 1}) {
    if (!fused() && op.count > 1 && in[i].stride == 0) {
      product.in[i] = Batched(in[i], op.count * op.k * (i == 0 ? op.m : op.n));
    }
  }
  Append(product);
}

void Assembler::AddAttention(const AttentionShape& shape, Operands in,
                             const Operand& y) {
  Instruction attention{.code = Code::kAttention,
                        .site = Site::kLibrary,
                        .count = shape.heads,
                        .lines = shape.queries,
                        .depth = shape.keys,
                        .width = shape.width,
                        .scalar = shape.scale,
                        .out = {NewValue(y.stride / 2)}};
  // The kernel may take a score that overflowed for a masked one, and hide it.
  const float limit = std::sqrt(FLT_MAX / 4 / static_cast<float>(shape.width) /
                                std::max(std::abs(shape.scale), 1.0F));
  for (const int i : {0, 1, 2}) {
    if (serving()) RequireWithin(in[i], limit);
    attention.in[i] =
        Narrow(in[i], shape.width, shape.width, DataType::kBfloat16);
  }
  Append(attention);
  Append({.code = Code::kFromBfloat16,
          .items = y.stride,
          .out = {y},
          .in = {attention.out[0]}});
}

void Assembler::Reduction(Instruction op) {
  // Across a wide result, neighbouring threads already read neighbours.
  op.split = op.width >= kWarpSize ? 1 : SplitOf(op.depth);
  op.chunk = op.split * kMostTermsPerThread;
  op.count = (op.depth + op.chunk - 1) / op.chunk;
  op.items = op.lines * op.count * op.width;
  if (op.count == 1) return Append(op, op.depth);

  Instruction part = op;
  part.accumulates = false;
  if (op.code == Code::kSum) part.scalar = 1;
  op.in[0] = part.out[0] = NewValue(part.items);
  if (op.out[1].given()) op.in[1] = part.out[1] = NewValue(part.items);
  Append(part, part.chunk);
  op.depth = part.count;
  Reduction(op);
}

void Assembler::Emit(const ops::Reduce& op, Operands in, Operands out) {
  using enum ops::Reduce::Method;
  Instruction reduce{.code = op.method <= kMean ? Code::kSum : Code::kExtreme,
                     .lines = Int(op.outer),
                     .depth = Int(op.length),
                     .width = Int(op.inner),
                     .scalar = 1,
                     .in = {in[0]}};
  if (op.method == kMean) reduce.scalar = static_cast<float>(op.length);
  if (op.method == kMin || op.method == kArgMin) reduce.scalar = -1;
  reduce.out[op.method >= kArgMax ? 1 : 0] = out[0];
  Reduction(reduce);
}

void Assembler::Emit(const ops::SumRows& op, Operands in, Operands out) {
  Reduction({.code = Code::kSum,
             .accumulates = true,
             .depth = Int(op.lines),
             .width = Int(op.width),
             .scalar = 1,
             .out = {out[0]},
             .in = {in[0]}});
}

// Lines that are too long for one warp each are normalized in several passes,
// each over the whole grid. An operand is whole, one number for each line, or a
// single number.
class Assembler::WideLines {
 public:
  WideLines(Assembler& assembler, int64_t lines, int64_t width)
      : assembler_(assembler), lines_(lines), width_(width) {}

  Operand Reduce(Method method, const Operand& x) {
    const Operand y = assembler_.NewValue(lines_);
    assembler_.Emit(ops::Reduce{method, lines_, width_}, {x}, {y});
    return y;
  }

  Operand Number(float value) {
    const Operand y = assembler_.NewValue(1);
    assembler_.Fill(y, value);
    return y;
  }

  // The result is like the first argument. Shared ones run along the line.
  Operand Apply(Function f, Operands in, Operand y = {}) {
    const bool whole = in[0].stride > lines_;
    ops::Map map{{f}, {lines_, whole ? width_ : 1}};
    for (const Operand& x : in) {
      map.strides.push_back(x.stride == 0        ? Shape{0, 1}
                            : x.stride > lines_  ? Shape{width_, 1}
                            : x.stride == lines_ ? Shape{1, 0}
                                                 : Shape{0, 0});
    }
    if (!y.given()) y = assembler_.NewValue(in[0].stride);
    assembler_.Emit(map, in, {y});
    return y;
  }

 private:
  Assembler& assembler_;
  const int64_t lines_;
  const int64_t width_;
};

void Assembler::Emit(const ops::Softmax& op, Operands in, Operands out) {
  if (!IsLarge(op.width)) {
    return Append({.code = Code::kSoftmax,
                   .items = Int(op.lines),
                   .split = SplitOf(op.width * 2),
                   .width = Int(op.width),
                   .out = {out[0]},
                   .in = {in[0]},
                   .empty_is_zero = op.empty_is_zero},
                  op.width);
  }
  using enum Function;
  WideLines lines(*this, op.lines, op.width);
  // Neither floor changes a line that has a finite value.
  const auto at_least = [&](const Operand& x, float floor) {
    return op.empty_is_zero ? lines.Apply(kMaximum, {x, lines.Number(floor)})
                            : x;
  };
  const Operand largest = at_least(lines.Reduce(Method::kMax, in[0]), -FLT_MAX);
  const Operand powers =
      lines.Apply(kExp, {lines.Apply(kSubtract, {in[0], largest})});
  lines.Apply(kDivide,
              {powers, at_least(lines.Reduce(Method::kSum, powers), 0.5F)},
              out[0]);
}

void Assembler::Emit(const ops::LayerNorm& op, Operands in, Operands out) {
  if (!IsLarge(op.width)) {
    return Append({.code = Code::kLayerNorm,
                   .items = Int(op.lines),
                   .split = SplitOf(op.width * 2),
                   .width = Int(op.width),
                   .scalar = op.epsilon,
                   .out = {out[0]},
                   .in = {in[0], in[1], in[2]}},
                  op.width);
  }
  using enum Function;
  WideLines lines(*this, op.lines, op.width);
  const auto centre = [&](const Operand& x) {
    return lines.Apply(kSubtract, {x, lines.Reduce(Method::kMean, x)});
  };
  // The second pass takes out the rounding error of a large mean.
  const Operand x = centre(centre(in[0]));
  Operand variance =
      lines.Reduce(Method::kMean, lines.Apply(kMultiply, {x, x}));
  // Makes NaN of an overflow, which would otherwise pass for a line of zeros.
  variance = lines.Apply(kMultiplyAdd, {variance, lines.Number(0), variance});
  const Operand deviation = lines.Apply(
      kSqrt, {lines.Apply(kAdd, {variance, lines.Number(op.epsilon)})});
  lines.Apply(kMultiplyAdd,
              {lines.Apply(kDivide, {x, deviation}), in[1], in[2]}, out[0]);
}

void Assembler::Emit(const ops::LayerNormGradient& op, Operands in,
                     Operands out) {
  using enum Function;
  WideLines lines(*this, op.of.lines, op.of.width);
  const auto mean = [&](const Operand& x) {
    return lines.Reduce(Method::kMean, x);
  };
  const auto times = [&](const Operand& a, const Operand& b, Operand y = {}) {
    return lines.Apply(kMultiply, {a, b}, y);
  };
  const auto centre = [&](const Operand& x) {
    return lines.Apply(kSubtract, {x, mean(x)});
  };
  const Operand x = centre(centre(in[0]));
  const Operand deviation = lines.Apply(
      kSqrt,
      {lines.Apply(kAdd, {mean(times(x, x)), lines.Number(op.of.epsilon)})});
  const Operand normalized = lines.Apply(kDivide, {x, deviation});
  const Operand g = times(in[2], in[1]);
  const Operand explained = lines.Apply(
      kMultiplyAdd, {normalized, mean(times(g, normalized)), mean(g)});
  lines.Apply(kDivide, {lines.Apply(kSubtract, {g, explained}), deviation},
              out[0]);
  if (out.size() > 1) times(in[2], normalized, out[1]);
}

}  // namespace reflexd::cuda
