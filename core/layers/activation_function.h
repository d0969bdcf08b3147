#pragma once

// Free of library headers, so that device code can include it.

namespace reflexd {

enum class ActivationFunction {
  kIdentity,
  kSigmoid,
  kTanh,
  kRelu,     // Keeps NaN.
  kSoftmax,  // Over the last axis; the only one that is not elementwise.
  kElu,
  kGelu,         // x/2 (1 + erf(x / sqrt 2))
  kGeluTanh,     // x/2 (1 + tanh(a (x + 0.044715 x^3))), a = kGeluTanhScale
  kGeluRltools,  // The same with a = kGeluRltoolsScale, half of the usual one.
  kFastTanh,     // c (27 + c^2) / (27 + 9 c^2), c = x clamped to [-3, 3]
};

inline constexpr double kGeluTanhScale = 0.7978845608028654;  // sqrt(2 / pi)
inline constexpr double kGeluRltoolsScale = kGeluTanhScale / 2;
inline constexpr double kGeluCubic = 0.044715;

// A function with its setting.
struct Nonlinearity {
  ActivationFunction function = ActivationFunction::kIdentity;
  float alpha = 1;  // ELU's scale for negative inputs.
};

}  // namespace reflexd
