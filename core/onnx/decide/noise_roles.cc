#include "core/onnx/decide/noise_roles.h"

#include <algorithm>
#include <cmath>

#include "core/onnx/terms/rewriter.h"

namespace reflexd::onnx_import {
namespace {

bool IsElementwise(Ref term) {
  const Op op = term->op;
  return op == Op::kUnary || op == Op::kBinary || op == Op::kSelect ||
         op == Op::kCast;
}

bool Moves(Ref term) {
  const Op op = term->op;
  return op == Op::kReshape || op == Op::kTranspose || op == Op::kSlice ||
         op == Op::kConcat || op == Op::kExpand || op == Op::kPad ||
         op == Op::kGather || op == Op::kCarry;
}

bool Adds(Ref term) { return IsOneOf(term, Op::kBinary, {"add", "subtract"}); }
bool Clips(Ref term) {
  return IsOneOf(term, Op::kBinary, {"minimum", "maximum"});
}
bool Compares(Ref term) {
  return IsOneOf(term, Op::kBinary, {"less", "less_equal"});
}
bool Scales(Ref term) {
  return term->is(Op::kBinary, "multiply") ||
         (term->is(Op::kBinary, "divide") &&
          term->inputs[1]->random == nullptr);
}
bool Chooses(Ref term) {
  return term->is(Op::kSoftmax, "softmax") ||
         IsOneOf(term, Op::kReduce, {"argmax", "argmin"});
}

Refs RandomInputsOf(Ref term) {
  Refs random = term->inputs;
  std::erase_if(random, [](Ref x) { return x->random == nullptr; });
  return random;
}

// Whether `term`, whose random inputs are actions, is still one. What only
// rises or only falls takes a median to a median.
bool ShapesAction(Ref term, const Refs& actions) {
  const auto is_choice = [](Ref x) { return x->type != Type::kFloat; };
  if (Moves(term) || term->op == Op::kSelect || term->op == Op::kCast)
    return true;
  if (IsElementwise(term) && std::ranges::all_of(actions, is_choice))
    return true;
  return actions.size() == 1 &&
         (Adds(term) || Scales(term) || Clips(term) || Compares(term) ||
          Chooses(term) ||
          IsOneOf(term, Op::kUnary,
                  {"atan", "ceil", "exp", "floor", "hard_sigmoid", "negate",
                   "relu", "round", "sigmoid", "sign", "softplus", "softsign",
                   "tanh", "trunc"}));
}

}  // namespace

bool IsFilled(Program& program, Ref term) {
  if (!term->constant() || term->size() == 0) return false;
  program.budget().SpendWork(term->size());
  for (int64_t i = 1; i < term->size(); ++i) {
    if (term->at(i) != term->at(0)) return false;
  }
  return true;
}

NoiseRoles::NoiseRoles(Program& program, const Refs& outputs) : p_(program) {
  const auto note_read = [&](Ref x, bool by_curve) {
    ++readers_[x];
    if (const Curve* curve = CurveOf(x); curve != nullptr && !by_curve)
      ++uses_[curve->draw];
  };
  for (const Ref term : Reachable(outputs)) {
    if (term->random == nullptr) continue;
    FindCurve(term);
    roles_[term] = Find(term);
    for (const Ref x : term->inputs) note_read(x, curves_.contains(term));
  }
  for (const Ref output : outputs) note_read(output, false);
}

const Curve* NoiseRoles::CurveOf(Ref term) const {
  const auto found = curves_.find(term);
  return found == curves_.end() ? nullptr : &found->second;
}

void NoiseRoles::FindCurve(Ref term) {
  const Shape probes = {std::ssize(kUniformProbes)};
  if (term->op == Op::kRandom) {
    const bool uniform = DistributionOf(term) == Distribution::kUniform;
    curves_[term] = {term, p_.Floats(probes, [&](int64_t i) {
                       return uniform ? kUniformProbes[i]
                                      : static_cast<float>(i - 1);
                     })};
    return;
  }
  if (!IsElementwise(term) && term->op != Op::kReshape) return;
  if (term->type != Type::kFloat && term->type != Type::kBool) return;
  Recipe recipe = *term;
  recipe.shape = probes;
  for (Ref& x : recipe.inputs) {
    const Curve* curve = CurveOf(x);
    if (curve != nullptr && curve->draw == term->random &&
        x->size() == term->size()) {
      x = curve->values;
    } else if (IsFilled(p_, x)) {
      x = p_.Scalar(x->at(0), x->type);
    } else {
      return;
    }
  }
  const Ref values = p_.Make(std::move(recipe));
  if (values->constant()) curves_[term] = {term->random, values};
}

Role NoiseRoles::Find(Ref term) const {
  if (term->op == Op::kRandom) return Role::kNoise;
  if (IsMostlyGreedy(term)) return Role::kAction;
  const Refs random = RandomInputsOf(term);
  const Role first = Of(random[0]);
  const bool alike =
      std::ranges::all_of(random, [&](Ref x) { return Of(x) == first; });
  if (alike && first == Role::kNoise) {
    if (const Role role = OfNoise(term); role != Role::kOther) return role;
  }
  if (curves_.contains(term)) return Role::kSkewed;
  if (alike && first == Role::kAction && ShapesAction(term, random))
    return Role::kAction;
  if (random.size() > 1) return Role::kOther;
  if (first == Role::kSkewed) return OfSkewed(term, random[0]);
  if (first != Role::kScores) return Role::kOther;
  if (Chooses(term)) return Role::kAction;
  const bool keeps_order =
      term->op == Op::kReshape || Adds(term) || Scaled(term).first != term;
  return keeps_order ? Role::kScores : Role::kOther;
}

// All of its random inputs are kNoise.
Role NoiseRoles::OfNoise(Ref term) const {
  const Refs random = RandomInputsOf(term);
  const bool joins = std::ranges::any_of(term->inputs, IsComputed);
  if (Adds(term)) return joins ? Role::kAction : Role::kNoise;
  if (Moves(term) || term->is(Op::kUnary, "negate"))
    return joins ? Role::kOther : Role::kNoise;
  if (random.size() > 1) return Role::kOther;
  const Curve* curve = CurveOf(random[0]);
  if (joins && curve != nullptr) {
    // One number that is held against many is a search of their sums, where the
    // median is not the likeliest.
    if (Compares(term) && random[0]->size() == term->size())
      return Role::kAction;
    if (Scales(term) && curve->values->at(1) == 1) return Role::kAction;
  }
  return Scales(term) || term->op == Op::kDense || term->op == Op::kMatMul ||
                 (Clips(term) && !joins)
             ? Role::kNoise
             : Role::kOther;
}

Role NoiseRoles::OfSkewed(Ref term, Ref skewed) const {
  if (skewed->type != Type::kFloat || skewed->size() != term->size() ||
      !std::ranges::any_of(term->inputs, IsComputed)) {
    return Role::kOther;
  }
  const std::vector<float>& values = CurveOf(skewed)->values->values->floats;
  const bool positive =
      std::ranges::all_of(values, [](float x) { return x > 0; });
  const bool joins =
      Adds(term) ||
      (positive && IsOneOf(term, Op::kBinary, {"multiply", "divide"}));
  return joins && std::isfinite(values[1]) ? Role::kScores : Role::kOther;
}

// As an epsilon-greedy policy is: a coin mostly picks what the model computed.
bool NoiseRoles::IsMostlyGreedy(Ref term) const {
  const Curve* coin =
      term->op == Op::kSelect ? CurveOf(term->inputs[0]) : nullptr;
  if (coin == nullptr) return false;
  const Ref values = coin->values;
  const bool is_threshold =
      values->at(0) == values->at(1) || values->at(1) == values->at(2);
  return is_threshold && IsComputed(term->inputs[values->at(1) != 0 ? 1 : 2]);
}

}  // namespace reflexd::onnx_import
