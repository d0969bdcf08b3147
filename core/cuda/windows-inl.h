// Convolution and pooling, for kernels-inl.h: in the fused kernel, and where
// cuDNN has nothing that fits. A thread gathers all that its result needs, so
// that nothing is added atomically.

#include <cfloat>

namespace reflexd::cuda {
namespace {

// Element `i` of images [rows, height, width, channels].
struct Pixel {
  REFLEXD_DEVICE Pixel(int i, int height, int width, int channels)
      : row(i / channels / width / height),
        y(i / channels / width % height),
        x(i / channels % width),
        channel(i % channels) {}

  int row;
  int y;
  int x;
  int channel;
};

// A convolution's window, in the width that the GPU is quick at.
struct Slide {
  REFLEXD_DEVICE explicit Slide(const ops::Window& window)
      : in(static_cast<int>(window.in)),
        out(static_cast<int>(window.out)),
        kernel(static_cast<int>(window.kernel)),
        stride(static_cast<int>(window.stride)),
        dilation(static_cast<int>(window.dilation)),
        before(static_cast<int>(window.before)) {}

  // The cell under `tap` at `position`, or -1 in the padding.
  REFLEXD_DEVICE int Cell(int position, int tap) const {
    const int cell = position * stride + tap * dilation - before;
    return cell >= 0 && cell < in ? cell : -1;
  }
  // The position at which `tap` lies on `cell`, or -1.
  REFLEXD_DEVICE int Position(int cell, int tap) const {
    const int start = cell + before - tap * dilation;
    return start >= 0 && start % stride == 0 && start / stride < out
               ? start / stride
               : -1;
  }

  int in;
  int out;
  int kernel;
  int stride;
  int dilation;
  int before;
};

struct Filtering {
  REFLEXD_DEVICE explicit Filtering(const Windows& windows)
      : down(windows.height),
        across(windows.width),
        channels(windows.channels / windows.groups),
        filters(windows.filters / windows.groups),
        depth(down.kernel * across.kernel * channels) {}

  Slide down;
  Slide across;
  int channels;  // In one group, like the filters.
  int filters;
  int depth;
};

REFLEXD_DEVICE void Convolution(const Instruction& op, const Tile& tile) {
  const Windows& all = op.windows;
  const Filtering s(all);
  const float* x = tile.Rows(op.in[0]);
  const float* weights = tile.At(op.in[1]);
  float* y = tile.Rows(op.out[0]);
  const Ending ending(op, tile);
  const int step = all.interleaved ? all.filters : 1;
  ForEach(op, tile, [&](int i) {
    const Pixel at(i, s.down.out, s.across.out, all.filters);
    const float* filter =
        weights + at.channel * (all.interleaved ? 1 : s.depth);
    const float* image =
        x + at.row * op.in[0].stride + at.channel / s.filters * s.channels;
    float sum = 0;
    for (int u = 0; u < s.down.kernel; ++u) {
      const int h = s.down.Cell(at.y, u);
      for (int v = 0; v < s.across.kernel; ++v) {
        const int w = s.across.Cell(at.x, v);
        if (h < 0 || w < 0) continue;
        const float* cell = image + (h * s.across.in + w) * all.channels;
        const float* tap =
            filter + (u * s.across.kernel + v) * s.channels * step;
        for (int c = 0; c < s.channels; ++c) {
          sum = fmaf(Load(cell + c), LoadConstant(tap + c * step), sum);
        }
      }
    }
    Store(y + i, ending.Of(sum, i));
  });
}

REFLEXD_DEVICE void ConvolutionInputGradient(const Instruction& op,
                                             const Tile& tile) {
  const Windows& all = op.windows;
  const Filtering s(all);
  const float* dy = tile.At(op.in[0]);
  const float* weights = tile.At(op.in[1]);
  float* dx = tile.At(op.out[0]);
  ForEach(op, tile, [&](int i) {
    const Pixel at(i, s.down.in, s.across.in, all.channels);
    const int first_filter = at.channel / s.channels * s.filters;
    float sum = 0;
    for (int u = 0; u < s.down.kernel; ++u) {
      const int h = s.down.Position(at.y, u);
      for (int v = 0; v < s.across.kernel; ++v) {
        const int w = s.across.Position(at.x, v);
        if (h < 0 || w < 0) continue;
        const float* cell = dy + at.row * op.in[0].stride +
                            (h * s.across.out + w) * all.filters;
        const float* tap = weights + (u * s.across.kernel + v) * s.channels +
                           at.channel % s.channels;
        for (int f = first_filter; f < first_filter + s.filters; ++f) {
          sum = fmaf(Load(cell + f), Load(tap + f * s.depth), sum);
        }
      }
    }
    Store(dx + i, sum);
  });
}

REFLEXD_DEVICE void ConvolutionWeightGradient(const Instruction& op,
                                              const Tile& tile) {
  const Windows& all = op.windows;
  const Filtering s(all);
  const float* x = tile.At(op.in[0]);
  const float* dy = tile.At(op.in[1]);
  float* total = tile.At(op.out[0]);
  const int pixels = tile.rows * s.down.out * s.across.out;
  ForEachGroup(op, tile, [&](int i, int part, bool real) {
    // The weights are like images, with one row for each filter.
    const Pixel tap(i, s.down.kernel, s.across.kernel, s.channels);
    const int channel = tap.row / s.filters * s.channels + tap.channel;
    float sum = 0;
    for (int k = part; real && k < pixels; k += op.split) {
      const Pixel at(k, s.down.out, s.across.out, 1);
      const int h = s.down.Cell(at.y, tap.y);
      const int w = s.across.Cell(at.x, tap.x);
      if (h < 0 || w < 0) continue;
      const int cell = (at.row * s.down.in + h) * s.across.in + w;
      sum = fmaf(Load(x + cell * all.channels + channel),
                 Load(dy + k * all.filters + tap.row), sum);
    }
    sum = GroupSum(sum, op.split);
    if (real && part == 0) Deliver(op, total + i, sum);
  });
}

REFLEXD_DEVICE float DivisorOf(const Windows& all, const ops::Taps& down,
                               const ops::Taps& across) {
  return static_cast<float>(all.pooling == Windows::Pooling::kAverageWithPadding
                                ? down.padded * across.padded
                                : down.count * across.count);
}

REFLEXD_DEVICE void Pool(const Instruction& op, const Tile& tile) {
  const Windows& all = op.windows;
  const Slide h(all.height);
  const Slide w(all.width);
  const float* x = tile.Rows(op.in[0]);
  float* y = tile.Rows(op.out[0]);
  float* winners = tile.At(op.out[1]);
  ForEach(op, tile, [&](int i) {
    if (op.code == Code::kMendPool && Load(y + i) > -FLT_MAX) return;
    const Pixel at(i, h.out, w.out, all.channels);
    const ops::Taps down = all.height.At(at.y);
    const ops::Taps across = all.width.At(at.x);
    const float* image = x + at.row * op.in[0].stride + at.channel;
    const auto corner = static_cast<int>(down.first * w.in + across.first);
    float sum = 0;
    float largest = -INFINITY;
    int winner = corner;
    for (int u = 0; u < down.count; ++u) {
      for (int v = 0; v < across.count; ++v) {
        const int cell = corner + u * h.dilation * w.in + v * w.dilation;
        const float value = Load(image + cell * all.channels);
        sum += value;
        if (value > largest || IsNan(value)) {
          largest = value;
          winner = cell;
        }
      }
    }
    Store(y + i, all.pooling == Windows::Pooling::kMax
                     ? largest
                     : sum / DivisorOf(all, down, across));
    if (winners != nullptr) Store(winners + i, static_cast<float>(winner));
  });
}

// The positions whose windows span `cell`. A dilated one may still miss it.
struct Spanning {
  REFLEXD_DEVICE Spanning(const ops::Window& w, int cell) {
    const int64_t reach = cell + w.before - (w.kernel - 1) * w.dilation;
    const int64_t lowest = w.adaptive   ? cell * w.out / w.in
                           : reach <= 0 ? 0
                                        : (reach + w.stride - 1) / w.stride;
    const int64_t highest = w.adaptive ? ((cell + 1) * w.out - 1) / w.in
                                       : (cell + w.before) / w.stride;
    first = static_cast<int>(lowest);
    end = static_cast<int>(highest < w.out ? highest + 1 : w.out);
  }

  int first;
  int end;
};

REFLEXD_DEVICE void PoolGradient(const Instruction& op, const Tile& tile) {
  const Windows& all = op.windows;
  const Slide h(all.height);
  const Slide w(all.width);
  const float* dy = tile.At(op.in[0]);
  const float* winners = tile.At(op.in[1]);
  float* dx = tile.At(op.out[0]);
  ForEach(op, tile, [&](int i) {
    const Pixel at(i, h.in, w.in, all.channels);
    const Spanning ys(all.height, at.y);
    const Spanning xs(all.width, at.x);
    float sum = 0;
    for (int u = ys.first; u < ys.end; ++u) {
      for (int v = xs.first; v < xs.end; ++v) {
        const int from =
            ((at.row * h.out + u) * w.out + v) * all.channels + at.channel;
        if (all.pooling == Windows::Pooling::kMax) {
          const auto cell = static_cast<float>(at.y * w.in + at.x);
          if (Load(winners + from) == cell) sum += Load(dy + from);
          continue;
        }
        const ops::Taps down = all.height.At(u);
        const ops::Taps across = all.width.At(v);
        if ((at.y - static_cast<int>(down.first)) % h.dilation == 0 &&
            (at.x - static_cast<int>(across.first)) % w.dilation == 0) {
          sum += Load(dy + from) / DivisorOf(all, down, across);
        }
      }
    }
    Store(dx + i, sum);
  });
}

}  // namespace
}  // namespace reflexd::cuda
