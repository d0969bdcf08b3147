#include "core/onnx/terms/rewriter.h"

#include <cmath>

namespace reflexd::onnx_import {

Refs Rewriter::Run(const Refs& outputs, const Rule& rule) {
  const Refs terms = Reachable(outputs);
  std::unordered_map<Ref, int> readers;
  for (const Ref output : outputs) ++readers[output];
  for (const Ref term : terms) {
    for (const Ref input : term->inputs) ++readers[input];
  }
  for (const Ref old : terms) {
    Ref fresh = old;
    if (!old->inputs.empty()) {
      p.set_origin(old->origin);
      Recipe recipe = *old;
      for (Ref& input : recipe.inputs) input = Rewritten(input);
      fresh = old->op == Op::kReshape ? p.Reshape(recipe.inputs[0], old->shape)
                                      : p.Make(std::move(recipe));
      // A pattern does not check whether its constants broadcast the result.
      const Ref better = rule(old, fresh);
      if (better != nullptr && better->size() == old->size()) {
        fresh = p.Reshape(better, old->shape);
      }
    }
    rewritten_[old] = fresh;
    if (readers[old] > 1) shared_.insert(fresh);
  }
  Refs results;
  for (const Ref output : outputs) results.push_back(Rewritten(output));
  return results;
}

std::optional<float> Number(Ref term) {
  if (!term->constant() || term->size() != 1 || !std::isfinite(term->at(0))) {
    return std::nullopt;
  }
  return term->at(0);
}

bool IsNumber(Ref term, float value) { return Number(term) == value; }

Ref Argument(Ref term, const char* function) {
  return term->is(Op::kUnary, function) ? term->inputs[0] : nullptr;
}

std::pair<Ref, float> Scaled(Ref term) {
  if (term->op != Op::kBinary || term->type != Type::kFloat) return {term, 1};
  const Ref a = term->inputs[0];
  const Ref b = term->inputs[1];
  if (term->function == "multiply") {
    if (Number(b)) return {a, *Number(b)};
    if (Number(a)) return {b, *Number(a)};
  }
  if (term->function == "divide" && std::isnormal(Number(b).value_or(0))) {
    return {a, 1 / *Number(b)};
  }
  return {term, 1};
}

}  // namespace reflexd::onnx_import
