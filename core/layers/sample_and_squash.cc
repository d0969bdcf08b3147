#include "core/layers/sample_and_squash.h"

#include <cmath>

#include "core/base/status.h"
#include "core/layers/common.h"

namespace reflexd {

absl::StatusOr<LayerPtr> SampleAndSquash::FromOptions(
    OptionReader& /*options*/) {
  return std::make_shared<SampleAndSquash>();
}

Options SampleAndSquash::options() const { return {}; }

absl::StatusOr<Signature> SampleAndSquash::Resolve(
    absl::Span<const Shape> inputs) const {
  ASSIGN_OR_RETURN(const int64_t features, FeaturesOfOnlyInput(inputs));
  if (features % 2 != 0) {
    return Invalid(
        "it takes a mean and a log-stddev per action, but got %d values",
        features);
  }
  Signature signature{.outputs = {inputs[0]}};
  signature.outputs[0].back() = features / 2;
  return signature;
}

void SampleAndSquash::Forward(const RowOperands& row) const {
  const size_t actions = row.input_shapes[0].back() / 2;
  for (size_t i = 0; i < row.outputs[0].size(); ++i) {
    const size_t line = i / actions;
    row.outputs[0][i] = std::tanh(row.inputs[0][i + line * actions]);
  }
}

}  // namespace reflexd
