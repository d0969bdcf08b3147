// The elementwise functions, for kernels-inl.h. Each keeps NaN.

#include <cmath>

#include "core/layers/activation_function.h"

namespace reflexd::cuda {
namespace {

REFLEXD_DEVICE float Clamp(float x, float lower, float upper) {
  return x < lower ? lower : (x > upper ? upper : x);
}

REFLEXD_DEVICE float Logistic(float x) { return 1 / (1 + expf(-x)); }

REFLEXD_DEVICE float RationalTanh(float x) {
  const float c = Clamp(x, -3, 3);
  return c * (27 + c * c) / (27 + 9 * c * c);
}

// (1 + tanh u) / 2 is the logistic of 2u, which does not cancel when u < 0.
REFLEXD_DEVICE float GeluByTanh(float x, float scale) {
  constexpr auto kCubic = static_cast<float>(kGeluCubic);
  return x * Logistic(2 * scale * (x + kCubic * x * x * x));
}

REFLEXD_DEVICE float Apply(Nonlinearity f, float x) {
  switch (f.function) {
    case ActivationFunction::kSigmoid:
      return Logistic(x);
    case ActivationFunction::kTanh:
      return tanhf(x);
    case ActivationFunction::kRelu:
      return x < 0 ? 0 : x;
    case ActivationFunction::kElu:
      return x > 0 ? x : f.alpha * expm1f(x);
    case ActivationFunction::kGelu:
      return x / 2 * erfcf(x * -0.70710678F);
    case ActivationFunction::kGeluTanh:
      return GeluByTanh(x, static_cast<float>(kGeluTanhScale));
    case ActivationFunction::kGeluRltools:
      return GeluByTanh(x, static_cast<float>(kGeluRltoolsScale));
    case ActivationFunction::kFastTanh:
      return RationalTanh(x);
    case ActivationFunction::kIdentity:
    case ActivationFunction::kSoftmax:
      break;
  }
  return x;
}

}  // namespace
}  // namespace reflexd::cuda
