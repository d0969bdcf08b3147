#include "core/ops/reference_windows.h"

#include <algorithm>
#include <cmath>

#include "core/ops/reference.h"

namespace reflexd::ops::reference::windows {
namespace {

// Calls visit(x index, weight index) for each product in the sum at `at` of y.
template <typename Visit>
void ForEachProduct(const Convolution& op, int64_t at, Visit visit) {
  const Window& h = op.height;
  const Window& w = op.width;
  const int64_t filter = at % op.filters;
  const int64_t pixel = at / op.filters;
  const int64_t channels = op.channels / op.groups;
  const int64_t first_channel = filter / (op.filters / op.groups) * channels;
  for (int64_t u = 0; u < h.kernel; ++u) {
    const int64_t i = pixel / w.out * h.stride + u * h.dilation - h.before;
    for (int64_t v = 0; v < w.kernel; ++v) {
      const int64_t j = pixel % w.out * w.stride + v * w.dilation - w.before;
      if (i < 0 || i >= h.in || j < 0 || j >= w.in) continue;
      for (int64_t c = 0; c < channels; ++c) {
        visit((i * w.in + j) * op.channels + first_channel + c,
              ((filter * h.kernel + u) * w.kernel + v) * channels + c);
      }
    }
  }
}

// Calls visit(h * width + w) for each real cell under the window at `at` of y,
// and returns what an average divides by.
template <typename Visit>
double ForEachCell(const Pool& op, int64_t at, Visit visit) {
  const int64_t pixel = at / op.channels;
  const Taps down = op.height.At(pixel / op.width.out);
  const Taps across = op.width.At(pixel % op.width.out);
  for (int64_t u = 0; u < down.count; ++u) {
    for (int64_t v = 0; v < across.count; ++v) {
      visit((down.first + u * op.height.dilation) * op.width.in + across.first +
            v * op.width.dilation);
    }
  }
  return static_cast<double>(op.method == Pool::Method::kAverageWithPadding
                                 ? down.padded * across.padded
                                 : down.count * across.count);
}

}  // namespace

void Run(const Convolution& op, const Invocation& call) {
  const float* weights = call.inputs[1].data;
  for (int64_t row = 0; row < call.rows; ++row) {
    const float* x = call.inputs[0].row(row);
    for (int64_t at = 0; at < call.outputs[0].size; ++at) {
      double sum = op.bias ? call.inputs[2].data[at % op.filters] : 0;
      ForEachProduct(op, at, [&](int64_t i, int64_t k) {
        sum += double{x[i]} * weights[k];
      });
      if (op.residual) sum += call.inputs.back().row(row)[at];
      call.outputs[0].row(row)[at] = static_cast<float>(Evaluate(op.f, sum));
    }
  }
}

void Run(const ConvolutionInputGradient& op, const Invocation& call) {
  const float* weights = call.inputs[1].data;
  for (int64_t row = 0; row < call.rows; ++row) {
    std::vector<double> dx(call.outputs[0].size);
    for (int64_t at = 0; at < call.inputs[0].size; ++at) {
      const double dy = call.inputs[0].row(row)[at];
      ForEachProduct(op.of, at,
                     [&](int64_t i, int64_t k) { dx[i] += dy * weights[k]; });
    }
    std::ranges::copy(dx, call.outputs[0].row(row));
  }
}

void Run(const ConvolutionWeightGradient& op, const Invocation& call) {
  const Argument& total = call.outputs[0];
  std::vector<double> sums(total.data, total.data + total.size);
  for (int64_t row = 0; row < call.rows; ++row) {
    const float* x = call.inputs[0].row(row);
    for (int64_t at = 0; at < call.inputs[1].size; ++at) {
      const double dy = call.inputs[1].row(row)[at];
      ForEachProduct(op.of, at,
                     [&](int64_t i, int64_t k) { sums[k] += dy * x[i]; });
    }
  }
  std::ranges::copy(sums, total.data);
}

void Run(const Pool& op, const Invocation& call) {
  for (int64_t row = 0; row < call.rows; ++row) {
    for (int64_t at = 0; at < call.outputs[0].size; ++at) {
      const float* x = call.inputs[0].row(row) + at % op.channels;
      double sum = 0;
      int64_t winner = -1;
      const double divisor = ForEachCell(op, at, [&](int64_t cell) {
        const float value = x[cell * op.channels];
        sum += value;
        if (winner < 0 || value > x[winner * op.channels] ||
            std::isnan(value)) {
          winner = cell;
        }
      });
      call.outputs[0].row(row)[at] = op.method == Pool::Method::kMax
                                         ? x[winner * op.channels]
                                         : static_cast<float>(sum / divisor);
      if (call.outputs.size() > 1) {
        call.outputs[1].row(row)[at] = static_cast<float>(winner);
      }
    }
  }
}

void Run(const PoolGradient& op, const Invocation& call) {
  const Pool& pool = op.of;
  for (int64_t row = 0; row < call.rows; ++row) {
    std::vector<double> dx(call.outputs[0].size);
    for (int64_t at = 0; at < call.inputs[0].size; ++at) {
      const double dy = call.inputs[0].row(row)[at];
      double* channel = dx.data() + at % pool.channels;
      if (pool.method == Pool::Method::kMax) {
        const auto cell = static_cast<int64_t>(call.inputs[1].row(row)[at]);
        channel[cell * pool.channels] += dy;
        continue;
      }
      const double divisor = ForEachCell(pool, at, [](int64_t) {});
      ForEachCell(pool, at, [&](int64_t cell) {
        channel[cell * pool.channels] += dy / divisor;
      });
    }
    std::ranges::copy(dx, call.outputs[0].row(row));
  }
}

}  // namespace reflexd::ops::reference::windows
