#include "core/layers/common.h"

#include <cmath>

#include "core/base/status.h"
#include "core/graph/builder.h"

namespace reflexd {

absl::StatusOr<int64_t> FeaturesOfOnlyInput(absl::Span<const Shape> inputs) {
  if (inputs.size() != 1) {
    return Invalid("it takes 1 input but got %d", inputs.size());
  }
  if (inputs[0].empty()) {
    return Invalid("its input is a scalar; give it shape [1]");
  }
  return inputs[0].back();
}

absl::Status CheckSizeOption(const char* name, int64_t size) {
  if (size >= 1 && size <= kMaxValueSize) return absl::OkStatus();
  return Invalid("'%s' must be from 1 to %d, not %d", name, kMaxValueSize,
                 size);
}

std::vector<double> Affine(absl::Span<const float> weights,
                           absl::Span<const float> bias,
                           absl::Span<const float> x) {
  std::vector<double> y(weights.size() / x.size());
  for (size_t out = 0; out < y.size(); ++out) {
    double sum = bias.empty() ? 0 : bias[out];
    for (size_t in = 0; in < x.size(); ++in) {
      sum += double{weights[out * x.size() + in]} * x[in];
    }
    y[out] = sum;
  }
  return y;
}

absl::StatusOr<Signature> ResolveRecurrent(absl::Span<const Shape> inputs,
                                           int64_t hidden, int gates,
                                           int carried) {
  RETURN_IF_ERROR(CheckSizeOption("hidden", hidden));
  if (std::ssize(inputs) != 1 + carried) {
    return Invalid("it takes 1 input, or %d with its state, but got %d",
                   1 + carried, inputs.size());
  }
  if (inputs[0].size() != 1) {
    return Invalid("its input must be a vector but has shape %s",
                   ShapeText(inputs[0]));
  }
  for (const Shape& state : inputs.subspan(1)) {
    if (state != Shape{hidden}) {
      return Invalid("its state must have shape [%d] but has %s", hidden,
                     ShapeText(state));
    }
  }
  const int64_t units = gates * hidden;
  const float uniform = 1 / std::sqrt(static_cast<float>(hidden));
  const auto weights = [&](const char* name, int64_t in) {
    return ParameterSpec{
        .name = name,
        .shape = {units, in},
        .uniform_bound = uniform,
        .glorot_bound = std::sqrt(6 / static_cast<float>(in + units))};
  };
  return Signature{
      .outputs = std::vector<Shape>(carried, Shape{hidden}),
      .parameters = {
          weights("weights_input", inputs[0][0]),
          weights("weights_hidden", hidden),
          {.name = "bias_input", .shape = {units}, .uniform_bound = uniform},
          {.name = "bias_hidden", .shape = {units}, .uniform_bound = uniform},
      }};
}

}  // namespace reflexd
