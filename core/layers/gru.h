#pragma once

#include "core/graph/layer.h"

namespace reflexd {

// PyTorch's GRU cell: (x, h) -> h'. Gate blocks are in the order r, z, n.
// Its parameters are those of RecurrentParameter.
class Gru final : public Layer {
 public:
  static constexpr char kType[] = "gru";
  static constexpr int kGates = 3;
  static absl::StatusOr<LayerPtr> FromOptions(OptionReader& options);

  // With `fast_tanh` the gates use RLtools' rational approximation.
  explicit Gru(int64_t hidden, bool fast_tanh = false)
      : hidden_(hidden), fast_tanh_(fast_tanh) {}

  int64_t hidden() const { return hidden_; }
  bool fast_tanh() const { return fast_tanh_; }

  absl::string_view type() const override { return kType; }
  Options options() const override;
  absl::StatusOr<Signature> Resolve(
      absl::Span<const Shape> inputs) const override;
  std::vector<ops::Term> Emit(const ops::Operands& in) const override;
  std::vector<CarriedSpec> carried(const Shape& input) const override;

 private:
  int64_t hidden_;
  bool fast_tanh_;
};

}  // namespace reflexd
