// The assembler's convolution and pooling. A window's instruction for cuDNN is
// also one for our own kernel, which runs it if cuDNN declines.

#include <algorithm>
#include <optional>
#include <utility>

#include "core/cuda/assembler.h"

namespace reflexd::cuda {
namespace {

using ops::Window;

// Whether `before` on both sides, which is all that cuDNN has, gives the same
// positions.
bool IsEven(const Window& w) {
  const int64_t room = w.in + 2 * w.before - (w.kernel - 1) * w.dilation - 1;
  return room >= 0 && room / w.stride + 1 == w.out;
}

// Turns the padding that only one side has into cells of the input. Returns how
// many come first.
int64_t Widen(Window& w) {
  if (IsEven(w)) return 0;
  const int64_t even = std::min(w.before, w.after);
  const int64_t first = w.before - even;
  w.in += first + w.after - even;
  w.before = w.after = even;
  return first;
}

int64_t InputSize(const Windows& all) {
  return all.height.in * all.width.in * all.channels;
}

// Widens both windows. Returns the copy from the old input into the new one, if
// there is a difference.
std::optional<ops::Rearrange::Piece> Widen(Windows& all) {
  const Shape shape = {all.height.in, all.width.in * all.channels};
  const int64_t top = Widen(all.height);
  const int64_t left = Widen(all.width);
  if (InputSize(all) == ElementCount(shape)) return std::nullopt;
  const int64_t line = all.width.in * all.channels;
  return ops::Rearrange::Piece{shape,
                               {0, ops::DenseStrides(shape)},
                               {top * line + left * all.channels, {line, 1}}};
}

Windows WindowsOf(const ops::Convolution& op) {
  return {op.height, op.width, static_cast<int>(op.channels),
          static_cast<int>(op.filters), static_cast<int>(op.groups)};
}

Windows WindowsOf(const ops::Pool& op) {
  using enum ops::Pool::Method;
  using Pooling = Windows::Pooling;
  return {.height = op.height,
          .width = op.width,
          .channels = static_cast<int>(op.channels),
          .pooling = op.method == kMax       ? Pooling::kMax
                     : op.method == kAverage ? Pooling::kAverage
                                             : Pooling::kAverageWithPadding};
}

// Whether cuDNN's pooling can express it.
bool IsPlain(const ops::Pool& op) {
  return std::ranges::all_of(std::array{op.height, op.width}, [](Window w) {
    return !w.adaptive && w.dilation == 1 && IsEven(w) && w.before < w.kernel &&
           w.At(w.out - 1).padded == w.kernel;
  });
}

// Whether there is one window, and it is just the input.
bool IsGlobal(const ops::Pool& op) {
  return std::ranges::all_of(std::array{op.height, op.width}, [](Window w) {
    return w.out == 1 && w.At(0).count == w.in && w.At(0).padded == w.in;
  });
}

}  // namespace

Operand Assembler::EvenOut(Windows& windows, const Operand& x) {
  const auto piece = Widen(windows);
  if (!piece) return x;
  const Operand padded = NewValue(InputSize(windows));
  Emit(ops::Rearrange{{*piece}, 0.0F}, {x}, {padded});
  return padded;
}

void Assembler::Emit(const ops::Convolution& op, Operands in, Operands out) {
  Instruction ending{.code = Code::kFinish,
                     .items = out[0].stride,
                     .width = Int(op.filters),
                     .f = op.f,
                     .out = {out[0]},
                     .windows = WindowsOf(op)};
  if (op.bias) ending.in[2] = in[2];
  if (op.residual) ending.in[3] = in.back();
  if (fused()) {
    Instruction whole = ending;
    whole.code = Code::kConvolution;
    whole.in[0] = in[0];
    whole.in[1] = Packed(in[1], Constant::Layout::kInterleaved, whole.width, 1);
    whole.windows.interleaved = true;
    return Append(whole);
  }
  // The ending is ours, as cuDNN's has only ReLU, and that may hide a NaN.
  const bool bare =
      !op.bias && !op.residual && op.f.function == Function::kIdentity;
  ending.in[0] = bare ? out[0] : NewValue(ending.items);
  Instruction sums{.code = Code::kConvolution,
                   .site = Site::kLibrary,
                   .items = ending.items,
                   .out = {ending.in[0]},
                   .in = {{}, in[1]},
                   .windows = ending.windows};
  sums.in[0] = EvenOut(sums.windows, in[0]);
  Append(sums);
  if (!bare) Append(ending);
}

void Assembler::Emit(const ops::ConvolutionInputGradient& op, Operands in,
                     Operands out) {
  Instruction gradient{.code = Code::kConvolutionInputGradient,
                       .site = Site::kLibrary,
                       .in = {in[0], in[1]},
                       .windows = WindowsOf(op.of)};
  auto piece = Widen(gradient.windows);
  gradient.out[0] = piece ? NewValue(InputSize(gradient.windows)) : out[0];
  gradient.items = gradient.out[0].stride;
  Append(gradient);
  if (!piece) return;
  std::swap(piece->from, piece->to);
  Emit(ops::Rearrange{{*piece}}, {gradient.out[0]}, out);
}

void Assembler::Emit(const ops::ConvolutionWeightGradient& op, Operands in,
                     Operands out) {
  Instruction gradient{.code = Code::kConvolutionWeightGradient,
                       .site = Site::kLibrary,
                       .accumulates = true,
                       .items = Int(op.of.filters * op.of.depth()),
                       .split = kWarpSize,
                       .out = {out[0]},
                       .in = {{}, in[1]},
                       .windows = WindowsOf(op.of)};
  gradient.in[0] = EvenOut(gradient.windows, in[0]);
  Append(gradient);
}

void Assembler::Emit(const ops::Pool& op, Operands in, Operands out) {
  const bool indices = out.size() > 1;
  const bool largest = op.method == ops::Pool::Method::kMax;
  if (!indices && IsGlobal(op)) {
    using enum ops::Reduce::Method;
    return Emit(ops::Reduce{largest ? kMax : kMean, 1,
                            op.height.in * op.width.in, op.channels},
                in, out);
  }
  Instruction pool{.code = Code::kPool,
                   .items = out[0].stride,
                   .in = {in[0]},
                   .windows = WindowsOf(op)};
  std::ranges::copy(out, pool.out);
  if (fused() || indices || !IsPlain(op)) {
    return Append(pool, op.height.At(op.height.out / 2).count *
                            op.width.At(op.width.out / 2).count);
  }
  Instruction mend = pool;
  pool.site = Site::kLibrary;
  Append(pool);
  // cuDNN does not promise -inf for a window that has nothing else.
  mend.code = Code::kMendPool;
  if (largest) Append(mend);
}

void Assembler::Emit(const ops::PoolGradient& op, Operands in, Operands out) {
  // For a maximum cuDNN would want the input back, where we have the indices.
  const bool ours = op.of.method == ops::Pool::Method::kMax || !IsPlain(op.of);
  Instruction gradient{.code = Code::kPoolGradient,
                       .site = ours ? Site::kGrid : Site::kLibrary,
                       .items = out[0].stride,
                       .out = {out[0]},
                       .windows = WindowsOf(op.of)};
  std::ranges::copy(in, gradient.in);
  Append(gradient);
}

}  // namespace reflexd::cuda
