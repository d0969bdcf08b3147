#include "core/train/function_gradients.h"

#include <numbers>

namespace reflexd::train {
namespace {

using ops::Apply;
using ops::Term;

Term Of(Function function, const Term& x) { return Apply(function, {x}); }
Term Zero(const Term& x) { return Scalar(x, 0); }
Term Equal(const Term& a, const Term& b) {
  return Apply(Function::kEqual, {a, b});
}
Term AtMost(const Term& a, const Term& b) {
  return Apply(Function::kLessEqual, {a, b});
}

Term GeluByTanhSlope(const Term& x, double scale) {
  const Term square = x * x;
  const Term t =
      Of(Function::kTanh, x * (square * (scale * kGeluCubic) + scale));
  const Term inner = x * (square * (3 * scale * kGeluCubic) + scale);
  return (Apply(Function::kTanhGradient, {t, inner}) + t + 1) * 0.5;
}

std::optional<Term> UnaryGradient(Nonlinearity f, const Term& x, const Term& y,
                                  const Term& dy) {
  using enum Function;
  using std::numbers::inv_sqrtpi;
  using std::numbers::sqrt2;
  switch (f.function) {
    case kIdentity:
      return dy;
    case kSigmoid:
      return Apply(kSigmoidGradient, {y, dy});
    case kTanh:
      return Apply(kTanhGradient, {y, dy});
    case kRelu:
      return Apply(kReluGradient, {y, dy});
    case kLeakyRelu:
      return Select(Less(Zero(x), x), dy, dy * f.alpha);
    case kElu:
      if (f.alpha == 1)
        return Apply(kMultiplyAdd, {Apply(kMinimum, {y, Zero(y)}), dy, dy});
      return Select(Less(Zero(x), x), dy, dy * (y + f.alpha));
    case kGelu:
      return dy * ((Of(kErf, x * (1 / sqrt2)) + 1) * 0.5 +
                   x * Of(kExp, x * x * -0.5) * (inv_sqrtpi / sqrt2));
    case kGeluTanh:
      return dy * GeluByTanhSlope(x, kGeluTanhScale);
    case kGeluRltools:
      return dy * GeluByTanhSlope(x, kGeluRltoolsScale);
    case kFastTanh: {
      const Term square = Apply(kMinimum, {x * x, Scalar(x, 9)});
      const Term root = (square + -9) / (square * 3 + 9);
      return dy * root * root;
    }
    case kSilu: {
      const Term s = Of(kSigmoid, x);
      return dy * (s + Apply(kSigmoidGradient, {s, x}));
    }
    case kMish: {
      const Term t = Of(kTanh, Of(kSoftplus, x));
      return dy * (t + Apply(kTanhGradient, {t, x * Of(kSigmoid, x)}));
    }
    case kSoftplus:
      return dy * Of(kSigmoid, x);
    case kExp:
      return dy * y;
    case kLog:
      return dy / x;
    case kSqrt:
      return dy * 0.5 / y;
    case kAbs:
      return dy * (Less(Zero(x), x) - Less(x, Zero(x)));
    case kErf:
      return dy * Of(kExp, -(x * x)) * (2 * inv_sqrtpi);
    case kSin:
      return dy * Of(kCos, x);
    case kCos:
      return -dy * Of(kSin, x);
    case kAsin:
      return dy / Of(kSqrt, 1 - x * x);
    case kAcos:
      return -dy / Of(kSqrt, 1 - x * x);
    case kAtan:
      return dy / (x * x + 1);
    default:  // The roundings.
      return std::nullopt;
  }
}

std::optional<Term> BinaryGradient(Function function, bool first, const Term& a,
                                   const Term& b, const Term& y,
                                   const Term& dy) {
  using enum Function;
  switch (function) {
    case kAdd:
      return dy;
    case kSubtract:
      return first ? dy : -dy;
    case kMultiply:
      return dy * (first ? b : a);
    case kDivide:
      return first ? dy / b : -(dy * y / b);
    case kPower:
      if (first) return Select(b, dy * b * Apply(kPower, {a, b + -1}), Zero(a));
      return Select(Equal(a, Zero(a)) * AtMost(Zero(b), b), Zero(a),
                    dy * y * Of(kLog, a));
    case kMinimum:
    case kMaximum: {
      const Term wins =
          first == (function == kMinimum) ? Less(a, b) : Less(b, a);
      return dy * (wins + Equal(a, b) * 0.5);
    }
    case kFmod:
      return first ? dy : -dy * Of(kTrunc, a / b);
    default:  // The comparisons.
      return std::nullopt;
  }
}

}  // namespace

std::optional<Term> FunctionGradient(Nonlinearity f, size_t index,
                                     const std::vector<Term>& x, const Term& y,
                                     const Term& dy) {
  using enum Function;
  if (x.size() == 1) return UnaryGradient(f, x[0], y, dy);
  if (x.size() == 2)
    return BinaryGradient(f.function, index == 0, x[0], x[1], y, dy);
  switch (f.function) {
    case kSelect:
      if (index == 0) return std::nullopt;
      return index == 1 ? Select(x[0], dy, Zero(dy))
                        : Select(x[0], Zero(dy), dy);
    case kClamp:  // Its limits are never trained.
      if (index > 0) return std::nullopt;
      return Select(Equal(x[0], y), dy, Zero(dy));
    case kStandardize:  // Nor are these statistics.
      if (index > 0) return std::nullopt;
      return dy * x[2];
    default:  // kMultiplyAdd
      return index == 2 ? dy : dy * x[1 - index];
  }
}

}  // namespace reflexd::train
