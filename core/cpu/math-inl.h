// Vector types, partial loads and stores, and elementwise functions.
//
// Highway includes this file once for each instruction set.
#if defined(REFLEXD_CPU_MATH_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef REFLEXD_CPU_MATH_INL_H_
#undef REFLEXD_CPU_MATH_INL_H_
#else
#define REFLEXD_CPU_MATH_INL_H_
#endif

#include <hwy/highway.h>

#include <cstdint>

#include "core/ops/function.h"

HWY_BEFORE_NAMESPACE();
namespace reflexd::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Tag = hn::ScalableTag<float>;
using Vec = hn::Vec<Tag>;
constexpr Tag kTag;
constexpr int64_t kLanes = hn::MaxLanes(kTag);

HWY_INLINE Vec Splat(float x) { return hn::Set(kTag, x); }

// Loads min(count, kLanes) floats and zeroes the other lanes.
HWY_INLINE Vec LoadUpTo(const float* from, int64_t count) {
  if (count >= kLanes) return hn::LoadU(kTag, from);
#if HWY_MEM_OPS_MIGHT_FAULT
  HWY_ALIGN float lanes[kLanes] = {};
#pragma GCC unroll 16
  for (int64_t i = 0; i < kLanes - 1; ++i) {
    if (i < count) lanes[i] = from[i];
  }
  return hn::Load(kTag, lanes);
#else
  return hn::MaskedLoad(hn::FirstN(kTag, count), kTag, from);
#endif
}

HWY_INLINE void StoreUpTo(Vec v, float* to, int64_t count) {
  if (count >= kLanes) return hn::StoreU(v, kTag, to);
#if HWY_MEM_OPS_MIGHT_FAULT
  HWY_ALIGN float lanes[kLanes];
  hn::Store(v, kTag, lanes);
#pragma GCC unroll 16
  for (int64_t i = 0; i < kLanes - 1; ++i) {
    if (i < count) to[i] = lanes[i];
  }
#else
  hn::BlendedStore(v, hn::FirstN(kTag, count), kTag, to);
#endif
}

// Keeps NaN.
HWY_INLINE Vec Clamp(Vec x, Vec lower, Vec upper) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE4
  // These instructions return their second operand if either is NaN.
  return hn::Min(upper, hn::Max(lower, x));
#else
  return hn::IfThenElse(x < lower, lower, hn::IfThenElse(x > upper, upper, x));
#endif
}

// These two keep NaN.
HWY_INLINE Vec Minimum(Vec a, Vec b) {
  return hn::IfThenElse(hn::Or(a < b, hn::IsNaN(a)), a, b);
}
HWY_INLINE Vec Maximum(Vec a, Vec b) {
  return hn::IfThenElse(hn::Or(a > b, hn::IsNaN(a)), a, b);
}

// From 2^23 on a float has no fraction, so adding that rounds, ties to even.
HWY_INLINE Vec RoundToEven(Vec x) {
  const Vec shift = Splat(0x1p23F);
  const Vec size = hn::Abs(x);
  return hn::IfThenElse(size < shift, hn::CopySign(size + shift - shift, x), x);
}

// c0 + c1 x + c2 x^2 + ...
template <typename... Rest>
HWY_INLINE Vec Polynomial(Vec x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return Splat(c0);
  } else {
    return hn::MulAdd(Polynomial(x, rest...), x, Splat(c0));
  }
}

// Beyond this, exp(x) or its reciprocal is no normal float.
constexpr float kExpLimit = 87;

// exp(x) - minus, for minus of 0 or 1, to about one unit in the last place.
// x is clamped to kExpLimit.
template <int kMinus>
HWY_INLINE Vec ExpMinus(Vec x) {
  x = Clamp(x, Splat(-kExpLimit), Splat(kExpLimit));
  // x = n ln 2 + r. Adding the shift rounds, and leaves n + 127 in the low
  // bits. ln 2 is split so that n times its first part is exact.
  const Vec shift = Splat(0x1.8p23F + 127);
  const Vec shifted = hn::MulAdd(x, Splat(1.44269504F), shift);
  const Vec n = shifted - shift;
  const Vec r = hn::MulAdd(n, Splat(2.12194440e-4F),
                           hn::MulAdd(n, Splat(-0.693359375F), x));
  const Vec power = hn::BitCast(
      kTag, hn::ShiftLeft<23>(hn::BitCast(hn::RebindToSigned<Tag>(), shifted)));
  // A minimax fit of exp(r) - 1 on |r| <= ln(2) / 2; relative error 1.3e-8.
  // It is evaluated in two halves, which shortens a lone row's wait.
  const Vec square = r * r;
  const Vec high = hn::MulAdd(square, Splat(0.0013882524F),
                              Polynomial(r, 0.041667201F, 0.0083665410F));
  const Vec tail =
      hn::MulAdd(square, high, Polynomial(r, 0.49999997F, 0.16666543F));
  const Vec base = kMinus == 0 ? power : power - Splat(kMinus);
  return hn::MulAdd(power, hn::MulAdd(square, tail, r), base);
}

// Zero where ExpMinus would clamp from below.
HWY_INLINE Vec Exp(Vec x) {
  return hn::IfThenZeroElse(x < Splat(-kExpLimit), ExpMinus<0>(x));
}

HWY_INLINE Vec Sigmoid(Vec x) {
  return Splat(1) / (Splat(1) + ExpMinus<0>(hn::Neg(x)));
}

HWY_INLINE Vec Tanh(Vec x) {
  const Vec e = ExpMinus<1>(x + x);
  return e / (e + Splat(2));
}

HWY_INLINE Vec FastTanh(Vec x) {
  const Vec c = Clamp(x, Splat(-3), Splat(3));
  const Vec square = c * c;
  return c * (square + Splat(27)) / hn::MulAdd(square, Splat(9), Splat(27));
}

HWY_INLINE Vec FastSigmoid(Vec x) {
  return hn::MulAdd(FastTanh(x * Splat(0.5F)), Splat(0.5F), Splat(0.5F));
}

HWY_INLINE Vec Relu(Vec x) { return hn::IfThenZeroElse(x < Splat(0), x); }

HWY_INLINE Vec Elu(Vec x, float alpha) {
  return hn::IfThenElse(x > Splat(0), x, Splat(alpha) * ExpMinus<1>(x));
}

// The normal distribution's tail beyond |x| is exp(-x^2 / 2) times a smooth
// function of t, here a minimax fit with absolute error 1.9e-8.
HWY_INLINE Vec NormalTail(Vec x) {
  const Vec t = Splat(1) / hn::MulAdd(hn::Abs(x), Splat(0.3F), Splat(1));
  return Exp(Splat(-0.5F) * x * x) * t *
         Polynomial(t, 0.12202417F, 0.093393765F, 0.22743429F, -0.18972014F,
                    0.40926147F, -0.18801719F, 0.025623618F);
}

HWY_INLINE Vec Gelu(Vec x) {
  const Vec tail = NormalTail(x);
  return x * hn::IfThenElse(x < Splat(0), tail, Splat(1) - tail);
}

// x sigmoid(z)
HWY_INLINE Vec Gated(Vec x, Vec z) {
  return x * hn::IfThenZeroElse(z < Splat(-kExpLimit), Sigmoid(z));
}

// (1 + tanh(y)) / 2 is sigmoid(2 y).
HWY_INLINE Vec GeluByTanh(Vec x, double scale) {
  const Vec z = Splat(static_cast<float>(2 * scale)) *
                hn::MulAdd(Splat(kGeluCubic) * x * x, x, x);
  return Gated(x, z);
}

}  // namespace reflexd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
