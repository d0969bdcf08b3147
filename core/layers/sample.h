#pragma once

#include <cstdint>
#include <vector>

#include "core/graph/layer.h"

namespace reflexd {

// Where a policy chooses its action. An exploring step samples here, and any
// other takes the mean or the likeliest choice.
//
// The Gaussians take the means, and then the logs of the standard deviations:
// as a second input, or else as a parameter. A categorical takes logits.
class Sample final : public Layer {
 public:
  static constexpr char kType[] = "sample";
  enum { kLogStddev };  // [features]
  enum class Distribution { kGaussian, kSquashedGaussian, kCategorical };
  // What a second input is clamped to, as in Stable-Baselines3 and RLtools.
  static constexpr float kLeastLogStddev = -20;
  static constexpr float kMostLogStddev = 2;

  // `choices` cuts a categorical's last axis into groups, and each gives one
  // index. Without them, the one index replaces that axis.
  explicit Sample(Distribution distribution, std::vector<int64_t> choices = {})
      : distribution_(distribution), choices_(std::move(choices)) {}
  static absl::StatusOr<LayerPtr> FromOptions(OptionReader& options);

  Distribution distribution() const { return distribution_; }
  const std::vector<int64_t>& choices() const { return choices_; }

  absl::string_view type() const override { return kType; }
  Options options() const override;
  absl::StatusOr<Signature> Resolve(
      absl::Span<const Shape> inputs) const override;
  // Its noise has the shape of its first input, and is normal or Gumbel's.
  std::vector<ops::Term> Emit(const ops::Operands& in) const override;

 private:
  const Distribution distribution_;
  const std::vector<int64_t> choices_;
};

}  // namespace reflexd
