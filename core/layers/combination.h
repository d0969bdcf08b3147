#pragma once

#include "core/graph/layer.h"

namespace reflexd {

// A dense layer: y = x W^T + b on the last axis.
class Combination final : public Layer {
 public:
  static constexpr char kType[] = "combination";
  enum { kWeights, kBias };  // [out, in], and [out] if it has a bias.
  static absl::StatusOr<LayerPtr> FromOptions(OptionReader& options);

  explicit Combination(int64_t out, bool has_bias = true)
      : out_(out), has_bias_(has_bias) {}

  absl::string_view type() const override { return kType; }
  Options options() const override;
  absl::StatusOr<Signature> Resolve(
      absl::Span<const Shape> inputs) const override;
  std::vector<ops::Term> Emit(const ops::Operands& in) const override;

 private:
  int64_t out_;
  bool has_bias_;
};

}  // namespace reflexd
