#include "core/layers/activation.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/layers/common.h"

namespace reflexd {
namespace {

using enum ActivationFunction;

struct NamedFunction {
  const char* name;
  ActivationFunction function;
};

constexpr NamedFunction kFunctions[] = {
    {"identity", kIdentity},
    {"sigmoid", kSigmoid},
    {"tanh", kTanh},
    {"relu", kRelu},
    {"softmax", kSoftmax},
    {"elu", kElu},
    {"gelu", kGelu},
    {"gelu_tanh", kGeluTanh},
    {"gelu_rltools", kGeluRltools},
    {"fast_tanh", kFastTanh},
};

double GeluByTanh(double x, double scale) {
  return x / 2 * (1 + std::tanh(scale * (x + kGeluCubic * x * x * x)));
}

double Apply(const Nonlinearity& f, double x) {
  switch (f.function) {
    case kSigmoid:
      return Sigmoid(x);
    case kTanh:
      return std::tanh(x);
    case kRelu:
      return x < 0 ? 0 : x;
    case kElu:
      return x > 0 ? x : f.alpha * std::expm1(x);
    case kGelu:
      return x / 2 * std::erfc(-x / std::numbers::sqrt2);
    case kGeluTanh:
      return GeluByTanh(x, kGeluTanhScale);
    case kGeluRltools:
      return GeluByTanh(x, kGeluRltoolsScale);
    case kFastTanh:
      return FastTanh(x);
    case kIdentity:
    case kSoftmax:
      break;
  }
  return x;
}

void Softmax(absl::Span<const float> x, absl::Span<float> y) {
  const double largest = *std::ranges::max_element(x);
  double sum = 0;
  for (const float value : x) sum += std::exp(value - largest);
  for (size_t i = 0; i < x.size(); ++i) {
    y[i] = static_cast<float>(std::exp(x[i] - largest) / sum);
  }
}

}  // namespace

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double FastTanh(double x) {
  const double c = std::clamp(x, -3.0, 3.0);
  return c * (27 + c * c) / (27 + 9 * c * c);
}

absl::StatusOr<LayerPtr> Activation::FromOptions(OptionReader& options) {
  const std::string name = options.Text("function", "identity");
  std::vector<const char*> names;
  for (const auto& [known, function] : kFunctions) {
    names.push_back(known);
    if (name != known) continue;
    const double alpha = function == kElu ? options.Number("alpha", 1) : 1;
    if (std::abs(alpha) > 1e30) return Invalid("'alpha' is too large");
    return std::make_shared<Activation>(function, static_cast<float>(alpha));
  }
  return Invalid("unknown activation %s; use one of %s", Quote(name),
                 absl::StrJoin(names, ", "));
}

Options Activation::options() const {
  const auto* named = std::ranges::find(kFunctions, nonlinearity_.function,
                                        &NamedFunction::function);
  Options options = {{"function", std::string(named->name)}};
  if (nonlinearity_.function == kElu) {
    options["alpha"] = double{nonlinearity_.alpha};
  }
  return options;
}

absl::StatusOr<Signature> Activation::Resolve(
    absl::Span<const Shape> inputs) const {
  RETURN_IF_ERROR(FeaturesOfOnlyInput(inputs).status());
  return Signature{.outputs = {inputs[0]}};
}

void Activation::Forward(const RowOperands& row) const {
  const absl::Span<const float> x = row.inputs[0];
  const absl::Span<float> y = row.outputs[0];
  if (nonlinearity_.function == kSoftmax) {
    const size_t width = row.input_shapes[0].back();
    for (size_t i = 0; i < x.size(); i += width) {
      Softmax(x.subspan(i, width), y.subspan(i, width));
    }
    return;
  }
  for (size_t i = 0; i < x.size(); ++i) {
    y[i] = static_cast<float>(Apply(nonlinearity_, x[i]));
  }
}

}  // namespace reflexd
