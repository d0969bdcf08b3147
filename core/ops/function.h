#pragma once

// Free of library headers, so that device code can include it.

namespace reflexd {

// The elementwise functions of a, b and c. A NaN in gives a NaN out, except
// from a comparison, a power, and the side that kSelect does not take.
enum class Function {
  kIdentity,
  kSigmoid,
  kTanh,
  kRelu,
  kLeakyRelu,    // a, or alpha a below 0
  kElu,          // a, or alpha (exp a - 1) below 0
  kGelu,         // a/2 (1 + erf(a / sqrt 2))
  kGeluTanh,     // a/2 (1 + tanh(s (a + 0.044715 a^3))), s = kGeluTanhScale
  kGeluRltools,  // The same with s = kGeluRltoolsScale, half of the usual one.
  kFastTanh,     // t (27 + t^2) / (27 + 9 t^2), t = a clamped to [-3, 3]
  kSilu,
  kMish,
  kSoftplus,
  kExp,
  kLog,
  kSqrt,
  kAbs,
  kErf,
  kSin,
  kCos,
  kAsin,
  kAcos,
  kAtan,
  kFloor,
  kTrunc,
  kRound,  // A tie goes to the even number.

  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kPower,
  kMinimum,
  kMaximum,
  kFmod,
  kLess,  // 1 or 0, like the next two.
  kLessEqual,
  kEqual,
  // The gradient b, taken back through the function whose result was a.
  kReluGradient,
  kSigmoidGradient,
  kTanhGradient,

  kSelect,       // b where a is not 0, and otherwise c
  kClamp,        // a within [b, c]
  kStandardize,  // (a - b) c
  kMultiplyAdd,  // a b + c
};

inline constexpr int kFunctionCount =
    static_cast<int>(Function::kMultiplyAdd) + 1;

#ifdef __CUDACC__
#define REFLEXD_HOST_DEVICE __host__ __device__
#else
#define REFLEXD_HOST_DEVICE
#endif

REFLEXD_HOST_DEVICE constexpr int ArityOf(Function function) {
  return function < Function::kAdd ? 1 : function < Function::kSelect ? 2 : 3;
}

inline constexpr double kGeluTanhScale = 0.7978845608028654;  // sqrt(2 / pi)
inline constexpr double kGeluRltoolsScale = kGeluTanhScale / 2;
inline constexpr double kGeluCubic = 0.044715;

// A function with its setting.
struct Nonlinearity {
  Function function = Function::kIdentity;
  float alpha = 1;
};

}  // namespace reflexd
