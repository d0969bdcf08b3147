// Elementwise functions that policies seldom use. Highway approximates them
// over a range, and the C library takes the lanes outside it.
//
// Highway includes this file once for each instruction set.
#if defined(REFLEXD_CPU_RARE_MATH_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef REFLEXD_CPU_RARE_MATH_INL_H_
#undef REFLEXD_CPU_RARE_MATH_INL_H_
#else
#define REFLEXD_CPU_RARE_MATH_INL_H_
#endif

#include <hwy/contrib/math/math-inl.h>

#include <cmath>
#include <limits>

#include "core/cpu/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reflexd::cpu::HWY_NAMESPACE {

// Replaces the lanes of y that are not `right` with exact(a, b).
HWY_NOINLINE Vec Mend(Vec y, hn::Mask<Tag> right, Vec a, Vec b,
                      float (*exact)(float, float)) {
  if (hn::AllTrue(kTag, right)) return y;
  HWY_ALIGN float first[kLanes];
  HWY_ALIGN float second[kLanes];
  hn::Store(a, kTag, first);
  hn::Store(b, kTag, second);
  for (int64_t i = 0; i < kLanes; ++i) first[i] = exact(first[i], second[i]);
  return hn::IfThenElse(right, y, hn::Load(kTag, first));
}

template <float (*kExact)(float)>
HWY_INLINE Vec MendOutside(Vec y, Vec x, float lowest, float highest) {
  return Mend(y, hn::And(x >= Splat(lowest), x <= Splat(highest)), x, x,
              [](float a, float) { return kExact(a); });
}

HWY_INLINE Vec WholeExp(Vec x) {
  return MendOutside<::expf>(ExpMinus<0>(x), x, -kExpLimit, kExpLimit);
}

HWY_INLINE Vec Log(Vec x) {
  using Limits = std::numeric_limits<float>;
  return MendOutside<::logf>(hn::Log(kTag, x), x, Limits::min(), Limits::max());
}

// Further out, reducing the angle costs digits.
constexpr float kAngleLimit = 100;

HWY_INLINE Vec Within(Vec x, float limit) {
  return hn::IfThenElseZero(hn::Abs(x) <= Splat(limit), x);
}

HWY_INLINE Vec Sin(Vec x) {
  return MendOutside<::sinf>(hn::Sin(kTag, Within(x, kAngleLimit)), x,
                             -kAngleLimit, kAngleLimit);
}

HWY_INLINE Vec Cos(Vec x) {
  return MendOutside<::cosf>(hn::Cos(kTag, Within(x, kAngleLimit)), x,
                             -kAngleLimit, kAngleLimit);
}

HWY_INLINE Vec Asin(Vec x) {
  return MendOutside<::asinf>(hn::Asin(kTag, x), x, -1, 1);
}

HWY_INLINE Vec Acos(Vec x) {
  return MendOutside<::acosf>(hn::Acos(kTag, x), x, -1, 1);
}

HWY_INLINE Vec Atan(Vec x) {
  return MendOutside<::atanf>(hn::Atan(kTag, x), x, -1e30F, 1e30F);
}

HWY_INLINE Vec Power(Vec a, Vec b) {
  return Mend(a * a, b == Splat(2), a, b, ::powf);
}

HWY_INLINE Vec Fmod(Vec a, Vec b) {
  return Mend(a, hn::Abs(a) < hn::Abs(b), a, b, ::fmodf);
}

HWY_INLINE Vec Softplus(Vec x) {
  return Relu(x) + hn::Log1p(kTag, Exp(hn::Neg(hn::Abs(x))));
}

// With e = exp(x), tanh(softplus(x)) is e (e + 2) / (e (e + 2) + 2).
HWY_INLINE Vec Mish(Vec x) {
  const Vec e = Exp(Clamp(x, Splat(-2 * kExpLimit), Splat(20)));
  const Vec n = e * (e + Splat(2));
  return x * (n / (n + Splat(2)));
}

HWY_INLINE Vec Erf(Vec x) {
  const Vec series = x * Splat(1.12837917F) *
                     Polynomial(x * x, 1.0F, -1.0F / 3, 1.0F / 10, -1.0F / 42,
                                1.0F / 216, -1.0F / 1320);
  const Vec far =
      hn::MulAdd(NormalTail(x * Splat(1.41421356F)), Splat(-2), Splat(1));
  return hn::IfThenElse(hn::Abs(x) < Splat(0.5F), series, hn::CopySign(far, x));
}

}  // namespace reflexd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
