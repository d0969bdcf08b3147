#pragma once

#include "core/graph/layer.h"
#include "core/layers/activation_function.h"

namespace reflexd {

class Activation final : public Layer {
 public:
  static constexpr char kType[] = "activation";
  static absl::StatusOr<LayerPtr> FromOptions(OptionReader& options);

  explicit Activation(ActivationFunction function, float alpha = 1)
      : nonlinearity_{function, alpha} {}

  const Nonlinearity& nonlinearity() const { return nonlinearity_; }

  absl::string_view type() const override { return kType; }
  Options options() const override;
  absl::StatusOr<Signature> Resolve(
      absl::Span<const Shape> inputs) const override;
  void Forward(const RowOperands& row) const override;

 private:
  Nonlinearity nonlinearity_;
};

double Sigmoid(double x);
double FastTanh(double x);

}  // namespace reflexd
