// Kernels without sums over weights: activations, scaling and row copies.
//
// Highway includes this file once for each instruction set.
#if defined(REFLEXD_CPU_ELEMENTWISE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef REFLEXD_CPU_ELEMENTWISE_INL_H_
#undef REFLEXD_CPU_ELEMENTWISE_INL_H_
#else
#define REFLEXD_CPU_ELEMENTWISE_INL_H_
#endif

#include <algorithm>
#include <limits>
#include <utility>

#include "core/cpu/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reflexd::cpu::HWY_NAMESPACE {

// `rows` stretches of `width` floats. x and y may be the same.
struct Region {
  const float* x;
  int64_t x_stride;
  float* y;
  int64_t y_stride;
  int64_t rows;
  int64_t width;
};

template <ActivationFunction kFunction>
HWY_INLINE Vec Apply(Vec x, float alpha) {
  using enum ActivationFunction;
  if constexpr (kFunction == kSigmoid) return Sigmoid(x);
  if constexpr (kFunction == kTanh) return Tanh(x);
  if constexpr (kFunction == kRelu) return Relu(x);
  if constexpr (kFunction == kElu) return Elu(x, alpha);
  if constexpr (kFunction == kGelu) return Gelu(x);
  if constexpr (kFunction == kGeluTanh) return GeluByTanh(x, kGeluTanhScale);
  if constexpr (kFunction == kGeluRltools) {
    return GeluByTanh(x, kGeluRltoolsScale);
  }
  if constexpr (kFunction == kFastTanh) return FastTanh(x);
  return x;
}

template <ActivationFunction kFunction>
HWY_NOINLINE void Map(Region region, float alpha = 1) {
  if (region.x_stride == region.width && region.y_stride == region.width) {
    region.width *= std::exchange(region.rows, 1);
  }
  for (int64_t row = 0; row < region.rows; ++row) {
    const float* x = region.x + row * region.x_stride;
    float* y = region.y + row * region.y_stride;
    for (int64_t i = 0; i < region.width; i += kLanes) {
      const int64_t left = region.width - i;
      StoreUpTo(Apply<kFunction>(LoadUpTo(x + i, left), alpha), y + i, left);
    }
  }
}

inline void Softmax(const Region& region) {
  const int64_t width = region.width;
  for (int64_t row = 0; row < region.rows; ++row) {
    const float* x = region.x + row * region.x_stride;
    float* y = region.y + row * region.y_stride;
    Vec largest = Splat(-std::numeric_limits<float>::infinity());
    for (int64_t i = 0; i < width; i += kLanes) {
      const int64_t count = std::min(width - i, kLanes);
      largest =
          hn::IfThenElse(hn::FirstN(kTag, count),
                         hn::Max(largest, LoadUpTo(x + i, count)), largest);
    }
    largest = hn::MaxOfLanes(kTag, largest);
    Vec sum = Splat(0);
    for (int64_t i = 0; i < width; i += kLanes) {
      const int64_t count = std::min(width - i, kLanes);
      const Vec e = Exp(LoadUpTo(x + i, count) - largest);
      StoreUpTo(e, y + i, count);
      sum = sum + hn::IfThenElseZero(hn::FirstN(kTag, count), e);
    }
    sum = hn::SumOfLanes(kTag, sum);
    for (int64_t i = 0; i < width; i += kLanes) {
      StoreUpTo(LoadUpTo(y + i, width - i) / sum, y + i, width - i);
    }
  }
}

inline void ActivateRegion(Nonlinearity f, const Region& region) {
  using enum ActivationFunction;
  switch (f.function) {
    case kIdentity:
      return Map<kIdentity>(region);
    case kSigmoid:
      return Map<kSigmoid>(region);
    case kTanh:
      return Map<kTanh>(region);
    case kRelu:
      return Map<kRelu>(region);
    case kSoftmax:
      return Softmax(region);
    case kElu:
      return Map<kElu>(region, f.alpha);
    case kGelu:
      return Map<kGelu>(region);
    case kGeluTanh:
      return Map<kGeluTanh>(region);
    case kGeluRltools:
      return Map<kGeluRltools>(region);
    case kFastTanh:
      return Map<kFastTanh>(region);
  }
}

inline void Activate(Nonlinearity f, const float* x, int64_t rows,
                     int64_t width, float* y) {
  ActivateRegion(f, {x, width, y, width, rows, width});
}

inline void Squash(const float* x, int64_t rows, int64_t width, float* y) {
  Map<ActivationFunction::kTanh>({x, 2 * width, y, width, rows, width});
}

HWY_INLINE Vec ShiftAndScale(Vec x, Vec mean, Vec scale) {
  return (x - mean) * scale;
}

// y = kFunction(x, a, b), where a and b hold one value for each feature.
template <Vec (*kFunction)(Vec, Vec, Vec)>
void MapFeatures(const float* a, const float* b, const float* x, int64_t rows,
                 int64_t width, float* y) {
  for (int64_t i = 0; i < width; i += kLanes) {
    const int64_t left = width - i;
    const Vec first = LoadUpTo(a + i, left);
    const Vec second = LoadUpTo(b + i, left);
    for (int64_t at = i; at < rows * width; at += width) {
      StoreUpTo(kFunction(LoadUpTo(x + at, left), first, second), y + at, left);
    }
  }
}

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

}  // namespace reflexd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
