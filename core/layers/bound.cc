#include "core/layers/bound.h"

#include <limits>

#include "core/base/status.h"
#include "core/layers/common.h"
#include "core/ops/terms.h"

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
                         .optional = true,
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

Terms Bound::Emit(const ops::Operands& in) const {
  return {ops::Apply(Function::kClamp, {in.inputs[0], in.parameters[kLower],
                                        in.parameters[kUpper]})};
}

}  // namespace reflexd
