#pragma once

// How a Standardize layer learns from further data.

#include <cmath>
#include <optional>
#include <vector>

#include "core/graph/graph.h"
#include "core/layers/standardize.h"

namespace reflexd {

// A summary of rows that loses nothing a mean and a variance need.
struct Moments {
  explicit Moments(size_t features = 0) : mean(features), squares(features) {}

  // `rows` is a whole number of rows. It allocates nothing.
  void Add(absl::Span<const float> rows);
  void Merge(const Moments& other);
  // Unbiased; 0 for fewer than two rows.
  double Variance(size_t feature) const;

  double count = 0;
  std::vector<double> mean;
  std::vector<double> squares;  // Of the deviations from the mean, summed.
};

enum class UpdateRule {
  kPooled,        // As if all rows had come at once.
  kBatchAverage,  // RLtools': each batch's mean and stddev weigh the same.
};

// No healthy sensor reads this many stddevs from its mean.
inline constexpr double kOutlierDeviation = 10;

// All that a Standardize node holds.
struct Statistics {
  std::vector<float> mean;
  std::vector<float> precision;
  RunningStatistics running;
  Epsilon epsilon;  // Never folded.

  static Statistics Of(const Node& node);
  // `graph` with these in place of those of its node number `node`.
  absl::StatusOr<Graph> ApplyTo(const Graph& graph, size_t node) const;

  // From the running statistics where they are behind the values in use.
  double Mean(size_t feature) const;
  double Stddev(size_t feature) const;
  // The stddev with the epsilon; 0 for a feature that is not scaled.
  double Divisor(size_t feature) const;

  // How far `value` is from the mean, in the units of the layer's output.
  double Deviation(size_t feature, double value) const {
    return (value - mean[feature]) *
           std::abs(Standardize::Scale(precision[feature]));
  }
  bool IsOutlier(size_t feature, double value) const {
    return std::abs(Deviation(feature, value)) > kOutlierDeviation;
  }

  // Makes `count` their weight under `rule`, in place of any that they have.
  void Reweigh(UpdateRule rule, double count);
  // Whether an update by `rule` needs to be told their weight.
  bool NeedPriorCount(UpdateRule rule) const;
};

// `prior_count` is the weight of `present`, in rows or in batches as the rule
// counts. It is read only while `present` has no such count.
absl::StatusOr<Statistics> UpdateStatistics(const Statistics& present,
                                            const Moments& batch,
                                            UpdateRule rule,
                                            std::optional<double> prior_count);

// The largest distance of a feature's observed mean from the layer's, in the
// units of the layer's output.
double Drift(const Statistics& present, const Moments& observed);

}  // namespace reflexd
