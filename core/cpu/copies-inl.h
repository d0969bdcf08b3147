// Kernels that only move values.
//
// Highway includes this file once for each instruction set.
#if defined(REFLEXD_CPU_COPIES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef REFLEXD_CPU_COPIES_INL_H_
#undef REFLEXD_CPU_COPIES_INL_H_
#else
#define REFLEXD_CPU_COPIES_INL_H_
#endif

#include "core/cpu/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reflexd::cpu::HWY_NAMESPACE {

// Returns whether all that it copied is finite.
HWY_INLINE bool Copy(const float* x, int64_t count, float* y) {
  // x * 0 is NaN for a non-finite x and otherwise a zero, and so is an OR of
  // such products.
  Vec poison = Splat(0);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec v = LoadUpTo(x + i, count - i);
    StoreUpTo(v, y + i, count - i);
    poison = hn::Or(poison, v * Splat(0));
  }
  return hn::AllTrue(kTag, poison == Splat(0));
}

inline void Gather(float* const* from, int64_t offset, int64_t rows,
                   int64_t width, float* y) {
  for (int64_t row = 0; row < rows; ++row) {
    Copy(from[row] + offset, width, y + row * width);
  }
}

inline void Scatter(const float* x, int64_t rows, int64_t width,
                    float* const* to, int64_t offset, uint8_t* finite) {
  for (int64_t row = 0; row < rows; ++row) {
    if (!Copy(x + row * width, width, to[row] + offset)) finite[row] = 0;
  }
}

inline void Emit(const float* x, int64_t rows, int64_t width, float* y,
                 uint8_t* finite) {
  if (Copy(x, rows * width, y)) return;
  for (int64_t row = 0; row < rows; ++row) {
    if (!Copy(x + row * width, width, y + row * width)) finite[row] = 0;
  }
}

HWY_INLINE void TransposeFourByFour(const float* x, int64_t x_stride, float* y,
                                    int64_t y_stride) {
#if HWY_TARGET == HWY_SCALAR
  for (int i = 0; i < 16; ++i) {
    y[i % 4 * y_stride + i / 4] = x[i / 4 * x_stride + i % 4];
  }
#else
  const hn::Full128<float> four;
  const auto a = hn::LoadU(four, x);
  const auto b = hn::LoadU(four, x + x_stride);
  const auto c = hn::LoadU(four, x + 2 * x_stride);
  const auto d = hn::LoadU(four, x + 3 * x_stride);
  const auto ac_low = hn::InterleaveLower(four, a, c);
  const auto bd_low = hn::InterleaveLower(four, b, d);
  const auto ac_high = hn::InterleaveUpper(four, a, c);
  const auto bd_high = hn::InterleaveUpper(four, b, d);
  hn::StoreU(hn::InterleaveLower(four, ac_low, bd_low), four, y);
  hn::StoreU(hn::InterleaveUpper(four, ac_low, bd_low), four, y + y_stride);
  hn::StoreU(hn::InterleaveLower(four, ac_high, bd_high), four,
             y + 2 * y_stride);
  hn::StoreU(hn::InterleaveUpper(four, ac_high, bd_high), four,
             y + 3 * y_stride);
#endif
}

// Makes pixels of an image's three planes, too few for blocks of four.
HWY_INLINE void InterleaveThree(const float* x, int64_t x_stride, int64_t width,
                                float* y) {
  int64_t j = 0;
  for (; j + kLanes <= width; j += kLanes) {
    hn::StoreInterleaved3(
        hn::LoadU(kTag, x + j), hn::LoadU(kTag, x + x_stride + j),
        hn::LoadU(kTag, x + 2 * x_stride + j), kTag, y + 3 * j);
  }
  for (; j < width; ++j) {
    for (int i = 0; i < 3; ++i) y[3 * j + i] = x[i * x_stride + j];
  }
}

inline void Transpose(const float* x, int64_t x_stride, int64_t lines,
                      int64_t width, float* y, int64_t y_stride) {
  if (lines == 3 && y_stride == 3)
    return InterleaveThree(x, x_stride, width, y);
  const int64_t whole_lines = lines / 4 * 4;
  const int64_t whole_width = width / 4 * 4;
  // Bands keep the cache lines that are being filled few.
  constexpr int64_t kBand = 64;
  for (int64_t band = 0; band < whole_width; band += kBand) {
    const int64_t end = HWY_MIN(band + kBand, whole_width);
    for (int64_t i = 0; i < whole_lines; i += 4) {
      for (int64_t j = band; j < end; j += 4) {
        TransposeFourByFour(x + i * x_stride + j, x_stride,
                            y + j * y_stride + i, y_stride);
      }
    }
  }
  for (int64_t i = whole_lines; i < lines; ++i) {
    for (int64_t j = 0; j < whole_width; ++j) {
      y[j * y_stride + i] = x[i * x_stride + j];
    }
  }
  for (int64_t j = whole_width; j < width; ++j) {
    for (int64_t i = 0; i < lines; ++i) {
      y[j * y_stride + i] = x[i * x_stride + j];
    }
  }
}

}  // namespace reflexd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
