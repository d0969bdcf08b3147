#include "core/layers/noise.h"

#include "core/base/status.h"
#include "core/layers/common.h"
#include "core/ops/terms.h"

namespace reflexd {

absl::StatusOr<LayerPtr> Noise::FromOptions(OptionReader& options) {
  const bool normal =
      options.Choice("distribution", {"normal", "uniform"}) == 0;
  Shape shape = options.Integers("shape");
  return std::make_shared<Noise>(
      normal ? ops::NoiseKind::kNormal : ops::NoiseKind::kUniform,
      std::move(shape), options.Bool("always", false));
}

Options Noise::options() const {
  const bool normal = kind_ == ops::NoiseKind::kNormal;
  return {{"distribution", std::string(normal ? "normal" : "uniform")},
          {"shape", std::vector<double>(shape_.begin(), shape_.end())},
          {"always", always_}};
}

absl::StatusOr<Signature> Noise::Resolve(Shapes inputs) const {
  RETURN_IF_ERROR(CheckInputCount(inputs, 0, 1));
  for (const int64_t size : shape_)
    RETURN_IF_ERROR(CheckSizeOption("shape", size));
  RETURN_IF_ERROR(CheckInnerShape("the noise", shape_));
  return Signature{.outputs = {shape_}};
}

Terms Noise::Emit(const ops::Operands& in) const {
  if (always_ || in.explores) return {in.noise(kind_, shape_)};
  const float median = kind_ == ops::NoiseKind::kNormal ? 0 : 0.5F;
  return {in.emitter.Constant(Tensor::Filled(shape_, median))};
}

}  // namespace reflexd
