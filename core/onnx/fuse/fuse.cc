#include "core/onnx/fuse/fuse.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace reflexd::onnx_import {
namespace {

// Exporters round these constants to float, some of them to seven digits.
bool Near(double value, double expected) {
  return std::abs(value - expected) <= 1e-6 * expected;
}

// A product, however its multiplications were grouped.
struct Factors {
  Refs terms;
  double coefficient = 1;

  Factors(const Rewriter& r, Ref product) { Add(r, product, 0); }

 private:
  void Add(const Rewriter& r, Ref term, int depth) {
    const bool opens = depth == 0 || (depth < 4 && r.Alone(term));
    const auto [scaled, by] = Scaled(term);
    if (opens && scaled != term) {
      coefficient *= by;
      Add(r, scaled, depth + 1);
    } else if (opens && term->is(Op::kBinary, "multiply")) {
      for (const Ref input : term->inputs) Add(r, input, depth + 1);
    } else {
      terms.push_back(term);
    }
  }
};

bool IsProduct(const Rewriter& r, Ref term, const Refs& terms,
               double coefficient) {
  const Factors factors(r, term);
  return factors.terms == terms && Near(factors.coefficient, coefficient);
}

// The name of the GELU that is x * `gate` / 2, or null.
const char* GeluWithGate(const Rewriter& r, Ref x, Ref gate) {
  const Ref curve = EitherOrder(gate, "add", [](Ref a, Ref one) {
    return IsNumber(one, 1) ? a : nullptr;
  });
  if (curve == nullptr) return nullptr;
  if (const Ref scaled = Argument(curve, "erf")) {
    return IsProduct(r, scaled, {x}, 1 / std::numbers::sqrt2) ? "gelu"
                                                              : nullptr;
  }
  if (Argument(curve, "tanh") == nullptr) return nullptr;
  const auto [sum, scale] = Scaled(curve->inputs[0]);
  const bool cubic = EitherOrder(sum, "add", [&](Ref a, Ref cube) {
    return a == x && IsProduct(r, cube, {x, x, x}, 0.044715);
  });
  return cubic && Near(scale, std::sqrt(2 / std::numbers::pi)) ? "gelu_tanh"
                                                               : nullptr;
}

// The name of the activation that is x * `gate`, or null.
const char* ActivationWithGate(Ref x, Ref gate) {
  if (Argument(gate, "sigmoid") == x) return "silu";
  if (Argument(gate, "hard_sigmoid") == x) return "hard_swish";
  const Ref inner = Argument(gate, "tanh");
  return inner != nullptr && Argument(inner, "softplus") == x ? "mish"
                                                              : nullptr;
}

Ref FuseActivation(Rewriter& r, Ref term) {
  const Factors factors(r, term);
  if (factors.terms.size() != 2) return nullptr;
  for (const int i : {0, 1}) {
    const Ref x = factors.terms[i];
    const Ref gate = factors.terms[1 - i];
    const char* function =
        factors.coefficient == 1     ? ActivationWithGate(x, gate)
        : factors.coefficient == 0.5 ? GeluWithGate(r, x, gate)
                                     : nullptr;
    if (function != nullptr) return r.p.Unary(function, x);
  }
  return nullptr;
}

// d / sqrt(mean(d * d) + epsilon), where d = x - mean(x).
Ref FuseLayerNorm(Rewriter& r, Ref term) {
  Ref d = nullptr;
  Ref root = nullptr;
  if (term->function == "divide") {
    d = term->inputs[0];
    root = term->inputs[1];
  }
  EitherOrder(term, "multiply", [&](Ref a, Ref b) {
    if (!b->is(Op::kBinary, "divide") || !IsNumber(b->inputs[0], 1))
      return false;
    d = a;
    root = b->inputs[1];
    return true;
  });
  if (d == nullptr || !d->is(Op::kBinary, "subtract") ||
      Argument(root, "sqrt") == nullptr) {
    return nullptr;
  }
  const Ref x = d->inputs[0];
  const Ref mean = d->inputs[1];
  if (!mean->is(Op::kReduce, "mean") || mean->inputs[0] != x) return nullptr;
  return EitherOrder(root->inputs[0], "add",
                     [&](Ref variance, Ref epsilon) -> Ref {
                       if (!variance->is(Op::kReduce, "mean") ||
                           variance->axes != mean->axes ||
                           !variance->inputs[0]->is(Op::kBinary, "multiply") ||
                           variance->inputs[0]->inputs != Refs{d, d} ||
                           Number(epsilon).value_or(0) <= 0) {
                         return nullptr;
                       }
                       return r.p.Make({Op::kLayerNorm,
                                        x->type,
                                        x->shape,
                                        {x},
                                        "",
                                        mean->axes,
                                        {},
                                        epsilon->at(0)});
                     });
}

Ref Bound(Rewriter& r, Ref x, Ref limit, bool is_lower) {
  Program& p = r.p;
  if (!limit->constant()) return nullptr;
  if (is_lower && IsNumber(limit, 0) && x->op != Op::kBound) {
    return p.Unary("relu", x);
  }
  limit = limit->size() == 1 ? p.Reshape(limit, {1})
                             : Along(p, limit, x->shape, {x->rank() - 1});
  if (limit == nullptr) return nullptr;
  if (limit->size() == 1 && limit->at(0) == (is_lower ? -INFINITY : INFINITY)) {
    return x;
  }
  Refs inputs = {x, p.Reshape(p.Scalar(-INFINITY), {1}),
                 p.Reshape(p.Scalar(INFINITY), {1})};
  const size_t side = is_lower ? 1 : 2;
  if (x->op == Op::kBound && r.Alone(x) && x->inputs[side] == inputs[side]) {
    inputs = x->inputs;
  }
  inputs[side] = limit;
  const Ref ordered = p.Binary("less_equal", inputs[1], inputs[2]);
  if (p.Reduce("min", ordered, {0})->at(0) == 0) return nullptr;
  return p.Make({Op::kBound, x->type, x->shape, inputs});
}

Ref FuseBound(Rewriter& r, Ref term) {
  for (const char* operation : {"maximum", "minimum"}) {
    const Ref bound = EitherOrder(term, operation, [&](Ref x, Ref limit) {
      return Bound(r, x, limit, term->function == "maximum");
    });
    if (bound != nullptr) return bound;
  }
  return nullptr;
}

// x * 1, x + 0 and the like. A normalizer of one feature may look the same.
Ref DropIdentity(Rewriter& /*r*/, Ref term) {
  const std::string& operation = term->function;
  const bool scales = operation == "multiply" || operation == "divide";
  if (!scales && operation != "add" && operation != "subtract") return nullptr;
  const bool commutes = operation == "multiply" || operation == "add";
  for (int side = 1; side >= (commutes ? 0 : 1); --side) {
    const Ref x = term->inputs[1 - side];
    const Ref other = term->inputs[side];
    if (IsNumber(other, scales ? 1 : 0) && CoveredAxes(other, x).empty())
      return x;
  }
  return nullptr;
}

// The operation broadcasts by itself.
Ref DropExpand(Rewriter& r, Ref term) {
  Recipe recipe = *term;
  for (const int side : {0, 1}) {
    const Ref x = term->inputs[side];
    if (x->op == Op::kExpand && term->inputs[1 - side]->shape == term->shape) {
      recipe.inputs[side] = x->inputs[0];
      return r.p.Make(recipe);
    }
  }
  return nullptr;
}

Ref FuseArithmetic(Rewriter& r, Ref term) {
  if (term->op != Op::kBinary || term->type != Type::kFloat) return nullptr;
  for (const auto rule : {FuseStandardize, DropIdentity, FuseLayerNorm,
                          FuseActivation, FuseBound, DropExpand}) {
    if (const Ref fused = rule(r, term)) return fused;
  }
  return nullptr;
}

// Entities that are each joined to one shared vector before a dense layer: that
// vector's share of the product is computed once.
Ref HoistSharedColumns(Rewriter& r, Ref term) {
  if (term->op != Op::kDense || !r.Alone(term->inputs[1])) return nullptr;
  const Ref joined = term->inputs[0];
  const int64_t last = term->rank() - 1;
  if (joined->op != Op::kConcat || joined->axes[0] != last ||
      joined->inputs.size() != 2 || !r.Alone(joined)) {
    return nullptr;
  }
  const int side = joined->inputs[0]->op == Op::kExpand ? 0 : 1;
  const Ref repeated = joined->inputs[side];
  if (repeated->op != Op::kExpand ||
      repeated->inputs[0]->shape[last] != repeated->shape[last]) {
    return nullptr;
  }
  const auto columns = [&](int part) {
    return r.p.Slice(term->inputs[1], 1,
                     part == 0 ? 0 : joined->inputs[0]->shape[last],
                     joined->inputs[part]->shape[last]);
  };
  const Ref bias = term->inputs.size() > 2 ? term->inputs[2] : nullptr;
  const Ref once = r.p.Dense(repeated->inputs[0], columns(side), bias);
  return r.p.Add(r.p.Dense(joined->inputs[1 - side], columns(1 - side)), once);
}

}  // namespace

Refs Fuse(Program& program, const Refs& outputs) {
  const std::set<Ref> pinned = PinnedWeights(outputs);
  Rewriter layers(program);
  const Refs fused = layers.Run(outputs, [&](Ref, Ref term) -> Ref {
    if (const Ref better = FuseArithmetic(layers, term)) return better;
    if (const Ref better = FuseWeights(layers, term, pinned)) return better;
    return FuseAttention(layers, term);
  });
  Rewriter products(program);
  return products.Run(FuseCells(program, fused), [&](Ref, Ref term) {
    const Ref hoisted = HoistFixedColumns(products, term);
    return hoisted != nullptr ? hoisted : HoistSharedColumns(products, term);
  });
}

}  // namespace reflexd::onnx_import
