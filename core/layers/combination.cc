#include "core/layers/combination.h"

#include "core/base/status.h"
#include "core/layers/common.h"
#include "core/ops/terms.h"

namespace reflexd {

absl::StatusOr<LayerPtr> Combination::FromOptions(OptionReader& options) {
  const int64_t out = options.Integer("out");
  return std::make_shared<Combination>(out, options.Bool("bias", true));
}

Options Combination::options() const {
  return {{"out", static_cast<double>(out_)}, {"bias", has_bias_}};
}

absl::StatusOr<Signature> Combination::Resolve(
    absl::Span<const Shape> inputs) const {
  RETURN_IF_ERROR(CheckSizeOption("out", out_));
  ASSIGN_OR_RETURN(const int64_t in, FeaturesOfOnlyInput(inputs));
  Shape shape = inputs[0];
  shape.back() = out_;
  return Signature{{shape}, LinearParameters({out_, in}, has_bias_)};
}

Terms Combination::Emit(const ops::Operands& in) const {
  return {Linear(in.inputs[0], in.parameters)};
}

}  // namespace reflexd
