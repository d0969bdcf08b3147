#pragma once

#include "core/graph/layer.h"

namespace reflexd {

// The deterministic output of RLtools' SAC head. The last axis holds A means
// and then A log-stddevs; the result is the tanh of the means.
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
