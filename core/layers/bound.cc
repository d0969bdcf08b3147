#include "core/layers/bound.h"

#include <algorithm>
#include <limits>

#include "core/base/status.h"
#include "core/layers/common.h"

namespace reflexd {

absl::StatusOr<LayerPtr> Bound::FromOptions(OptionReader& /*options*/) {
  return std::make_shared<Bound>();
}

Options Bound::options() const { return {}; }

absl::StatusOr<Signature> Bound::Resolve(absl::Span<const Shape> inputs) const {
  ASSIGN_OR_RETURN(const int64_t features, FeaturesOfOnlyInput(inputs));
  const auto limit = [&](const char* name, float unbounded) {
    return ParameterSpec{.name = name,
                         .shape = {features},
                         .trained = false,
                         .may_be_infinite = true,
                         .constant = unbounded};
  };
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  return Signature{{inputs[0]},
                   {limit("lower", -kInfinity), limit("upper", kInfinity)}};
}

absl::Status Bound::CheckParameters(
    absl::Span<const absl::Span<const float>> parameters) const {
  for (size_t i = 0; i < parameters[kLower].size(); ++i) {
    if (parameters[kLower][i] > parameters[kUpper][i]) {
      return Invalid("feature %d has lower bound %g above upper bound %g", i,
                     parameters[kLower][i], parameters[kUpper][i]);
    }
  }
  return absl::OkStatus();
}

void Bound::Forward(const RowOperands& row) const {
  const absl::Span<const float> lower = row.parameters[kLower];
  const absl::Span<const float> upper = row.parameters[kUpper];
  for (size_t i = 0; i < row.inputs[0].size(); ++i) {
    const size_t feature = i % lower.size();
    row.outputs[0][i] =
        std::clamp(row.inputs[0][i], lower[feature], upper[feature]);
  }
}

}  // namespace reflexd
