#include "core/layers/statistics.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/base/status.h"

namespace reflexd {
namespace {

// Below these a feature counts as constant: the pooled stddev, and RLtools' sum
// of one batch's squared deviations.
constexpr double kSmallestStddev = 1e-6;
constexpr double kSmallestBatchSquares = 1e-6;
constexpr double kLargestCount = 1e18;

bool HasRunning(const RunningStatistics& running) {
  return !running.mean.empty() && (running.rows > 0 || running.batches > 0);
}

bool IsUntouched(const Statistics& statistics) {
  return statistics.running.rows == 0 && statistics.running.batches == 0 &&
         std::ranges::all_of(statistics.mean, [](float x) { return x == 0; }) &&
         std::ranges::all_of(statistics.precision,
                             [](float x) { return x == 1; });
}

double CountOf(const RunningStatistics& running, UpdateRule rule) {
  return rule == UpdateRule::kPooled ? running.rows : running.batches;
}

absl::Status CheckBatch(const Moments& batch, size_t features,
                        UpdateRule rule) {
  if (batch.mean.size() != features || batch.squares.size() != features) {
    return Invalid("it has %d features, but got %d means and %d variances",
                   features, batch.mean.size(), batch.squares.size());
  }
  const int least = rule == UpdateRule::kBatchAverage ? 2 : 1;
  if (!(batch.count >= least && batch.count <= kLargestCount)) {
    return Invalid("this rule needs from %d to %g rows, but got %g", least,
                   kLargestCount, batch.count);
  }
  for (size_t i = 0; i < features; ++i) {
    if (!std::isfinite(batch.mean[i]) || !std::isfinite(batch.squares[i]) ||
        batch.squares[i] < 0) {
      return Invalid(
          "feature %d needs a finite mean and a finite variance of 0 or more",
          i);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<double> PriorWeight(const Statistics& present, UpdateRule rule,
                                   std::optional<double> prior_count) {
  if (prior_count && !(*prior_count >= 0 && *prior_count <= kLargestCount)) {
    return Invalid("prior_count must be from 0 to %g, not %g", kLargestCount,
                   *prior_count);
  }
  if (const double known = CountOf(present.running, rule); known > 0)
    return known;
  if (prior_count || !present.NeedPriorCount(rule))
    return prior_count.value_or(0);
  return absl::FailedPreconditionError(absl::StrFormat(
      "its checkpoint does not say how many %s its statistics came from; give "
      "that as prior_count, or 0 to discard them",
      rule == UpdateRule::kPooled ? "rows" : "batches"));
}

void Pool(const Statistics& present, double weight, const Moments& batch,
          RunningStatistics& next) {
  Moments all(batch.mean.size());
  all.count = weight;
  for (size_t i = 0; i < all.mean.size(); ++i) {
    all.mean[i] = present.Mean(i);
    all.squares[i] = std::pow(present.Stddev(i), 2) * std::max(weight - 1, 0.0);
  }
  all.Merge(batch);
  next.rows = all.count;
  next.mean = all.mean;
  for (size_t i = 0; i < all.mean.size(); ++i) {
    next.stddev.push_back(std::sqrt(all.Variance(i)));
  }
}

void Average(const Statistics& present, double weight, const Moments& batch,
             RunningStatistics& next) {
  next.batches = weight + 1;
  const auto toward = [&](double old, double target) {
    return weight == 0 ? target : old + (target - old) / next.batches;
  };
  for (size_t i = 0; i < batch.mean.size(); ++i) {
    const bool constant = batch.squares[i] < kSmallestBatchSquares;
    next.mean.push_back(toward(present.Mean(i), batch.mean[i]));
    next.stddev.push_back(
        toward(present.Stddev(i), constant ? 0 : std::sqrt(batch.Variance(i))));
  }
}

}  // namespace

void Moments::Add(absl::Span<const float> rows) {
  for (size_t first = 0; first < rows.size(); first += mean.size()) {
    const double share = 1 / ++count;
    for (size_t i = 0; i < mean.size(); ++i) {
      const double deviation = rows[first + i] - mean[i];
      mean[i] += deviation * share;
      squares[i] += deviation * (rows[first + i] - mean[i]);
    }
  }
}

void Moments::Merge(const Moments& other) {
  if (count == 0) {
    *this = other;
    return;
  }
  const double share = other.count / (count + other.count);
  for (size_t i = 0; i < mean.size(); ++i) {
    const double distance = other.mean[i] - mean[i];
    mean[i] += distance * share;
    squares[i] += other.squares[i] + distance * distance * count * share;
  }
  count += other.count;
}

double Moments::Variance(size_t feature) const {
  return count > 1 ? squares[feature] / (count - 1) : 0;
}

Statistics Statistics::Of(const Node& node) {
  const auto& layer = static_cast<const Standardize&>(*node.layer);
  return {node.parameters[Standardize::kMean].tensor->values,
          node.parameters[Standardize::kPrecision].tensor->values,
          layer.running(),
          layer.epsilon().Unfolded(node.parameter(Standardize::kPrecision))};
}

absl::StatusOr<Graph> Statistics::ApplyTo(const Graph& graph,
                                          size_t node) const {
  return graph.WithNode(node, std::make_shared<Standardize>(running, epsilon),
                        {mean, precision});
}

double Statistics::Mean(size_t feature) const {
  return HasRunning(running) ? running.mean[feature] : mean[feature];
}

double Statistics::Stddev(size_t feature) const {
  if (HasRunning(running)) return running.stddev[feature];
  if (precision[feature] == 0) return 0;
  return epsilon.StddevOf(1 / std::abs(double{precision[feature]}));
}

double Statistics::Divisor(size_t feature) const {
  return precision[feature] == 0 ? 0
                                 : epsilon.Divisor(feature, Stddev(feature));
}

void Statistics::Reweigh(UpdateRule rule, double count) {
  // Running values without a count are not the ones in use.
  if (!HasRunning(running)) running.mean = running.stddev = {};
  (rule == UpdateRule::kPooled ? running.rows : running.batches) = count;
}

bool Statistics::NeedPriorCount(UpdateRule rule) const {
  return CountOf(running, rule) == 0 && !IsUntouched(*this);
}

absl::StatusOr<Statistics> UpdateStatistics(const Statistics& present,
                                            const Moments& batch,
                                            UpdateRule rule,
                                            std::optional<double> prior_count) {
  RETURN_IF_ERROR(CheckBatch(batch, present.mean.size(), rule));
  ASSIGN_OR_RETURN(const double weight,
                   PriorWeight(present, rule, prior_count));
  // The count that the other rule uses goes on too, if it is known.
  const RunningStatistics& old = present.running;
  Statistics next{.epsilon = present.epsilon};
  next.running.rows = weight == 0    ? batch.count
                      : old.rows > 0 ? old.rows + batch.count
                                     : 0;
  next.running.batches = weight == 0       ? 1
                         : old.batches > 0 ? old.batches + 1
                                           : 0;
  (rule == UpdateRule::kPooled ? Pool : Average)(present, weight, batch,
                                                 next.running);

  // A trainer with an epsilon scales even a feature that never varied.
  const double smallest =
      rule == UpdateRule::kPooled && present.epsilon == Epsilon()
          ? kSmallestStddev
          : 1e-30;
  for (size_t i = 0; i < present.mean.size(); ++i) {
    const double mean = next.running.mean[i];
    const double divisor = next.epsilon.Divisor(i, next.running.stddev[i]);
    if (!(std::abs(mean) + divisor < std::numeric_limits<float>::max() / 8)) {
      return Invalid("feature %d would get statistics too large for a float",
                     i);
    }
    next.mean.push_back(static_cast<float>(mean));
    // A negative precision flips its feature, which the policy has learned.
    next.precision.push_back(
        divisor < smallest
            ? 0
            : std::copysign(static_cast<float>(1 / divisor),
                            Standardize::Scale(present.precision[i])));
  }
  return next;
}

double Drift(const Statistics& present, const Moments& observed) {
  double drift = 0;
  for (size_t i = 0; i < present.mean.size() && observed.count > 0; ++i) {
    drift = std::max(drift, std::abs(present.Deviation(i, observed.mean[i])));
  }
  return drift;
}

}  // namespace reflexd
