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

// y = (x - mean) * precision for each feature of the last axis.
class Standardize final : public Layer {
 public:
  static constexpr char kType[] = "standardize";
  enum { kMean, kPrecision };  // [features] each.
  static absl::StatusOr<LayerPtr> FromOptions(OptionReader& options);

  // As in RLtools, precision 0 marks a feature that never varied, and leaves
  // it unscaled.
  static float Scale(float precision) { return precision == 0 ? 1 : precision; }

  explicit Standardize(RunningStatistics running = {})
      : running_(std::move(running)) {}

  const RunningStatistics& running() const { return running_; }

  absl::string_view type() const override { return kType; }
  Options options() const override;
  absl::StatusOr<Signature> Resolve(
      absl::Span<const Shape> inputs) const override;
  std::vector<ops::Term> Emit(const ops::Operands& in) const override;

 private:
  RunningStatistics running_;
};

}  // namespace reflexd
