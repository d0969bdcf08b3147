#pragma once

#include "core/graph/layer.h"
#include "core/ops/keyed_noise.h"

namespace reflexd {

// Keyed random numbers, for a model that samples in another way than the Sample
// layer does. Unless it always draws, a plain step gets the median in their
// place. It reads no input, but may have one, which puts it into that input's
// loop.
class Noise final : public Layer {
 public:
  static constexpr char kType[] = "noise";

  Noise(ops::NoiseKind kind, Shape shape, bool always)
      : kind_(kind), shape_(std::move(shape)), always_(always) {}
  static absl::StatusOr<LayerPtr> FromOptions(OptionReader& options);

  bool always() const { return always_; }

  absl::string_view type() const override { return kType; }
  Options options() const override;
  absl::StatusOr<Signature> Resolve(
      absl::Span<const Shape> inputs) const override;
  std::vector<ops::Term> Emit(const ops::Operands& in) const override;

 private:
  const ops::NoiseKind kind_;  // Normal or uniform.
  const Shape shape_;
  const bool always_;
};

}  // namespace reflexd
