#pragma once

// Free of library headers, so that device code can include it.

#include <cstdint>

#include "core/ops/function.h"

namespace reflexd::ops {

// The real cells under a window: first, first + dilation, and so on.
struct Taps {
  int64_t first = 0;
  int64_t count = 0;
  int64_t padded = 0;  // The count with the padding's cells.
};

// How a convolution or a pool moves along one axis.
struct Window {
  int64_t in = 1;
  int64_t out = 1;
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t before = 0;  // Padding.
  int64_t after = 0;
  bool adaptive = false;  // If so, only `in` and `out` count.

  REFLEXD_HOST_DEVICE constexpr Taps At(int64_t position) const {
    if (adaptive) {
      const int64_t first = position * in / out;
      const int64_t count = ((position + 1) * in + out - 1) / out - first;
      return {first, count, count};
    }
    const int64_t start = position * stride - before;
    const int64_t skipped = TapsWithin(-start);
    return {start + skipped * dilation, TapsWithin(in - start) - skipped,
            TapsWithin(in + after - start)};
  }

  // The cells, from the start of the padding, that a fixed window passes over.
  REFLEXD_HOST_DEVICE constexpr int64_t reach() const {
    return (out - 1) * stride + (kernel - 1) * dilation + 1;
  }

  // How many of the kernel's taps lie less than `cells` from its start.
  REFLEXD_HOST_DEVICE constexpr int64_t TapsWithin(int64_t cells) const {
    if (cells <= 0) return 0;
    if (cells > (kernel - 1) * dilation) return kernel;
    return (cells + dilation - 1) / dilation;
  }
};

}  // namespace reflexd::ops
