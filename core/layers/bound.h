#pragma once

#include "core/graph/layer.h"

namespace reflexd {

// Clamps each feature of the last axis to [lower, upper]. NaN passes through.
class Bound final : public Layer {
 public:
  static constexpr char kType[] = "bound";
  enum { kLower, kUpper };  // [features] each; infinite for no bound.
  static absl::StatusOr<LayerPtr> FromOptions(OptionReader& options);

  absl::string_view type() const override { return kType; }
  Options options() const override;
  absl::StatusOr<Signature> Resolve(
      absl::Span<const Shape> inputs) const override;
  std::vector<ops::Term> Emit(const ops::Operands& in) const override;
  absl::Status CheckParameters(
      absl::Span<const absl::Span<const float>> parameters) const override;
};

}  // namespace reflexd
