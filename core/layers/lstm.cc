#include "core/layers/lstm.h"

#include <cmath>

#include "core/layers/activation.h"
#include "core/layers/common.h"

namespace reflexd {

absl::StatusOr<LayerPtr> Lstm::FromOptions(OptionReader& options) {
  return std::make_shared<Lstm>(options.Integer("hidden"));
}

Options Lstm::options() const {
  return {{"hidden", static_cast<double>(hidden_)}};
}

std::vector<CarriedSpec> Lstm::carried() const {
  return {{"h", {hidden_}}, {"c", {hidden_}}};
}

absl::StatusOr<Signature> Lstm::Resolve(absl::Span<const Shape> inputs) const {
  return ResolveRecurrent(inputs, hidden_, kGates, 2);
}

void Lstm::Forward(const RowOperands& row) const {
  const auto& p = row.parameters;
  const auto a = Affine(p[kWeightsInput], p[kBiasInput], row.inputs[0]);
  const auto u = Affine(p[kWeightsHidden], p[kBiasHidden], row.inputs[1]);
  for (int64_t i = 0; i < hidden_; ++i) {
    const auto gate = [&](int block) {
      return a[block * hidden_ + i] + u[block * hidden_ + i];
    };
    const double c = Sigmoid(gate(1)) * row.inputs[2][i] +
                     Sigmoid(gate(0)) * std::tanh(gate(2));
    row.outputs[0][i] = static_cast<float>(Sigmoid(gate(3)) * std::tanh(c));
    row.outputs[1][i] = static_cast<float>(c);
  }
}

}  // namespace reflexd
