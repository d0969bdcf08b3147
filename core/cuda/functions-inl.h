// The elementwise functions of core/ops/function.h, for kernels-inl.h.

#include <cmath>

#include "core/ops/function.h"

namespace reflexd::cuda {
namespace {

REFLEXD_DEVICE bool IsNan(float x) { return std::isnan(x); }

// Unlike fmaxf, it keeps NaN.
REFLEXD_DEVICE float Larger(float a, float b) {
  return a > b || IsNan(a) ? a : b;
}

REFLEXD_DEVICE float Clamp(float x, float lower, float upper) {
  return x < lower ? lower : (x > upper ? upper : x);
}

REFLEXD_DEVICE float Logistic(float x) { return 1 / (1 + expf(-x)); }

REFLEXD_DEVICE float Softplus(float x) {
  return (x > 0 ? x : 0) + log1pf(expf(-fabsf(x)));
}

REFLEXD_DEVICE float RationalTanh(float x) {
  const float c = Clamp(x, -3, 3);
  return c * (27 + c * c) / (27 + 9 * c * c);
}

// (1 + tanh u) / 2 is the logistic of 2u, which does not cancel when u < 0.
REFLEXD_DEVICE float GeluByTanh(float x, float scale) {
  constexpr auto kCubic = static_cast<float>(kGeluCubic);
  return x * Logistic(2 * scale * (x + kCubic * x * x * x));
}

// Long, so a kernel has one copy of it.
REFLEXD_DEVICE_CALL float Evaluate(Function function, float alpha, float a,
                                   float b, float c) {
  using F = Function;
  constexpr auto kUsualScale = static_cast<float>(kGeluTanhScale);
  constexpr auto kRltoolsScale = static_cast<float>(kGeluRltoolsScale);
  // clang-format off
  switch (function) {
    case F::kIdentity: return a;
    case F::kSigmoid: return Logistic(a);
    case F::kTanh: return tanhf(a);
    case F::kRelu: return a < 0 ? 0 : a;
    case F::kLeakyRelu: return a < 0 ? alpha * a : a;
    case F::kElu: return a > 0 ? a : alpha * expm1f(a);
    case F::kGelu: return a / 2 * erfcf(a * -0.70710678F);
    case F::kGeluTanh: return GeluByTanh(a, kUsualScale);
    case F::kGeluRltools: return GeluByTanh(a, kRltoolsScale);
    case F::kFastTanh: return RationalTanh(a);
    case F::kSilu: return a * Logistic(a);
    case F::kMish: return a * tanhf(Softplus(a));
    case F::kSoftplus: return Softplus(a);
    case F::kExp: return expf(a);
    case F::kLog: return logf(a);
    case F::kSqrt: return sqrtf(a);
    case F::kAbs: return fabsf(a);
    case F::kErf: return erff(a);
    case F::kSin: return sinf(a);
    case F::kCos: return cosf(a);
    case F::kAsin: return asinf(a);
    case F::kAcos: return acosf(a);
    case F::kAtan: return atanf(a);
    case F::kFloor: return floorf(a);
    case F::kTrunc: return truncf(a);
    case F::kRound: return rintf(a);
    case F::kAdd: return a + b;
    case F::kSubtract: return a - b;
    case F::kMultiply: return a * b;
    case F::kDivide: return a / b;
    case F::kPower: return powf(a, b);
    case F::kMinimum: return a < b || IsNan(a) ? a : b;
    case F::kMaximum: return Larger(a, b);
    case F::kFmod: return fmodf(a, b);
    case F::kLess: return a < b ? 1 : 0;
    case F::kLessEqual: return a <= b ? 1 : 0;
    case F::kEqual: return a == b ? 1 : 0;
    case F::kReluGradient: return a <= 0 ? 0 : b;
    case F::kSigmoidGradient: return b * a * (1 - a);
    case F::kTanhGradient: return b * fmaf(-a, a, 1);
    case F::kSelect: return a != 0 ? b : c;
    case F::kClamp: return Clamp(a, b, c);
    case F::kStandardize: return (a - b) * c;
    case F::kMultiplyAdd: return fmaf(a, b, c);
  }
  // clang-format on
  return NAN;
}

// For a function of one argument.
REFLEXD_DEVICE float Apply(Nonlinearity f, float x) {
  if (f.function == Function::kIdentity) return x;
  if (f.function == Function::kRelu) return x < 0 ? 0 : x;
  return Evaluate(f.function, f.alpha, x, 0, 0);
}

}  // namespace
}  // namespace reflexd::cuda
