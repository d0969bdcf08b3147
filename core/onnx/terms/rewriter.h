#pragma once

#include <functional>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "core/onnx/terms/program.h"

namespace reflexd::onnx_import {

// One pass over the terms that some outputs need, inputs first.
class Rewriter {
 public:
  // `fresh` is `old` on rewritten inputs. Returns a term with the same values
  // in the same order, or null to keep `fresh`.
  using Rule = std::function<Ref(Ref old, Ref fresh)>;

  explicit Rewriter(Program& program) : p(program) {}

  Refs Run(const Refs& outputs, const Rule& rule);

  Ref Rewritten(Ref old) const { return rewritten_.at(old); }
  // Whether a rewritten term has one reader. To absorb one that has more would
  // be right, but would compute it twice.
  bool Alone(Ref term) const { return !shared_.contains(term); }

  Program& p;

 private:
  std::unordered_map<Ref, Ref> rewritten_;
  std::unordered_set<Ref> shared_;
};

// If `term` is that operation, tries `match` on its operands in both orders.
// Returns the first result that is true.
template <typename Match>
auto EitherOrder(Ref term, const char* operation, const Match& match) {
  decltype(match(term, term)) result{};
  if (!term->is(Op::kBinary, operation)) return result;
  result = match(term->inputs[0], term->inputs[1]);
  return result ? result : match(term->inputs[1], term->inputs[0]);
}

// The value of a constant that is one finite number.
std::optional<float> Number(Ref term);
bool IsNumber(Ref term, float value);
// The input of that activation, or null.
Ref Argument(Ref term, const char* function);
// `term` as another times a number, which may be 1.
std::pair<Ref, float> Scaled(Ref term);

}  // namespace reflexd::onnx_import
