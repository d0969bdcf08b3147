#include "core/cpu/unpacked_convolution.h"

#include <algorithm>

#include "core/cpu/winograd.h"

namespace reflexd::cpu {
namespace {

constexpr int64_t kLineGroup = UnpackedProduct::kLineGroup;
constexpr int64_t kMaxLines = UnpackedProduct::kMaxLines;
constexpr int64_t kSlice = UnpackedProduct::kSlice;
constexpr int64_t kUnitGroup = UnpackedProduct::kUnitGroup;
// A row's windows are copied out whole, which a long kernel makes large.
constexpr int64_t kMaxScratch = int64_t{1} << 22;

// Over fewer places, memory bounds the speed anyway.
bool GainsFromWinograd(const ops::Window& w) {
  return w.kernel >= 3 && w.kernel <= kFiveTaps.kTaps && w.stride == 1 &&
         w.dilation == 1 && w.out % kWinogradOutputs == 0 && w.out >= 12;
}

}  // namespace

bool UnpackedConvolution::Suits(const ops::Convolution& op) {
  return op.groups == 1 && op.height.in == 1 && op.height.reach() == 1 &&
         op.height.before == 0 && op.width.out <= 64 &&
         op.channels % kWidestVector == 0 && op.depth() >= 512 &&
         op.depth() * op.filters >= int64_t{1} << 16 &&
         op.width.out * op.depth() <= kMaxScratch;
}

UnpackedConvolution::UnpackedConvolution(const ops::Convolution& op)
    : op_(op),
      winograd_(GainsFromWinograd(op.width)),
      outputs_(winograd_ ? kWinogradOutputs : 1),
      depth_(winograd_ ? op.channels : op.depth()),
      line_size_(RoundUp(depth_, kSlice) * (winograd_ ? kFiveTaps.kPoints : 1)),
      zeros_(op.channels) {}

int64_t UnpackedConvolution::scratch_per_row() const {
  return RoundUp(op_.width.out / outputs_, kLineGroup) * line_size_;
}

const float* UnpackedConvolution::Cell(const float* x, int64_t place) const {
  return place >= 0 && place < op_.width.in ? x + place * op_.channels
                                            : zeros_.data();
}

void UnpackedConvolution::PackLine(const Kernels& kernels,
                                   const ops::Argument& x, int64_t line,
                                   int64_t lines, float* to) const {
  const ops::Window& window = op_.width;
  const float* row = x.row(line * outputs_ / window.out);
  const int64_t start =
      line * outputs_ % window.out * window.stride - window.before;
  if (winograd_) {
    for (int64_t c = 0; c < op_.channels; c += kSlice) {
      const float* cells[kFiveTaps.kPoints];
      for (int i = 0; i < kFiveTaps.kPoints; ++i)
        cells[i] = Cell(row, start + i) + c;
      kernels.stretch_to_points({cells, std::min(kSlice, op_.channels - c),
                                 to + c * lines * kFiveTaps.kPoints,
                                 lines * kSlice});
    }
    return;
  }
  for (int64_t tap = 0, k = 0; tap < window.kernel; ++tap) {
    const float* cell = Cell(row, start + tap * window.dilation);
    for (int64_t c = 0; c < op_.channels;
         c += kWidestVector, k += kWidestVector)
      std::copy_n(cell + c, kWidestVector,
                  to + k / kSlice * lines * kSlice + k % kSlice);
  }
}

void UnpackedConvolution::Run(const ops::Invocation& call,
                              const Context& context, float* scratch) const {
  const int64_t lines = call.rows * op_.width.out / outputs_;
  const auto lines_from = [&](int64_t first) {
    return std::min(kMaxLines, lines - first);
  };
  // The last line fills up its group, so that no stale bits slow the products.
  context.Split(
      RoundUp(lines, kLineGroup), line_size_ * kWorkPerElement,
      [&](int64_t line, int64_t end) {
        for (; line < end; ++line) {
          const int64_t first = line - line % kMaxLines;
          PackLine(context.kernels, call.inputs[0], std::min(line, lines - 1),
                   RoundUp(lines_from(first), kLineGroup),
                   scratch + first * line_size_ + (line - first) * kSlice);
        }
      });

  const auto multiply = [&](int64_t first, int64_t filter, int64_t end) {
    const int64_t at = first * outputs_ * op_.filters + filter;
    context.kernels.multiply_unpacked(
        {.x = scratch + first * line_size_,
         .lines = lines_from(first),
         .depth = depth_,
         .taps = winograd_ ? op_.width.kernel : 1,
         .weights = call.inputs[1].data + filter * op_.depth(),
         .width = std::min(end, op_.filters) - filter,
         .y = call.outputs[0].data + at,
         .y_stride = op_.filters,
         .bias = op_.bias ? call.inputs[2].data + filter : nullptr,
         .addend = op_.residual ? call.inputs.back().data + at : nullptr,
         .f = op_.f});
  };
  context.Split(PiecesOf(op_.filters, kUnitGroup),
                kUnitGroup * lines * line_size_,
                [&](int64_t group, int64_t end) {
                  for (int64_t first = 0; first < lines; first += kMaxLines)
                    multiply(first, group * kUnitGroup, end * kUnitGroup);
                });
}

}  // namespace reflexd::cpu
