// Sums and extremes along an axis, and the normalizations made of them.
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
    for (int64_t j = 0; j < width; j += kLanes) {
      const int64_t left = width - j;
      Vec sum = Splat(0);
      for (int64_t i = first; i < end; ++i) {
        sum = sum + LoadUpTo(x + i * width + j, left);
      }
      StoreUpTo(sum + LoadUpTo(y + j, left), y + j, left);
    }
  }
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

inline void LayerNorm(const ops::LayerNorm& op, const float* x,
                      const float* gamma, const float* beta, float* y) {
  const auto [lines, width, epsilon] = op;
  const Vec share = Splat(1 / static_cast<float>(width));
  for (int64_t line = 0; line < lines; ++line, x += width, y += width) {
    const Vec mean = Splat(SumOfLine(x, width)) * share;
    Vec sum = Splat(0);
    Vec squares = Splat(0);
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec deviation = LoadOr(mean, x + i, width - i) - mean;
      sum = sum + deviation;
      squares = hn::MulAdd(deviation, deviation, squares);
    }
    // What rounding left out of the mean, which counts at a large offset.
    const Vec rest = hn::SumOfLanes(kTag, sum) * share;
    const Vec spread = hn::SumOfLanes(kTag, squares) * share - rest * rest;
    // NaN after an overflow, which would otherwise pass for a line of zeros.
    const Vec one = hn::MulAdd(spread, Splat(0), Splat(1));
    const Vec scale = one / hn::Sqrt(Relu(spread) + Splat(epsilon));
    for (int64_t i = 0; i < width; i += kLanes) {
      const int64_t left = width - i;
      StoreUpTo(hn::MulAdd((LoadUpTo(x + i, left) - mean - rest) * scale,
                           LoadUpTo(gamma + i, left), LoadUpTo(beta + i, left)),
                y + i, left);
    }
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
