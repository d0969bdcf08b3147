#include "core/layers/lstm.h"

#include "core/layers/common.h"

namespace reflexd {

absl::StatusOr<LayerPtr> Lstm::FromOptions(OptionReader& options) {
  return std::make_shared<Lstm>(options.Integer("hidden"));
}

Options Lstm::options() const {
  return {{"hidden", static_cast<double>(hidden_)}};
}

std::vector<CarriedSpec> Lstm::carried(const Shape& /*input*/) const {
  return {{"h", {hidden_}}, {"c", {hidden_}}};
}

absl::StatusOr<Signature> Lstm::Resolve(absl::Span<const Shape> inputs) const {
  return ResolveRecurrent(inputs, hidden_, kGates, 2);
}

Terms Lstm::Emit(const ops::Operands& in) const {
  return EmitRecurrent(in, {ops::Gates::Kind::kLstm, hidden_});
}

}  // namespace reflexd
