#include "core/layers/gru.h"

#include <cmath>

#include "core/layers/activation.h"
#include "core/layers/common.h"

namespace reflexd {

absl::StatusOr<LayerPtr> Gru::FromOptions(OptionReader& options) {
  const int64_t hidden = options.Integer("hidden");
  return std::make_shared<Gru>(hidden, options.Bool("fast_tanh", false));
}

Options Gru::options() const {
  return {{"hidden", static_cast<double>(hidden_)}, {"fast_tanh", fast_tanh_}};
}

std::vector<CarriedSpec> Gru::carried() const { return {{"h", {hidden_}}}; }

absl::StatusOr<Signature> Gru::Resolve(absl::Span<const Shape> inputs) const {
  return ResolveRecurrent(inputs, hidden_, kGates, 1);
}

void Gru::Forward(const RowOperands& row) const {
  const auto tanh = [&](double x) {
    return fast_tanh_ ? FastTanh(x) : std::tanh(x);
  };
  const auto sigmoid = [&](double x) {
    return fast_tanh_ ? (1 + FastTanh(x / 2)) / 2 : Sigmoid(x);
  };
  const absl::Span<const float> h = row.inputs[1];
  const auto& p = row.parameters;
  const auto a = Affine(p[kWeightsInput], p[kBiasInput], row.inputs[0]);
  const auto u = Affine(p[kWeightsHidden], p[kBiasHidden], h);
  for (int64_t i = 0; i < hidden_; ++i) {
    const double r = sigmoid(a[i] + u[i]);
    const double z = sigmoid(a[hidden_ + i] + u[hidden_ + i]);
    const double n = tanh(a[2 * hidden_ + i] + r * u[2 * hidden_ + i]);
    row.outputs[0][i] = static_cast<float>((1 - z) * n + z * h[i]);
  }
}

}  // namespace reflexd
