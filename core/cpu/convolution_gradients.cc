// A convolution's gradients, as products with a matrix that holds one window in
// each line.

#include <algorithm>
#include <vector>

#include "core/cpu/operations.h"
#include "core/cpu/products.h"

namespace reflexd::cpu {
namespace {

// The floats in a block of windows, unless one window has more.
constexpr int64_t kWindowBlockFloats = int64_t{1} << 19;

// Some pixels' windows, over the channels of one group.
struct WindowBlock {
  int64_t group;
  int64_t first;  // Pixels are numbered through all rows.
  int64_t count;
  float* windows;  // [count, depth]
};

template <typename Visit>
void ForEachBlock(const ops::Convolution& op, int64_t rows, Visit visit) {
  const int64_t pixels = rows * op.height.out * op.width.out;
  const int64_t step =
      std::clamp(kWindowBlockFloats / op.depth(), int64_t{1}, pixels);
  std::vector<float> windows(step * op.depth());
  for (int64_t first = 0; first < pixels; first += step) {
    for (int64_t group = 0; group < op.groups; ++group) {
      visit(WindowBlock{group, first, std::min(step, pixels - first),
                        windows.data()});
    }
  }
}

// Calls visit(in the images, in the windows, floats) for each stretch of real
// cells.
template <typename Visit>
void ForEachStretch(const ops::Convolution& op, const WindowBlock& block,
                    Visit visit) {
  const ops::Window& h = op.height;
  const ops::Window& w = op.width;
  const int64_t channels = op.channels / op.groups;
  const bool adjacent = op.groups == 1 && w.dilation == 1;
  for (int64_t n = 0; n < block.count; ++n) {
    const int64_t pixel = block.first + n;
    const int64_t row = pixel / w.out / h.out;
    const int64_t top = pixel / w.out % h.out * h.stride - h.before;
    const int64_t left = pixel % w.out * w.stride - w.before;
    const int64_t first_v = w.TapsWithin(-left);
    const int64_t end_v = w.TapsWithin(w.in - left);
    const int64_t run = adjacent ? end_v - first_v : 1;
    for (int64_t u = h.TapsWithin(-top); u < h.TapsWithin(h.in - top); ++u) {
      const int64_t line = row * h.in + top + u * h.dilation;
      for (int64_t v = first_v; v < end_v; v += run) {
        visit((line * w.in + left + v * w.dilation) * op.channels +
                  block.group * channels,
              block.windows + n * op.depth() + (u * w.kernel + v) * channels,
              run * channels);
      }
    }
  }
}

}  // namespace

void Run(const ops::ConvolutionInputGradient& gradient,
         const ops::Invocation& call, const Context& context) {
  const ops::Convolution& op = gradient.of;
  const int64_t filters = op.filters / op.groups;
  float* dx = call.outputs[0].data;
  std::fill_n(dx, call.rows * call.outputs[0].size, 0.0F);
  ForEachBlock(op, call.rows, [&](const WindowBlock& block) {
    const int64_t filter = block.group * filters;
    Multiply({.m = block.count,
              .k = filters,
              .n = op.depth(),
              .a = {call.inputs[0].data + block.first * op.filters + filter,
                    op.filters},
              .b = {call.inputs[1].data + filter * op.depth(), op.depth()},
              .y = block.windows,
              .y_stride = op.depth()},
             context);
    ForEachStretch(op, block,
                   [&](int64_t at, const float* part, int64_t count) {
                     context.kernels.add_scaled(part, 1, count, dx + at);
                   });
  });
}

void Run(const ops::ConvolutionWeightGradient& gradient,
         const ops::Invocation& call, const Context& context) {
  const ops::Convolution& op = gradient.of;
  const int64_t filters = op.filters / op.groups;
  ForEachBlock(op, call.rows, [&](const WindowBlock& block) {
    std::fill_n(block.windows, block.count * op.depth(), 0.0F);
    ForEachStretch(op, block, [&](int64_t at, float* part, int64_t count) {
      std::copy_n(call.inputs[0].data + at, count, part);
    });
    const int64_t filter = block.group * filters;
    Multiply({.m = filters,
              .k = block.count,
              .n = op.depth(),
              .a = {call.inputs[1].data + block.first * op.filters + filter,
                    op.filters, true},
              .b = {block.windows, op.depth()},
              .y = call.outputs[0].data + filter * op.depth(),
              .y_stride = op.depth(),
              .accumulate = true},
             context);
  });
}

}  // namespace reflexd::cpu
