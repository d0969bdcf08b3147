// Sums and extremes along an axis, and what is made of them.
//
// Highway includes this file once for each instruction set.
#if defined(REFLEXD_CPU_REDUCTIONS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef REFLEXD_CPU_REDUCTIONS_INL_H_
#undef REFLEXD_CPU_REDUCTIONS_INL_H_
#else
#define REFLEXD_CPU_REDUCTIONS_INL_H_
#endif

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/cpu/kernels.h"
#include "core/cpu/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reflexd::cpu::HWY_NAMESPACE {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Long sums are taken this many terms at a time, which bounds their rounding.
constexpr int64_t kSumBlock = 64;

// A sum waits for its last term, so this many are taken side by side.
constexpr int kWays = 4;

#define REFLEXD_INLINED HWY_ATTR __attribute__((always_inline))

template <int kCount, typename Run>
HWY_INLINE void ForEachWay(Run run) {
#pragma GCC unroll 4
  for (int way = 0; way < kCount; ++way) run(way);
}

// Calls run(first, count) for each vector of a line. The count of the whole
// ones is a constant, which spares their loads and stores a branch.
template <typename Run>
HWY_INLINE void ForEachVector(int64_t width, Run run) {
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) run(i, kLanes);
  if (i < width) run(i, width - i);
}

// Loads like LoadUpTo, with `filler` in the other lanes.
HWY_INLINE Vec LoadOr(Vec filler, const float* from, int64_t count) {
  if (count >= kLanes) return hn::LoadU(kTag, from);
  return hn::IfThenElse(hn::FirstN(kTag, count), LoadUpTo(from, count), filler);
}

HWY_INLINE float SumOfLine(const float* x, int64_t count) {
  double total = 0;
  for (int64_t first = 0; first < count; first += kSumBlock * kLanes) {
    const int64_t end = std::min(count, first + kSumBlock * kLanes);
    Vec sum = Splat(0);
    for (int64_t i = first; i < end; i += kLanes) {
      sum = sum + LoadUpTo(x + i, end - i);
    }
    total += hn::GetLane(hn::SumOfLanes(kTag, sum));
  }
  return static_cast<float>(total);
}

inline void AddLines(const float* x, int64_t lines, int64_t width, float* y) {
  if (width == 1) {
    *y += SumOfLine(x, lines);
    return;
  }
  for (int64_t first = 0; first < lines; first += kSumBlock) {
    const int64_t end = std::min(lines, first + kSumBlock);
    int64_t j = 0;
    for (; j + kWays * kLanes <= width; j += kWays * kLanes) {
      Vec sums[kWays];
      ForEachWay<kWays>([&](int way) REFLEXD_INLINED { sums[way] = Splat(0); });
      for (int64_t i = first; i < end; ++i) {
        ForEachWay<kWays>([&](int way) REFLEXD_INLINED {
          sums[way] =
              sums[way] + hn::LoadU(kTag, x + i * width + j + way * kLanes);
        });
      }
      ForEachWay<kWays>([&](int way) REFLEXD_INLINED {
        float* const total = y + j + way * kLanes;
        hn::StoreU(sums[way] + hn::LoadU(kTag, total), kTag, total);
      });
    }
    for (; j < width; j += kLanes) {
      const int64_t left = width - j;
      Vec sum = Splat(0);
      for (int64_t i = first; i < end; ++i) {
        sum = sum + LoadUpTo(x + i * width + j, left);
      }
      StoreUpTo(sum + LoadUpTo(y + j, left), y + j, left);
    }
  }
}

template <int kLines>
HWY_INLINE void DotSomeLines(const float* x, int64_t depth,
                             const float* weights, float bias, float* y,
                             int64_t y_stride) {
  Vec sums[kLines];
  ForEachWay<kLines>([&](int line) REFLEXD_INLINED { sums[line] = Splat(0); });
  ForEachVector(depth, [&](int64_t i, int64_t count) REFLEXD_INLINED {
    const Vec w = LoadUpTo(weights + i, count);
    ForEachWay<kLines>([&](int line) REFLEXD_INLINED {
      sums[line] =
          hn::MulAdd(LoadUpTo(x + line * depth + i, count), w, sums[line]);
    });
  });
  ForEachWay<kLines>([&](int line) REFLEXD_INLINED {
    y[line * y_stride] = bias + hn::GetLane(hn::SumOfLanes(kTag, sums[line]));
  });
}

inline void DotLines(const float* x, int64_t lines, int64_t depth,
                     const float* weights, float bias, float* y,
                     int64_t y_stride) {
  int64_t i = 0;
  for (; i + kWays <= lines; i += kWays) {
    DotSomeLines<kWays>(x + i * depth, depth, weights, bias, y + i * y_stride,
                        y_stride);
  }
  for (; i < lines; ++i)
    DotSomeLines<1>(x + i * depth, depth, weights, bias, y + i * y_stride, 0);
}

inline void ExtremeOfLines(bool largest, const float* x, int64_t lines,
                           int64_t width, float* y) {
  const Vec sign = Splat(largest ? 1 : -1);
  if (width == 1) {
    const Vec first = Splat(*x);
    Vec best = first * sign;
    for (int64_t i = 0; i < lines; i += kLanes) {
      best = Maximum(best, LoadOr(first, x + i, lines - i) * sign);
    }
    *y = hn::AllTrue(kTag, best == best)
             ? hn::GetLane(hn::MaxOfLanes(kTag, best) * sign)
             : std::numeric_limits<float>::quiet_NaN();
    return;
  }
  for (int64_t j = 0; j < width; j += kLanes) {
    Vec best = Splat(-kInfinity);
    for (int64_t i = 0; i < lines; ++i) {
      best = Maximum(best, LoadUpTo(x + i * width + j, width - j) * sign);
    }
    StoreUpTo(best * sign, y + j, width - j);
  }
}

inline void Softmax(const ops::Softmax& op, const float* x, float* y) {
  const auto [lines, width, empty_is_zero] = op;
  const Vec lowest = Splat(-kInfinity);
  const int64_t last = (width - 1) / kLanes * kLanes;
  for (int64_t line = 0; line < lines; ++line, x += width, y += width) {
    // The last vector stays in a register, since a partial one is slow to move.
    Vec tail = LoadOr(lowest, x + last, width - last);
    Vec largest = tail;
    for (int64_t i = 0; i < last; i += kLanes) {
      largest = hn::Max(largest, hn::LoadU(kTag, x + i));
    }
    largest = hn::MaxOfLanes(kTag, largest);
    if (empty_is_zero) largest = hn::IfThenZeroElse(largest == lowest, largest);
    tail = Exp(tail - largest);
    Vec sum = tail;
    for (int64_t i = 0; i < last; i += kLanes) {
      const Vec e = Exp(hn::LoadU(kTag, x + i) - largest);
      hn::StoreU(e, kTag, y + i);
      sum = sum + e;
    }
    sum = hn::SumOfLanes(kTag, sum);
    const Vec scale = hn::IfThenZeroElse(sum == Splat(0), Splat(1) / sum);
    for (int64_t i = 0; i < last; i += kLanes) {
      hn::StoreU(hn::LoadU(kTag, y + i) * scale, kTag, y + i);
    }
    StoreUpTo(tail * scale, y + last, width - last);
  }
}

inline void AddCenteredProducts(const Centered& centered, const float* other,
                                float* y) {
  const auto [x, means, lines, width] = centered;
  for (int64_t first = 0; first < lines; first += kSumBlock) {
    const int64_t end = std::min(lines, first + kSumBlock) * width;
    for (int64_t j = 0; j < width; j += kLanes) {
      const int64_t left = width - j;
      const Vec mean = LoadUpTo(means + j, left);
      Vec sum = Splat(0);
      for (int64_t at = first * width + j; at < end; at += width) {
        const Vec deviation = LoadUpTo(x + at, left) - mean;
        sum = hn::MulAdd(
            deviation,
            other == nullptr ? deviation : LoadUpTo(other + at, left), sum);
      }
      StoreUpTo(sum + LoadUpTo(y + j, left), y + j, left);
    }
  }
}

inline void Rescale(const Centered& centered, const float* gain,
                    const float* shift, const float* other,
                    const float* other_gain, float* y) {
  const auto [x, mean, lines, width] = centered;
  for (int64_t start = 0; start < lines * width; start += width) {
    for (int64_t j = 0; j < width; j += kLanes) {
      const int64_t left = width - j;
      Vec result =
          hn::MulAdd(LoadUpTo(x + start + j, left) - LoadUpTo(mean + j, left),
                     LoadUpTo(gain + j, left), LoadUpTo(shift + j, left));
      if (other != nullptr) {
        result = hn::MulAdd(LoadUpTo(other + start + j, left),
                            LoadUpTo(other_gain + j, left), result);
      }
      StoreUpTo(result, y + start + j, left);
    }
  }
}

}  // namespace reflexd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
