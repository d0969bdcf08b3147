// Batch and layer normalization.

#include <algorithm>
#include <cmath>

#include "core/layers/family.h"

namespace reflexd {
namespace {

using ops::Term;

float ReadEpsilon(OptionReader& options) {
  const double epsilon = options.Number("epsilon", 1e-5);
  options.Require(epsilon >= 0 && epsilon <= 1e30, "epsilon", "0 or more");
  return static_cast<float>(std::clamp(epsilon, 0.0, 1e30));
}

std::vector<ParameterSpec> GammaAndBeta(int64_t features) {
  return {{.name = "gamma", .shape = {features}, .constant = 1},
          {.name = "beta", .shape = {features}}};
}

struct BatchNormLayer : Layer {
  static constexpr char kType[] = "batch_norm";
  enum { kGamma, kBeta, kMean, kVariance };
  float epsilon;
  double momentum;

  explicit BatchNormLayer(OptionReader& options)
      : epsilon(ReadEpsilon(options)),
        momentum(options.Number("momentum", 0.1)) {
    options.Require(momentum >= 0 && momentum <= 1, "momentum", "from 0 to 1");
  }

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    ASSIGN_OR_RETURN(const int64_t features, FeaturesOfOnlyInput(inputs));
    Signature signature{{inputs[0]}, GammaAndBeta(features)};
    signature.parameters.push_back(
        {.name = "running_mean", .shape = {features}, .trained = false});
    signature.parameters.push_back({.name = "running_var",
                                    .shape = {features},
                                    .trained = false,
                                    .constant = 1});
    return signature;
  }

  absl::Status CheckParameters(
      absl::Span<const absl::Span<const float>> parameters) const override {
    const float least = std::ranges::min(parameters[kVariance]);
    if (least >= 0 && least + epsilon > 0) return absl::OkStatus();
    return Invalid("'running_var' holds %g, which cannot be divided by", least);
  }

  Terms Emit(const ops::Operands& in) const override {
    const Term& x = in.inputs[0];
    const Terms& p = in.parameters;
    if (in.training) return {ByTheBatch(in)};
    if (in.differentiable) {  // All four may change between two windows.
      const Term gain =
          p[kGamma] / ops::Apply(Function::kSqrt, {p[kVariance] + epsilon});
      return {
          ops::Apply(Function::kMultiplyAdd, {x - p[kMean], gain, p[kBeta]})};
    }
    Tensor scale = Tensor::Filled({x.width()}, 0);
    Tensor shift = scale;
    for (int64_t i = 0; i < x.width(); ++i) {
      const double gain = p[kGamma].values()[i] /
                          std::sqrt(double{p[kVariance].values()[i]} + epsilon);
      scale.values[i] = static_cast<float>(gain);
      shift.values[i] = static_cast<float>(p[kBeta].values()[i] -
                                           p[kMean].values()[i] * gain);
    }
    // In the form that the planner folds.
    const Term gain = in.emitter.Constant(std::move(scale));
    return {ops::Apply(Function::kMultiplyAdd,
                       {x, gain, in.emitter.Constant(std::move(shift))})};
  }

  Term ByTheBatch(const ops::Operands& in) const {
    using enum ops::Buffer::Kind;
    const Term x = Batched(in.inputs[0]);
    const Terms& p = in.parameters;
    const Terms results = {in.emitter.NewBuffer(kValue, x.shape),
                           in.emitter.NewBuffer(kTotal, {x.width()}),
                           in.emitter.NewBuffer(kTotal, {x.width()}), p[kMean],
                           p[kVariance]};
    in.emitter.EmitInto(ops::BatchNorm{x.lines(), x.width(), epsilon,
                                       static_cast<float>(momentum)},
                        {x, p[kGamma], p[kBeta]}, results);
    return results[0];
  }
};

struct LayerNormLayer : Layer {
  static constexpr char kType[] = "layer_norm";
  float epsilon;
  bool affine;

  explicit LayerNormLayer(OptionReader& options)
      : epsilon(ReadEpsilon(options)), affine(options.Bool("affine", true)) {}

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    ASSIGN_OR_RETURN(const int64_t features, FeaturesOfOnlyInput(inputs));
    Signature signature{{inputs[0]}};
    if (affine) signature.parameters = GammaAndBeta(features);
    return signature;
  }

  Terms Emit(const ops::Operands& in) const override {
    const Term x = Batched(in.inputs[0]);
    const auto filled = [&](float value) {
      return in.emitter.Constant(Tensor::Filled({x.width()}, value));
    };
    return {in.emitter.Emit(ops::LayerNorm{x.lines(), x.width(), epsilon},
                            {x, affine ? in.parameters[0] : filled(1),
                             affine ? in.parameters[1] : filled(0)},
                            x.shape)};
  }
};

}  // namespace

std::vector<LayerEntry> NormLayers() {
  return Entries<BatchNormLayer, LayerNormLayer>();
}

}  // namespace reflexd
