#include "core/cpu/winograd_convolution.h"

#include <algorithm>
#include <atomic>

#include "core/base/give_way.h"
#include "core/cpu/winograd.h"

namespace reflexd::cpu {
namespace {

constexpr int64_t kSide = kThreeTaps.kPoints;
constexpr int64_t kSquarePoints = kSide * kSide;
constexpr int64_t kMaxBlockSquares = 30;
// Of the points that the scratch holds at once.
constexpr int64_t kBandFloats = int64_t{1} << 21;

// So many floats, rounded up to an odd number of cache lines.
constexpr int64_t OddLines(int64_t floats) {
  return (PiecesOf(floats, kWidestVector) | 1) * kWidestVector;
}

// What each of the three taps adds to a point.
constexpr std::array<double, 3> TapsAt(int64_t point) {
  if (point == 0) return {1, 0, 0};
  if (point == kSide - 1) return {0, 0, 1};
  const double p = kThreeTaps.p[(point - 1) / 2];
  return {1, point % 2 == 1 ? p : -p, p * p};
}

// From one filter's [3, 3] taps, which lie `stride` apart.
void TapsToPoints(const float* taps, int64_t stride, float* points,
                  int64_t point_stride) {
  for (int64_t u = 0; u < kSide; ++u) {
    const std::array<double, 3> down = TapsAt(u);
    std::array<double, 3> line = {};
    for (int64_t i = 0; i < 9; ++i)
      line[i % 3] += down[i / 3] * taps[i * stride];
    for (int64_t v = 0; v < kSide; ++v) {
      const std::array<double, 3> across = TapsAt(v);
      points[(u * kSide + v) * point_stride] = static_cast<float>(
          across[0] * line[0] + across[1] * line[1] + across[2] * line[2]);
    }
  }
}

bool HasThreeAdjacentTaps(const ops::Window& w) {
  return w.kernel == 3 && w.stride == 1 && w.dilation == 1;
}

}  // namespace

// With fewer channels the transforms cost more than they save, and with fewer
// pixels the larger weights do.
bool WinogradConvolution::Suits(const ops::Convolution& op) {
  return op.groups == 1 && HasThreeAdjacentTaps(op.height) &&
         HasThreeAdjacentTaps(op.width) && op.channels % kWidestVector == 0 &&
         op.filters % kWidestVector == 0 &&
         std::min(op.channels, op.filters) >= 32 &&
         op.channels * op.filters <= int64_t{1} << 20 &&
         std::min(op.height.out, op.width.out) >= 7 &&
         op.height.out * op.width.out >= 144;
}

int64_t WinogradConvolution::PackedSize(const ops::Convolution& op) {
  return kSquarePoints * op.channels * op.filters;
}

WinogradConvolution::WinogradConvolution(const ops::Convolution& op)
    : op_(op),
      down_(PiecesOf(op.height.out, kWinogradOutputs)),
      across_(PiecesOf(op.width.out, kWinogradOutputs)),
      block_(PiecesOf(down_ * across_,
                      PiecesOf(down_ * across_, kMaxBlockSquares))),
      square_stride_(OddLines(op.channels)),
      point_stride_(OddLines(block_ * square_stride_)),
      band_(std::clamp(kBandFloats / (kSquarePoints * point_stride_),
                       int64_t{1}, PiecesOf(down_ * across_, block_))),
      zeros_(op.channels) {}

absl::StatusOr<WinogradConvolution> WinogradConvolution::OfConstant(
    const ops::Convolution& op, const Kernels& kernels, const float* weights,
    const WinogradConvolution* twin) {
  WinogradConvolution made(op);
  if (twin != nullptr) {
    made.packed_ = twin->packed_;
    return made;
  }
  ASSIGN_OR_RETURN(AlignedBuffer memory,
                   AlignedBuffer::Allocate(PackedSize(op)));
  for (int64_t first = 0; first < op.filters; first += kernels.panel_width) {
    const int64_t width =
        std::min<int64_t>(kernels.panel_width, op.filters - first);
    float* panel = memory.data() + first * kSquarePoints * op.channels;
    for (int64_t i = 0; i < op.channels * width; ++i) {
      TapsToPoints(weights + (first + i % width) * op.depth() + i / width,
                   op.channels, panel + i, op.channels * width);
    }
  }
  made.packed_ = std::make_shared<AlignedBuffer>(std::move(memory));
  return made;
}

int64_t WinogradConvolution::scratch_per_row() const {
  return band_ * kSquarePoints * point_stride_;
}

WinogradConvolution::Corner WinogradConvolution::CornerOf(
    int64_t square) const {
  return {square / across_ / down_, square / across_ % down_ * kWinogradOutputs,
          square % across_ * kWinogradOutputs};
}

void WinogradConvolution::SquareToPoints(const Kernels& kernels,
                                         const ops::Argument& x, int64_t square,
                                         float* points) const {
  const Corner corner = CornerOf(square);
  const float* cells[kSquarePoints];
  for (int64_t u = 0; u < kSide; ++u) {
    for (int64_t v = 0; v < kSide; ++v) {
      const int64_t i = corner.i + u - op_.height.before;
      const int64_t j = corner.j + v - op_.width.before;
      cells[u * kSide + v] =
          i >= 0 && i < op_.height.in && j >= 0 && j < op_.width.in
              ? x.row(corner.row) + (i * op_.width.in + j) * op_.channels
              : zeros_.data();
    }
  }
  kernels.square_to_points({cells, op_.channels, points, point_stride_});
}

void WinogradConvolution::RunPanel(const Kernels& kernels,
                                   const ops::Invocation& call,
                                   const float* points, int64_t first,
                                   int64_t count, int64_t filter) const {
  const int64_t width =
      std::min<int64_t>(kernels.panel_width, op_.filters - filter);
  const int64_t stride = OddLines(count * width);
  alignas(64) float
      sums[kSquarePoints * OddLines(kMaxBlockSquares * kMaxPanelWidth)];
  const float* lines[kMaxBlockSquares];
  for (int64_t i = 0; i < count; ++i) lines[i] = points + i * square_stride_;
  for (int64_t point = 0; point < kSquarePoints; ++point) {
    const int64_t segment[] = {point * point_stride_};
    kernels.multiply_panel(
        {.lines = lines,
         .line_count = count,
         .segments = segment,
         .segment_length = op_.channels,
         .panel = packed_->data() +
                  (filter * kSquarePoints + point * width) * op_.channels,
         .width = width,
         .y = sums + point * stride,
         .y_stride = width,
         .prefetch_next =
             point + 1 < kSquarePoints || filter + 2 * width <= op_.filters});
  }
  for (int64_t i = 0; i < count; ++i) {
    const Corner corner = CornerOf(first + i);
    const int64_t at =
        ((corner.row * op_.height.out + corner.i) * op_.width.out + corner.j) *
            op_.filters +
        filter;
    kernels.points_to_square(
        {.points = sums + i * width,
         .stride = stride,
         .filters = width,
         .height =
             std::min<int64_t>(kWinogradOutputs, op_.height.out - corner.i),
         .width = std::min<int64_t>(kWinogradOutputs, op_.width.out - corner.j),
         .y = call.outputs[0].data + at,
         .line_stride = op_.width.out * op_.filters,
         .pixel_stride = op_.filters,
         .bias = op_.bias ? call.inputs[2].data + filter : nullptr,
         .addend = op_.residual ? call.inputs.back().data + at : nullptr,
         .f = op_.f});
  }
}

void WinogradConvolution::Run(const ops::Invocation& call,
                              const Context& context, float* scratch) const {
  const int64_t blocks = PiecesOf(call.rows * down_ * across_, block_);
  const int64_t threads = context.parallel_for.threads();
  if (threads == 1 || (threads <= band_ && blocks >= 4 * threads)) {
    RunBlockByBlock(call, context, scratch);
  } else {
    RunBandByBand(call, context, scratch);
  }
}

void WinogradConvolution::RunBlockByBlock(const ops::Invocation& call,
                                          const Context& context,
                                          float* scratch) const {
  const Kernels& kernels = context.kernels;
  const int64_t squares = call.rows * down_ * across_;
  const int64_t work = squares * kSquarePoints * op_.channels * op_.filters;
  std::atomic<int64_t> next = 0;
  context.parallel_for.Run(context.ThreadsFor(work), [&](int64_t thread) {
    float* points = scratch + thread * kSquarePoints * point_stride_;
    for (int64_t first = block_ * next++; first < squares;
         first = block_ * next++) {
      GiveWay();
      const int64_t count = std::min(block_, squares - first);
      for (int64_t i = 0; i < count; ++i)
        SquareToPoints(kernels, call.inputs[0], first + i,
                       points + i * square_stride_);
      for (int64_t j = 0; j < op_.filters; j += kernels.panel_width)
        RunPanel(kernels, call, points, first, count, j);
    }
  });
}

void WinogradConvolution::RunBandByBand(const ops::Invocation& call,
                                        const Context& context,
                                        float* scratch) const {
  const Kernels& kernels = context.kernels;
  const int64_t squares = call.rows * down_ * across_;
  const int64_t panels = PiecesOf(op_.filters, kernels.panel_width);
  const auto points_of = [&](int64_t i) {
    return scratch + i / block_ * kSquarePoints * point_stride_ +
           i % block_ * square_stride_;
  };
  for (int64_t first = 0; first < squares; first += band_ * block_) {
    const int64_t count = std::min(band_ * block_, squares - first);
    context.Split(count, kSquarePoints * op_.channels * kWorkPerElement,
                  [&](int64_t i, int64_t end) {
                    for (; i < end; ++i)
                      SquareToPoints(kernels, call.inputs[0], first + i,
                                     points_of(i));
                  });
    // An item is one panel for one block.
    context.Split(PiecesOf(count, block_) * panels,
                  kSquarePoints * block_ * op_.channels * kernels.panel_width,
                  [&](int64_t item, int64_t end) {
                    for (; item < end; ++item) {
                      const int64_t i = item / panels * block_;
                      RunPanel(kernels, call, points_of(i), first + i,
                               std::min(block_, count - i),
                               item % panels * kernels.panel_width);
                    }
                  });
  }
}

}  // namespace reflexd::cpu
