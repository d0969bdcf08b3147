#include "core/layers/combination.h"

#include <algorithm>
#include <cmath>

#include "core/base/status.h"
#include "core/layers/common.h"

namespace reflexd {

absl::StatusOr<LayerPtr> Combination::FromOptions(OptionReader& options) {
  const int64_t out = options.Integer("out");
  return std::make_shared<Combination>(out, options.Bool("bias", true));
}

Options Combination::options() const {
  return {{"out", static_cast<double>(out_)}, {"bias", has_bias_}};
}

absl::StatusOr<Signature> Combination::Resolve(
    absl::Span<const Shape> inputs) const {
  RETURN_IF_ERROR(CheckSizeOption("out", out_));
  ASSIGN_OR_RETURN(const int64_t in, FeaturesOfOnlyInput(inputs));
  Signature signature{.outputs = {inputs[0]}};
  signature.outputs[0].back() = out_;
  const float uniform = 1 / std::sqrt(static_cast<float>(in));
  signature.parameters.push_back(
      {.name = "weights",
       .shape = {out_, in},
       .uniform_bound = uniform,
       .glorot_bound = std::sqrt(6 / static_cast<float>(in + out_))});
  if (has_bias_) {
    signature.parameters.push_back(
        {.name = "bias", .shape = {out_}, .uniform_bound = uniform});
  }
  return signature;
}

void Combination::Forward(const RowOperands& row) const {
  const size_t in = row.input_shapes[0].back();
  const auto bias =
      has_bias_ ? row.parameters[kBias] : absl::Span<const float>();
  float* y = row.outputs[0].data();
  for (size_t i = 0; i < row.inputs[0].size(); i += in) {
    const auto x = row.inputs[0].subspan(i, in);
    y = std::ranges::copy(Affine(row.parameters[kWeights], bias, x), y).out;
  }
}

}  // namespace reflexd
