#pragma once

#include <string>
#include <vector>

#include "core/graph/layer.h"

namespace reflexd {

// A function of each element, or of each line along the last axis.
class Activation final : public Layer {
 public:
  static constexpr char kType[] = "activation";
  static absl::StatusOr<LayerPtr> FromOptions(OptionReader& options);
  static std::vector<const char*> FunctionNames();

  absl::string_view type() const override { return kType; }
  Options options() const override;
  absl::StatusOr<Signature> Resolve(
      absl::Span<const Shape> inputs) const override;
  std::vector<ops::Term> Emit(const ops::Operands& in) const override;

 private:
  Activation(size_t function, float alpha)
      : function_(function), alpha_(alpha) {}

  size_t function_;  // An index into FunctionNames().
  float alpha_;
};

}  // namespace reflexd
