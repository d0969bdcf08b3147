// The three parts of multi-head attention.

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/layers/family.h"

namespace reflexd {
namespace {

using ops::Term;

// [T, F] -> [heads, T, head_dim]
struct MultiHeadProjection : Layer {
  static constexpr char kType[] = "multi_head_projection";
  int64_t heads;
  int64_t head_dim;  // 0 to share the features among the heads.
  bool bias;

  explicit MultiHeadProjection(OptionReader& options)
      : heads(options.Integer("heads")),
        head_dim(options.Integer("head_dim", 0)),
        bias(options.Bool("bias", true)) {}

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    ASSIGN_OR_RETURN(const int64_t features, FeaturesOfOnlyInput(inputs));
    RETURN_IF_ERROR(CheckSizeOption("heads", heads));
    if (inputs[0].size() != 2) {
      return Invalid("it takes [steps, features], not %s",
                     ShapeText(inputs[0]));
    }
    if (head_dim == 0 && features % heads != 0) {
      return Invalid("%d heads do not divide %d features; give a 'head_dim'",
                     heads, features);
    }
    const int64_t depth = head_dim == 0 ? features / heads : head_dim;
    RETURN_IF_ERROR(CheckSizeOption("head_dim", depth));
    // PyTorch draws the three projections as one matrix, by Glorot's rule.
    const float bound =
        std::sqrt(6 / static_cast<float>(features + 3 * heads * depth));
    Signature signature{{{heads, inputs[0][0], depth}},
                        {{.name = "weights",
                          .shape = {heads * depth, features},
                          .uniform_bound = bound,
                          .glorot_bound = bound}}};
    if (bias) signature.parameters.push_back({"bias", {heads * depth}});
    return signature;
  }

  Terms Emit(const ops::Operands& in) const override {
    const Shape& out = in.output_shape;
    return {Transpose(
        Reshape(Linear(in.inputs[0], in.parameters), {out[1], out[0], out[2]}),
        {1, 0, 2})};
  }
};

// (queries [H, T, D], keys [H, S, D], values [H, S, E], [mask [S]])
struct Attention : Layer {
  static constexpr char kType[] = "attention";
  bool causal;
  double dropout;
  std::optional<double> scale;

  explicit Attention(OptionReader& options)
      : causal(options.Bool("causal", false)),
        dropout(ReadDropoutRate(options, "dropout")) {
    const double given = options.Number("scale", 1);
    options.Require(std::abs(given) <= 1e30, "scale", "within +-1e30");
    if (options.given().contains("scale")) scale = given;
  }

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    RETURN_IF_ERROR(CheckInputCount(inputs, 3, 4));
    const Shape& q = inputs[0];
    const Shape& k = inputs[1];
    const Shape& v = inputs[2];
    if (q.size() != 3 || v.size() != 3 || v[0] != q[0] ||
        k != Shape{q[0], v[1], q[2]}) {
      return Invalid(
          "it takes queries [H, T, D], keys [H, S, D] and values [H, S, E], "
          "not %s, %s and %s",
          ShapeText(q), ShapeText(k), ShapeText(v));
    }
    if (inputs.size() == 4 && inputs[3] != Shape{k[1]}) {
      return Invalid("its mask must have shape [%d] but has %s", k[1],
                     ShapeText(inputs[3]));
    }
    RETURN_IF_ERROR(CheckInnerShape("scores", {q[0], q[1], k[1]}));
    return Signature{{{q[0], q[1], v[2]}}};
  }

  static Tensor CausalMask(int64_t queries, int64_t keys) {
    Tensor allowed = Tensor::Filled({queries, keys}, 0);
    for (int64_t i = 0; i < queries; ++i) {
      std::fill_n(&allowed.values[i * keys], std::min(i + 1, keys), 1.0F);
    }
    return allowed;
  }

  Terms Emit(const ops::Operands& in) const override {
    const Term& q = in.inputs[0];
    Term scores = Multiply(q, in.inputs[1], false, true) *
                  scale.value_or(1 / std::sqrt(static_cast<double>(q.width())));
    const Term never = Scalar(q, -std::numeric_limits<double>::infinity());
    if (causal) {
      scores =
          Select(in.emitter.Constant(CausalMask(q.shape[1], scores.width())),
                 scores, never);
    }
    const bool masked = in.inputs.size() == 4;
    if (masked) scores = Select(in.inputs[3], scores, never);
    return {Multiply(Dropped(in, SoftmaxOf(scores, masked), dropout),
                     in.inputs[2])};
  }
};

// [H, T, D] -> [T, H * D]
struct Merge : Layer {
  static constexpr char kType[] = "merge";

  explicit Merge(OptionReader& /*options*/) {}

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    RETURN_IF_ERROR(CheckInputCount(inputs, 1, 1));
    const Shape& x = inputs[0];
    if (x.size() == 3) return Signature{{Shape{x[1], x[0] * x[2]}}};
    return Invalid("it takes [heads, steps, features], not %s", ShapeText(x));
  }

  Terms Emit(const ops::Operands& in) const override {
    return {Reshape(Transpose(in.inputs[0], {1, 0, 2}), in.output_shape)};
  }
};

}  // namespace

std::vector<LayerEntry> AttentionLayers() {
  return Entries<MultiHeadProjection, Attention, Merge>();
}

}  // namespace reflexd
