#pragma once

#include "core/graph/layer.h"

namespace reflexd {

// PyTorch's LSTM cell: (x, h, c) -> (h', c'). Gate blocks are in the order
// i, f, g, o. Its parameters are those of RecurrentParameter.
class Lstm final : public Layer {
 public:
  static constexpr char kType[] = "lstm";
  static constexpr int kGates = 4;
  static absl::StatusOr<LayerPtr> FromOptions(OptionReader& options);

  explicit Lstm(int64_t hidden) : hidden_(hidden) {}

  absl::string_view type() const override { return kType; }
  Options options() const override;
  absl::StatusOr<Signature> Resolve(
      absl::Span<const Shape> inputs) const override;
  std::vector<ops::Term> Emit(const ops::Operands& in) const override;
  std::vector<CarriedSpec> carried(const Shape& input) const override;

 private:
  int64_t hidden_;
};

}  // namespace reflexd
