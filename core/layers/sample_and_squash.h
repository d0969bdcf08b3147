#pragma once

#include "core/graph/layer.h"

namespace reflexd {

// RLtools' SAC head. The last axis holds A means and then A log-stddevs, which
// it treats as a Sample layer's squashed Gaussian does.
class SampleAndSquash final : public Layer {
 public:
  static constexpr char kType[] = "sample_and_squash";
  static absl::StatusOr<LayerPtr> FromOptions(OptionReader& options);

  absl::string_view type() const override { return kType; }
  Options options() const override;
  absl::StatusOr<Signature> Resolve(
      absl::Span<const Shape> inputs) const override;
  std::vector<ops::Term> Emit(const ops::Operands& in) const override;
};

}  // namespace reflexd
