// softmax(scale * q k' + mask) v, where the mask is causal or absent.

#include "core/onnx/fuse/fuse_attention.h"

#include <cmath>

#include "core/onnx/fuse/fuse.h"

namespace reflexd::onnx_import {
namespace {

// What exporters write for minus infinity is at least this low.
constexpr float kHiding = -1e9F;

enum class Mask { kNone, kCausal, kOther };

// `offsets` is a constant that is added to scores of that shape.
Mask Classify(Program& p, Ref offsets, const Shape& scores) {
  const int64_t keys = scores.back();
  const int64_t queries = scores.end()[-2];
  offsets = p.Expand(offsets, {queries, keys});
  p.budget().SpendWork(offsets->size());
  bool none = true;
  bool causal = queries == keys;
  const int64_t count = offsets->size();
  for (int64_t i = 0; i < count; ++i) {
    const bool later = i % keys > i / keys % queries;
    none &= offsets->at(i) == 0;
    causal &= later ? offsets->at(i) <= kHiding : offsets->at(i) == 0;
  }
  return none ? Mask::kNone : causal ? Mask::kCausal : Mask::kOther;
}

// The scores without their constant mask, and the kind of that mask.
std::pair<Ref, Mask> Unmasked(Program& p, Ref scores) {
  const Refs& in = scores->inputs;
  for (const int side : {0, 1}) {
    if (scores->is(Op::kBinary, "add") && in[side]->constant()) {
      return {in[1 - side], Classify(p, in[side], scores->shape)};
    }
    if (scores->op == Op::kSelect && in[0]->constant() &&
        in[1 + side]->constant() && in[1 + side]->size() == 1 &&
        in[1 + side]->at(0) <= kHiding) {
      Refs offsets(2, p.Scalar(0));
      offsets[side] = in[1 + side];
      return {in[2 - side], Classify(p, p.Select(in[0], offsets[0], offsets[1]),
                                     scores->shape)};
    }
  }
  return {scores, Mask::kNone};
}

// Whether each query has every key masked.
Ref SeesNoKey(Program& p, Ref scores) {
  return p.Binary("equal", p.Reduce("max", scores, {scores->rank() - 1}),
                  -INFINITY);
}

// Takes away the guard for a query that sees no key, which under a causal mask
// each does. PyTorch zeroes the NaN, and AttentionWeights avoids it.
Ref WithoutGuard(Program& p, Ref weights) {
  if (weights->op != Op::kSelect || !IsNumber(weights->inputs[1], 0)) {
    return weights;
  }
  const Ref guarded = weights->inputs[2];
  if (guarded->op == Op::kSoftmax && guarded->inputs[0]->op == Op::kSelect) {
    const Ref scores = guarded->inputs[0]->inputs[2];
    if (scores->shape == weights->shape &&
        AttentionWeights(p, scores) == weights) {
      return p.Softmax("softmax", scores, scores->rank() - 1);
    }
  }
  const Ref is_nan = p.Not(p.Binary("equal", guarded, guarded));
  return weights->inputs[0] == is_nan ? guarded : weights;
}

}  // namespace

// The scores are replaced too, since a NaN that is discarded would still reach
// the gradients.
Ref AttentionWeights(Program& p, Ref scores) {
  const Ref blind = SeesNoKey(p, scores);
  const Ref zero = p.Scalar(0);
  const Ref finite = p.Select(blind, zero, scores);
  return p.Select(blind, zero,
                  p.Softmax("softmax", finite, scores->rank() - 1));
}

Ref FuseAttention(Rewriter& rewriter, Ref term) {
  Program& p = rewriter.p;
  if (term->op != Op::kMatMul) return nullptr;
  const Ref weights = WithoutGuard(p, term->inputs[0]);
  if (!weights->is(Op::kSoftmax, "softmax") || weights->rank() < 2 ||
      weights->axes[0] != weights->rank() - 1) {
    return nullptr;
  }
  const auto [scores, mask] = Unmasked(p, weights->inputs[0]);
  const auto [product, outer_scale] = Scaled(scores);
  if (mask == Mask::kOther || product->op != Op::kMatMul ||
      product->shape != term->inputs[0]->shape) {
    return nullptr;
  }
  float scale = outer_scale;
  Refs operands = {product->inputs[0], product->inputs[1], term->inputs[1]};
  const int64_t heads = Product(term->shape, 0, term->rank() - 2);
  for (size_t i = 0; i < operands.size(); ++i) {
    Ref x = operands[i];
    if (Product(x->shape, 0, x->rank() - 2) != heads) return nullptr;
    if (i < 2) {
      const auto [unscaled, by] = Scaled(x);
      x = p.Reshape(unscaled, x->shape);
      scale *= by;
    }
    if (i == 1) x = p.SwapLastAxes(x);
    operands[i] = p.Reshape(x, {heads, x->shape.end()[-2], x->shape.back()});
  }
  if (!std::isnormal(scale) || scale < 0) return nullptr;
  return p.Make({.op = Op::kAttention,
                 .shape = {heads, term->shape.end()[-2], term->shape.back()},
                 .inputs = operands,
                 .numbers = {mask == Mask::kCausal},
                 .alpha = scale});
}

}  // namespace reflexd::onnx_import
