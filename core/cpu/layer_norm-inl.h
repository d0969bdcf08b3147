// Layer normalization and its gradient. Each line is one long chain of sums, so
// several lines are written side by side.
//
// Highway includes this file once for each instruction set.
#if defined(REFLEXD_CPU_LAYER_NORM_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef REFLEXD_CPU_LAYER_NORM_INL_H_
#undef REFLEXD_CPU_LAYER_NORM_INL_H_
#else
#define REFLEXD_CPU_LAYER_NORM_INL_H_
#endif

#include "core/cpu/reductions-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reflexd::cpu::HWY_NAMESPACE {

template <int kLines>
struct NormalizedLines {
  HWY_INLINE NormalizedLines(const ops::LayerNorm& op, const float* lines)
      : x(lines), width(op.width), share(Splat(1 / static_cast<float>(width))) {
    TakeMeans();
    Vec sums[kLines];
    Vec squares[kLines];
    ForEachWay<kLines>([&](int line) REFLEXD_INLINED {
      sums[line] = squares[line] = Splat(0);
    });
    ForEachVector(width, [&](int64_t i, int64_t count) REFLEXD_INLINED {
      ForEachWay<kLines>([&](int line) REFLEXD_INLINED {
        const Vec deviation =
            LoadOr(mean[line], x + line * width + i, count) - mean[line];
        sums[line] = sums[line] + deviation;
        squares[line] = hn::MulAdd(deviation, deviation, squares[line]);
      });
    });
    ForEachWay<kLines>([&](int line) REFLEXD_INLINED {
      rest[line] = MeanOf(sums[line]);
      const Vec spread = MeanOf(squares[line]) - rest[line] * rest[line];
      // NaN after an overflow, which would otherwise pass for a line of zeros.
      const Vec one = hn::MulAdd(spread, Splat(0), Splat(1));
      scale[line] = one / hn::Sqrt(Relu(spread) + Splat(op.epsilon));
    });
  }

  HWY_INLINE Vec MeanOf(Vec sums) const {
    return hn::SumOfLanes(kTag, sums) * share;
  }

  HWY_INLINE void TakeMeans() {
    if (width > kSumBlock * kLanes) {
      ForEachWay<kLines>([&](int line) REFLEXD_INLINED {
        mean[line] = Splat(SumOfLine(x + line * width, width)) * share;
      });
      return;
    }
    Vec sums[kLines];
    ForEachWay<kLines>([&](int line)
                           REFLEXD_INLINED { sums[line] = Splat(0); });
    ForEachVector(width, [&](int64_t i, int64_t count) REFLEXD_INLINED {
      ForEachWay<kLines>([&](int line) REFLEXD_INLINED {
        sums[line] = sums[line] + LoadUpTo(x + line * width + i, count);
      });
    });
    ForEachWay<kLines>(
        [&](int line) REFLEXD_INLINED { mean[line] = MeanOf(sums[line]); });
  }

  // The lanes from `count` on mean nothing.
  HWY_INLINE Vec At(int line, int64_t i, int64_t count) const {
    return (LoadUpTo(x + line * width + i, count) - mean[line] - rest[line]) *
           scale[line];
  }

  const float* x;
  int64_t width;
  Vec share;
  Vec mean[kLines];
  // What rounding left out of the mean, which counts at a large offset.
  Vec rest[kLines];
  Vec scale[kLines];
};

template <int kLines>
HWY_INLINE void NormalizeLines(const ops::LayerNorm& op, const float* x,
                               const float* gamma, const float* beta,
                               float* y) {
  const NormalizedLines<kLines> lines(op, x);
  const int64_t width = op.width;
  ForEachVector(width, [&](int64_t i, int64_t count) REFLEXD_INLINED {
    const Vec gain = LoadUpTo(gamma + i, count);
    const Vec shift = LoadUpTo(beta + i, count);
    ForEachWay<kLines>([&](int line) REFLEXD_INLINED {
      StoreUpTo(hn::MulAdd(lines.At(line, i, count), gain, shift),
                y + line * width + i, count);
    });
  });
}

inline void LayerNorm(const ops::LayerNorm& op, const float* x,
                      const float* gamma, const float* beta, float* y) {
  const int64_t end = op.lines * op.width;
  int64_t at = 0;
  for (; at + kWays * op.width <= end; at += kWays * op.width)
    NormalizeLines<kWays>(op, x + at, gamma, beta, y + at);
  for (; at < end; at += op.width)
    NormalizeLines<1>(op, x + at, gamma, beta, y + at);
}

template <int kLines>
HWY_INLINE void GradientOfLines(const ops::LayerNorm& op, const float* x,
                                const float* gamma, const float* dy, float* dx,
                                float* products) {
  const NormalizedLines<kLines> lines(op, x);
  const int64_t width = op.width;
  // The means of dy gamma, and of that times the normalized x. Meanwhile dx
  // holds the normalized x.
  Vec offsets[kLines];
  Vec slopes[kLines];
  ForEachWay<kLines>([&](int line) REFLEXD_INLINED {
    offsets[line] = slopes[line] = Splat(0);
  });
  ForEachVector(width, [&](int64_t i, int64_t count) REFLEXD_INLINED {
    const Vec gain = LoadUpTo(gamma + i, count);
    ForEachWay<kLines>([&](int line) REFLEXD_INLINED {
      Vec normalized = lines.At(line, i, count);
      if (count < kLanes)
        normalized = hn::IfThenElseZero(hn::FirstN(kTag, count), normalized);
      const Vec g = LoadUpTo(dy + line * width + i, count) * gain;
      offsets[line] = offsets[line] + g;
      slopes[line] = hn::MulAdd(g, normalized, slopes[line]);
      StoreUpTo(normalized, dx + line * width + i, count);
    });
  });
  ForEachWay<kLines>([&](int line) REFLEXD_INLINED {
    offsets[line] = lines.MeanOf(offsets[line]);
    slopes[line] = lines.MeanOf(slopes[line]);
  });
  ForEachVector(width, [&](int64_t i, int64_t count) REFLEXD_INLINED {
    const Vec gain = LoadUpTo(gamma + i, count);
    ForEachWay<kLines>([&](int line) REFLEXD_INLINED {
      const int64_t at = line * width + i;
      const Vec normalized = LoadUpTo(dx + at, count);
      const Vec given = LoadUpTo(dy + at, count);
      const Vec explained = hn::MulAdd(normalized, slopes[line], offsets[line]);
      StoreUpTo((given * gain - explained) * lines.scale[line], dx + at, count);
      if (products != nullptr)
        StoreUpTo(given * normalized, products + at, count);
    });
  });
}

inline void LayerNormGradient(const ops::LayerNorm& op, const float* x,
                              const float* gamma, const float* dy, float* dx,
                              float* products) {
  const auto products_at = [&](int64_t at) {
    return products == nullptr ? nullptr : products + at;
  };
  const int64_t end = op.lines * op.width;
  int64_t at = 0;
  for (; at + kWays * op.width <= end; at += kWays * op.width)
    GradientOfLines<kWays>(op, x + at, gamma, dy + at, dx + at,
                           products_at(at));
  for (; at < end; at += op.width)
    GradientOfLines<1>(op, x + at, gamma, dy + at, dx + at, products_at(at));
}

}  // namespace reflexd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
