#include "core/onnx/check/doubles.h"

#include <algorithm>
#include <cmath>

#include "core/graph/element_type.h"
#include "core/onnx/decide/cells.h"
#include "core/onnx/terms/rewriter.h"

namespace reflexd::onnx_import {
namespace {

// Whether its values are its inputs', but for their signs and fractions.
bool KeepsDigits(Ref term) {
  using enum Op;
  const Op op = term->op;
  return op == kReshape || op == kTranspose || op == kSlice || op == kConcat ||
         op == kExpand || op == kPad || op == kGather || op == kSelect ||
         op == kBound || op == kCarried || op == kLoop || op == kLoopResult ||
         IsOneOf(term, kBinary, {"minimum", "maximum"}) ||
         IsOneOf(term, kReduce, {"min", "max"}) ||
         IsOneOf(term, kUnary,
                 {"negate", "abs", "relu", "trunc", "floor", "ceil", "round"});
}

bool IsAddition(Ref term) {
  return IsOneOf(term, Op::kBinary, {"add", "subtract"});
}

bool IsRemainder(Ref term) {
  return IsOneOf(term, Op::kBinary, {"fmod", "remainder"});
}

bool IsLongSum(Ref term) {
  return term->op == Op::kDense || term->op == Op::kMatMul ||
         term->is(Op::kReduce, "sum");
}

// Whether whole inputs give a whole result. Fusion makes a kStandardize of any
// (x + a) * b.
bool IsWholeArithmetic(Ref term) {
  return IsAddition(term) || IsRemainder(term) || IsLongSum(term) ||
         IsOneOf(term, Op::kBinary, {"multiply", "power"}) ||
         term->op == Op::kStandardize;
}

Refs ComputedFloatInputs(Ref term) {
  Refs inputs = term->inputs;
  std::erase_if(inputs,
                [](Ref x) { return x->constant() || x->type != Type::kFloat; });
  return inputs;
}

class DoubleSearch {
 public:
  DoubleSearch(const Refs& outputs, Budget& budget)
      : terms_(Reachable(outputs)), budget_(budget) {}

  ExactDoubles Run(const std::vector<std::pair<Ref, Ref>>& states) && {
    AddFromIntegers();
    AddBeforeRemaindersAndCasts();
    for (const auto& [input, next] : states) AddCounter(input, next);
    return std::move(found_);
  }

 private:
  // One beyond the limit is no count, but such as the -1e9 of a mask.
  bool IsWholeConstant(Ref term) {
    if (!term->constant()) return false;
    budget_.SpendWork(term->size());
    return std::ranges::all_of(term->values->floats, [](float x) {
      return x == std::trunc(x) && std::abs(x) <= kLargestWhole;
    });
  }

  void BoundInputs(Ref term) {
    for (const Ref x : ComputedFloatInputs(term)) found_.bounded.insert(x);
  }

  void AddFromIntegers() {
    std::unordered_set<Ref> whole;
    const auto is_whole = [&](Ref x) {
      return x->type != Type::kFloat || whole.contains(x) || IsWholeConstant(x);
    };
    for (const Ref term : terms_) {
      if (term->type != Type::kFloat) continue;
      const bool computes = IsWholeArithmetic(term);
      if (!computes && !KeepsDigits(term) && term->op != Op::kCast) continue;
      // A bound's open side is infinite.
      if (term->op == Op::kBound
              ? !is_whole(term->inputs[0])
              : !std::ranges::all_of(term->inputs, is_whole)) {
        continue;
      }
      whole.insert(term);
      if (!computes) continue;
      found_.bounded.insert(term);
      BoundInputs(term);
      if (IsLongSum(term)) found_.sums.insert(term);
    }
  }

  // These read the last digits, which a large number on the way has lost. What
  // a layer with weights gives is approximate anyway.
  void AddBeforeRemaindersAndCasts() {
    std::unordered_set<Ref> read;
    for (const Ref term : Refs(terms_.rbegin(), terms_.rend())) {
      const bool exact = read.contains(term) && !term->learned;
      const bool computes =
          IsRemainder(term) || (exact && (IsWholeArithmetic(term) ||
                                          term->is(Op::kBinary, "divide")));
      if (computes) BoundInputs(term);
      if (computes || term->op == Op::kCast || (exact && KeepsDigits(term))) {
        for (const Ref x : ComputedFloatInputs(term)) read.insert(x);
      }
    }
  }

  // Whether a state may count by it. One that adds a network's result or a
  // fraction is an integrator.
  bool IsCountingStep(Ref step) {
    if (step->constant()) return IsWholeConstant(step);
    const float scale = Scaled(step).second;
    return step->op == Op::kCast ||
           (!step->learned && scale == std::trunc(scale));
  }

  void AddCounter(Ref input, Ref next) {
    budget_.SpendWork(std::ssize(terms_));
    std::unordered_set<Ref> before_next = {next};
    for (const Ref term : Refs(terms_.rbegin(), terms_.rend())) {
      if (!before_next.contains(term)) continue;
      const Refs operands = KeepsDigits(term) || IsAddition(term)
                                ? term->inputs
                                : MovedOperands(term);
      before_next.insert(operands.begin(), operands.end());
    }
    std::unordered_set<Ref> counts = {input};
    const auto is_count = [&](Ref x) { return counts.contains(x); };
    for (const Ref term : terms_) {
      if (!before_next.contains(term) ||
          std::ranges::none_of(term->inputs, is_count)) {
        continue;
      }
      if (KeepsDigits(term) || !MovedOperands(term).empty()) {
        counts.insert(term);
      } else if (IsAddition(term) &&
                 IsCountingStep(
                     term->inputs[is_count(term->inputs[0]) ? 1 : 0])) {
        counts.insert(term);
        found_.bounded.insert(term);
      }
    }
  }

  const Refs terms_;
  Budget& budget_;
  ExactDoubles found_;
};

}  // namespace

ExactDoubles FindExactDoubles(const Refs& outputs,
                              const std::vector<std::pair<Ref, Ref>>& states,
                              Budget& budget) {
  return DoubleSearch(outputs, budget).Run(states);
}

}  // namespace reflexd::onnx_import
