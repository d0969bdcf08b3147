#include "core/layers/standardize.h"

#include <algorithm>
#include <cmath>

#include "core/base/status.h"
#include "core/layers/common.h"
#include "core/ops/terms.h"

namespace reflexd {
namespace {

bool IsFinite(double x) { return std::isfinite(x); }
bool IsAmount(double x) { return std::isfinite(x) && x >= 0; }

// Under 3, so that no rounding passes that.
constexpr double kLargestFoldedGain = 2.9;

}  // namespace

Epsilon Epsilon::Unfolded(absl::Span<const float> precision) const {
  if (!folded) return *this;
  Epsilon unfolded;
  for (const float gain : precision) {
    unfolded.floors.push_back(static_cast<float>(std::min(
        1 / (kLargestFoldedGain * std::abs(Standardize::Scale(gain))), 1e37)));
  }
  return unfolded;
}

double Epsilon::Floor(size_t feature) const {
  return floors.empty() ? 0 : floors[floors.size() == 1 ? 0 : feature];
}

double Epsilon::Divisor(size_t feature, double stddev) const {
  return std::max(std::hypot(stddev, std::sqrt(of_variance)) + of_stddev,
                  Floor(feature));
}

double Epsilon::StddevOf(double divisor) const {
  const double root = std::max(divisor - of_stddev, 0.0);
  return std::sqrt(std::max(root * root - of_variance, 0.0));
}

absl::StatusOr<LayerPtr> Standardize::FromOptions(OptionReader& options) {
  return std::make_shared<Standardize>(
      RunningStatistics{.mean = options.Numbers("running_mean"),
                        .stddev = options.Numbers("running_stddev"),
                        .rows = options.Number("running_rows", 0),
                        .batches = options.Number("running_batches", 0)},
      Epsilon{.of_stddev = options.Number("epsilon", 0),
              .of_variance = options.Number("variance_epsilon", 0),
              .floors = options.Numbers("min_divisor"),
              .folded = options.Bool("folded_epsilon", false)});
}

Options Standardize::options() const {
  Options options;
  if (!running_.mean.empty()) {
    options["running_mean"] = running_.mean;
    options["running_stddev"] = running_.stddev;
  }
  if (running_.rows > 0) options["running_rows"] = running_.rows;
  if (running_.batches > 0) options["running_batches"] = running_.batches;
  if (epsilon_.of_stddev > 0) options["epsilon"] = epsilon_.of_stddev;
  if (epsilon_.of_variance > 0)
    options["variance_epsilon"] = epsilon_.of_variance;
  if (!epsilon_.floors.empty()) options["min_divisor"] = epsilon_.floors;
  if (epsilon_.folded) options["folded_epsilon"] = true;
  return options;
}

absl::StatusOr<Signature> Standardize::Resolve(
    absl::Span<const Shape> inputs) const {
  ASSIGN_OR_RETURN(const int64_t features, FeaturesOfOnlyInput(inputs));
  if (running_.mean.size() != running_.stddev.size() ||
      (!running_.mean.empty() && std::ssize(running_.mean) != features)) {
    return Invalid(
        "it has %d features but %d running means and %d running stddevs",
        features, running_.mean.size(), running_.stddev.size());
  }
  if (!std::ranges::all_of(running_.mean, IsFinite) ||
      !std::ranges::all_of(running_.stddev, IsAmount) ||
      !IsAmount(running_.rows) || !IsAmount(running_.batches)) {
    return Invalid("its running statistics are non-finite or negative");
  }
  const std::vector<double>& floors = epsilon_.floors;
  if (!IsAmount(epsilon_.of_stddev) || !IsAmount(epsilon_.of_variance) ||
      !std::ranges::all_of(floors, IsAmount)) {
    return Invalid(
        "'epsilon', 'variance_epsilon' and 'min_divisor' must be 0 or more");
  }
  if (floors.size() > 1 && std::ssize(floors) != features) {
    return Invalid("it has %d features but %d values of 'min_divisor'",
                   features, floors.size());
  }
  if (epsilon_.folded && epsilon_ != Epsilon{.folded = true}) {
    return Invalid(
        "'folded_epsilon' says that the epsilon is not known; leave it out, or "
        "leave out 'epsilon', 'variance_epsilon' and 'min_divisor'");
  }
  return Signature{{inputs[0]},
                   {{.name = "mean", .shape = {features}, .trained = false},
                    {.name = "precision",
                     .shape = {features},
                     .trained = false,
                     .constant = 1}}};
}

Terms Standardize::Emit(const ops::Operands& in) const {
  // The parameters come from Normalizers, where no precision is 0.
  return {ops::Apply(
      Function::kStandardize,
      {in.inputs[0], in.parameters[kMean], in.parameters[kPrecision]})};
}

}  // namespace reflexd
