#include "core/layers/common.h"

#include <cmath>

#include "core/base/status.h"
#include "core/graph/builder.h"
#include "core/ops/terms.h"

namespace reflexd {

absl::Status CheckInputCount(Shapes inputs, size_t least, size_t most) {
  if (inputs.size() >= least && inputs.size() <= most) return absl::OkStatus();
  if (least == most) {
    return Invalid("it takes %d input%s but got %d", least,
                   least == 1 ? "" : "s", inputs.size());
  }
  return Invalid("it takes %d to %d inputs but got %d", least, most,
                 inputs.size());
}

absl::StatusOr<int64_t> FeaturesOfOnlyInput(Shapes inputs) {
  RETURN_IF_ERROR(CheckInputCount(inputs, 1, 1));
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

absl::Status CheckIndexable(int64_t count) {
  if (count <= static_cast<int64_t>(kLargestWhole)) return absl::OkStatus();
  return Invalid("it would number %d entries; the limit is %.0f", count,
                 kLargestWhole);
}

absl::Status CheckInnerShape(const char* what, const Shape& shape) {
  return Within(absl::StrFormat("its %s", what),
                CheckedElementCount(shape, kMaxValueSize).status());
}

absl::Status CheckAxis(int64_t axis, const Shape& shape) {
  if (axis >= -std::ssize(shape) && axis < std::ssize(shape)) {
    return absl::OkStatus();
  }
  return Invalid("its input %s has no axis %d; the batch axis does not count",
                 ShapeText(shape), axis);
}

int AxisOf(int64_t axis, const Shape& shape) {
  return static_cast<int>(axis < 0 ? axis + std::ssize(shape) : axis);
}

absl::StatusOr<Shape> Broadcast(Shapes inputs) {
  Shape shape;
  for (const Shape& input : inputs) {
    std::optional<Shape> joined = ops::BroadcastShapes(shape, input);
    if (!joined) {
      return Invalid("shapes %s and %s do not broadcast", ShapeText(shape),
                     ShapeText(input));
    }
    shape = *std::move(joined);
  }
  return shape;
}

std::vector<ParameterSpec> LinearParameters(const Shape& weights, bool bias,
                                            int64_t taps) {
  const auto fan_in = static_cast<float>(taps * weights.back());
  const auto fan_out = static_cast<float>(taps * weights[0]);
  const float uniform = 1 / std::sqrt(fan_in);
  std::vector<ParameterSpec> parameters = {
      {.name = "weights",
       .shape = weights,
       .uniform_bound = uniform,
       .glorot_bound = std::sqrt(6 / (fan_in + fan_out))}};
  if (bias) {
    parameters.push_back(
        {.name = "bias", .shape = {weights[0]}, .uniform_bound = uniform});
  }
  return parameters;
}

absl::StatusOr<Signature> ResolveRecurrent(Shapes inputs, int64_t hidden,
                                           int gates, int carried) {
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

Terms EmitRecurrent(const ops::Operands& in, const ops::Gates& gates) {
  Terms operands;
  Terms results;
  for (const ops::Term& input : in.inputs) {
    if (!operands.empty()) {
      results.push_back(
          in.emitter.NewBuffer(ops::Buffer::Kind::kValue, input.shape));
    }
    operands.push_back(Batched(input));
  }
  const Terms& p = in.parameters;
  if (in.differentiable) {
    // Apart, the input's product can be taken for all steps at once.
    in.emitter.EmitInto(
        gates,
        {Linear(operands[0], {p[kWeightsInput], p[kBiasInput]}),
         Linear(operands[1], {p[kWeightsHidden], p[kBiasHidden]}),
         operands.back()},
        results);
  } else {
    operands.insert(operands.end(), p.begin(), p.end());
    in.emitter.EmitInto(ops::Cell{gates, operands[0].size()}, operands,
                        results);
  }
  return results;
}

}  // namespace reflexd
