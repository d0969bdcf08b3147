#include "core/layers/gru.h"

#include "core/layers/common.h"

namespace reflexd {

absl::StatusOr<LayerPtr> Gru::FromOptions(OptionReader& options) {
  const int64_t hidden = options.Integer("hidden");
  return std::make_shared<Gru>(hidden, options.Bool("fast_tanh", false));
}

Options Gru::options() const {
  return {{"hidden", static_cast<double>(hidden_)}, {"fast_tanh", fast_tanh_}};
}

std::vector<CarriedSpec> Gru::carried(const Shape& /*input*/) const {
  return {{"h", {hidden_}}};
}

absl::StatusOr<Signature> Gru::Resolve(absl::Span<const Shape> inputs) const {
  return ResolveRecurrent(inputs, hidden_, kGates, 1);
}

Terms Gru::Emit(const ops::Operands& in) const {
  using enum ops::Gates::Kind;
  return EmitRecurrent(in, {fast_tanh_ ? kFastGru : kGru, hidden_});
}

}  // namespace reflexd
