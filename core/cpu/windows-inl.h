// Pooling and depthwise convolution, a vector of channels at a time.
//
// Highway includes this file once for each instruction set.
#if defined(REFLEXD_CPU_WINDOWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef REFLEXD_CPU_WINDOWS_INL_H_
#undef REFLEXD_CPU_WINDOWS_INL_H_
#else
#define REFLEXD_CPU_WINDOWS_INL_H_
#endif

#include <limits>

#include "core/cpu/kernels.h"
#include "core/cpu/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reflexd::cpu::HWY_NAMESPACE {

inline void Depthwise(const DepthwiseWindow& window) {
  const auto [x, taps, weights, channels, bias, addend, y] = window;
  for (int64_t c = 0; c < channels; c += kLanes) {
    const int64_t left = channels - c;
    Vec sum = bias == nullptr ? Splat(0) : LoadUpTo(bias + c, left);
    const float* w = weights + c;
    for (const int64_t tap : taps) {
      sum = hn::MulAdd(LoadUpTo(x + tap + c, left), LoadUpTo(w, left), sum);
      w += channels;
    }
    if (addend != nullptr) sum = sum + LoadUpTo(addend + c, left);
    StoreUpTo(sum, y + c, left);
  }
}

template <bool kMax, bool kIndexed>
HWY_NOINLINE void PoolLine(const ops::Pool& pool, const float* image,
                           int64_t line, float* y, float* indices) {
  const ops::Pool op = pool;  // A copy that the stores cannot alias.
  const ops::Taps down = op.height.At(line);
  for (int64_t column = 0; column < op.width.out; ++column) {
    const ops::Taps across = op.width.At(column);
    const int64_t corner = down.first * op.width.in + across.first;
    const Vec divisor = Splat(
        static_cast<float>(op.method == ops::Pool::Method::kAverageWithPadding
                               ? down.padded * across.padded
                               : down.count * across.count));
    for (int64_t c = 0; c < op.channels; c += kLanes) {
      const int64_t left = op.channels - c;
      Vec result = Splat(kMax ? -std::numeric_limits<float>::infinity() : 0);
      Vec winner = Splat(static_cast<float>(corner));
      for (int64_t u = 0; u < down.count; ++u) {
        int64_t cell = corner + u * op.height.dilation * op.width.in;
        Vec sum = Splat(0);
        for (int64_t v = 0; v < across.count; ++v, cell += op.width.dilation) {
          const Vec x = LoadUpTo(image + cell * op.channels + c, left);
          if constexpr (kMax) {
            const auto wins = hn::Or(x > result, hn::IsNaN(x));
            result = hn::IfThenElse(wins, x, result);
            if constexpr (kIndexed) {
              winner =
                  hn::IfThenElse(wins, Splat(static_cast<float>(cell)), winner);
            }
          } else {
            sum = sum + x;
          }
        }
        if constexpr (!kMax) result = result + sum;
      }
      const int64_t at = column * op.channels + c;
      StoreUpTo(kMax ? result : result / divisor, y + at, left);
      if constexpr (kIndexed) StoreUpTo(winner, indices + at, left);
    }
  }
}

inline void Pool(const ops::Pool& op, const float* image, int64_t line,
                 float* y, float* indices) {
  if (op.method != ops::Pool::Method::kMax) {
    PoolLine<false, false>(op, image, line, y, indices);
  } else if (indices == nullptr) {
    PoolLine<true, false>(op, image, line, y, indices);
  } else {
    PoolLine<true, true>(op, image, line, y, indices);
  }
}

}  // namespace reflexd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
