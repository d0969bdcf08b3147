#include "core/layers/sample_and_squash.h"

#include "core/base/status.h"
#include "core/layers/common.h"
#include "core/layers/sample.h"
#include "core/ops/terms.h"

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

Terms SampleAndSquash::Emit(const ops::Operands& in) const {
  const ops::Term& x = in.inputs[0];
  const int64_t actions = x.width() / 2;
  ops::Operands halves = in;
  halves.inputs = {Slice(x, x.rank() - 1, 0, actions)};
  if (in.explores)
    halves.inputs.push_back(Slice(x, x.rank() - 1, actions, actions));
  return Sample(Sample::Distribution::kSquashedGaussian).Emit(halves);
}

}  // namespace reflexd
