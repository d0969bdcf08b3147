#include "core/layers/activation.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/layers/common.h"
#include "core/ops/terms.h"

namespace reflexd {
namespace {

using enum Function;
using ops::Term;

Term Softmax(const Term& x) { return SoftmaxOf(x); }

Term LogSoftmax(const Term& x) {
  using enum ops::Reduce::Method;
  const Term shifted = x - ReduceAxis(kMax, x, x.rank() - 1);
  const Term sum = ReduceAxis(kSum, ops::Apply(kExp, {shifted}), x.rank() - 1);
  return shifted - ops::Apply(kLog, {sum});
}

Term Selu(const Term& x) {
  return ops::Apply({kElu, 1.6732632423543772F}, {x}) * 1.0507009873554805;
}

Term Softsign(const Term& x) { return x / (ops::Apply(kAbs, {x}) + 1); }
Term HardSigmoid(const Term& x) { return Clamp(x + 3, 0, 6) / Scalar(x, 6); }
Term HardSwish(const Term& x) { return x * HardSigmoid(x); }
Term Negate(const Term& x) { return -x; }
Term Ceil(const Term& x) { return -ops::Apply(kFloor, {-x}); }
Term Tan(const Term& x) {
  return ops::Apply(kSin, {x}) / ops::Apply(kCos, {x});
}

// Rounding away from zero keeps NaN, which comparisons would not.
Term Sign(const Term& x) {
  const Term unit = Clamp(x, -1, 1);
  return Select(Less(x, Scalar(x, 0)), ops::Apply(kFloor, {unit}), Ceil(unit));
}

struct NamedFunction {
  const char* name;
  Function primitive = kIdentity;
  Term (*composite)(const Term&) = nullptr;
  double alpha = 0;  // Its default, for a function that has one.
};

constexpr NamedFunction kFunctions[] = {
    {"identity", kIdentity},
    {"sigmoid", kSigmoid},
    {"tanh", kTanh},
    {"relu", kRelu},
    {"leaky_relu", kLeakyRelu, nullptr, 0.01},
    {"elu", kElu, nullptr, 1},
    {"gelu", kGelu},
    {"gelu_tanh", kGeluTanh},
    {"gelu_rltools", kGeluRltools},
    {"fast_tanh", kFastTanh},
    {"silu", kSilu},
    {"mish", kMish},
    {"softplus", kSoftplus},
    {"exp", kExp},
    {"log", kLog},
    {"sqrt", kSqrt},
    {"abs", kAbs},
    {"erf", kErf},
    {"sin", kSin},
    {"cos", kCos},
    {"asin", kAsin},
    {"acos", kAcos},
    {"atan", kAtan},
    {"floor", kFloor},
    {"trunc", kTrunc},
    {"round", kRound},
    {"softmax", {}, Softmax},
    {"log_softmax", {}, LogSoftmax},
    {"selu", {}, Selu},
    {"softsign", {}, Softsign},
    {"hard_sigmoid", {}, HardSigmoid},
    {"hard_swish", {}, HardSwish},
    {"negate", {}, Negate},
    {"sign", {}, Sign},
    {"ceil", {}, Ceil},
    {"tan", {}, Tan},
};

}  // namespace

std::vector<const char*> Activation::FunctionNames() {
  std::vector<const char*> names;
  for (const NamedFunction& function : kFunctions) {
    names.push_back(function.name);
  }
  return names;
}

absl::StatusOr<LayerPtr> Activation::FromOptions(OptionReader& options) {
  const std::string name = options.Text("function", "identity");
  for (size_t i = 0; i < std::size(kFunctions); ++i) {
    if (name != kFunctions[i].name) continue;
    const double fallback = kFunctions[i].alpha;
    const double alpha = fallback == 0 ? 1 : options.Number("alpha", fallback);
    if (std::abs(alpha) > 1e30) return Invalid("'alpha' is too large");
    return LayerPtr(new Activation(i, static_cast<float>(alpha)));
  }
  return Invalid("unknown activation %s; use one of %s", Quote(name),
                 absl::StrJoin(FunctionNames(), ", "));
}

Options Activation::options() const {
  Options options = {{"function", std::string(kFunctions[function_].name)}};
  if (kFunctions[function_].alpha != 0) options["alpha"] = double{alpha_};
  return options;
}

absl::StatusOr<Signature> Activation::Resolve(Shapes inputs) const {
  RETURN_IF_ERROR(CheckInputCount(inputs, 1, 1));
  return Signature{.outputs = {inputs[0]}};
}

Terms Activation::Emit(const ops::Operands& in) const {
  const NamedFunction& f = kFunctions[function_];
  const Term& x = in.inputs[0];
  if (f.composite == nullptr) return {ops::Apply({f.primitive, alpha_}, {x})};
  return {Reshape(f.composite(Reshape(x, {x.lines(), x.width()})), x.shape)};
}

}  // namespace reflexd
