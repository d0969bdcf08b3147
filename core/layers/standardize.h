#pragma once

#include <utility>
#include <vector>

#include "core/graph/layer.h"

namespace reflexd {

// Where a normalizer's values came from, so that it can go on learning.
// Evaluation never reads this.
struct RunningStatistics {
  std::vector<double> mean;    // Per feature; empty when not recorded.
  std::vector<double> stddev;  // Unbiased; as long as the mean.
  double rows = 0;             // 0 when not recorded.
  double batches = 0;          // RLtools' age; 0 when not recorded.

  bool operator==(const RunningStatistics&) const = default;
};

// How a trainer kept from dividing by nearly zero. A feature's divisor is
// max(sqrt(variance + of_variance) + of_stddev, its floor). Evaluation never
// reads this, since the precision is already 1 / divisor.
struct Epsilon {
  double of_stddev = 0;
  double of_variance = 0;
  std::vector<double> floors;  // None, one for all, or one for each feature.
  // The precision may include an epsilon that the file does not tell.
  bool folded = false;

  // With a folded epsilon replaced by floors, which keep each feature's gain
  // within three times that of `precision`.
  Epsilon Unfolded(absl::Span<const float> precision) const;

  // These are for an epsilon that is not folded.
  double Floor(size_t feature) const;
  double Divisor(size_t feature, double stddev) const;
  double StddevOf(double divisor) const;

  bool operator==(const Epsilon&) const = default;
};

// y = (x - mean) * precision for each feature of the last axis.
class Standardize final : public Layer {
 public:
  static constexpr char kType[] = "standardize";
  enum { kMean, kPrecision };  // [features] each.
  static absl::StatusOr<LayerPtr> FromOptions(OptionReader& options);

  // As in RLtools, precision 0 marks a feature that never varied, and leaves
  // it unscaled.
  static float Scale(float precision) { return precision == 0 ? 1 : precision; }

  explicit Standardize(RunningStatistics running = {}, Epsilon epsilon = {})
      : running_(std::move(running)), epsilon_(std::move(epsilon)) {}

  const RunningStatistics& running() const { return running_; }
  const Epsilon& epsilon() const { return epsilon_; }

  absl::string_view type() const override { return kType; }
  Options options() const override;
  absl::StatusOr<Signature> Resolve(
      absl::Span<const Shape> inputs) const override;
  std::vector<ops::Term> Emit(const ops::Operands& in) const override;

 private:
  RunningStatistics running_;
  Epsilon epsilon_;
};

}  // namespace reflexd
