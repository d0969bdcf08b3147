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

}  // namespace

absl::StatusOr<LayerPtr> Standardize::FromOptions(OptionReader& options) {
  return std::make_shared<Standardize>(
      RunningStatistics{.mean = options.Numbers("running_mean"),
                        .stddev = options.Numbers("running_stddev"),
                        .rows = options.Number("running_rows", 0),
                        .batches = options.Number("running_batches", 0)});
}

Options Standardize::options() const {
  Options options;
  if (!running_.mean.empty()) {
    options["running_mean"] = running_.mean;
    options["running_stddev"] = running_.stddev;
  }
  if (running_.rows > 0) options["running_rows"] = running_.rows;
  if (running_.batches > 0) options["running_batches"] = running_.batches;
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
