#include "core/onnx/decide/buffers.h"

#include <algorithm>
#include <map>
#include <set>

#include "core/graph/builder.h"
#include "core/onnx/decide/cells.h"
#include "core/onnx/terms/program.h"

namespace reflexd::onnx_import {
namespace {

// Stands for an element that is no copy of one of the input's.
constexpr int64_t kFromElsewhere = -1;

// The terms between `output` and its sources, inputs first.
Refs MovesBefore(Ref output) {
  Refs moves = {output};
  std::set<Ref> seen = {output};
  for (size_t i = 0; i < moves.size(); ++i) {
    for (const Ref operand : MovedOperands(moves[i])) {
      if (seen.insert(operand).second) moves.push_back(operand);
    }
  }
  std::ranges::sort(moves, {}, &Term::id);
  return moves;
}

// For each element of `output`, the index in `input` that it is a copy of while
// no episode starts. It repeats the moves on the indices themselves.
Ref CopiedIndices(Program& p, Ref input, Ref output) {
  std::map<Ref, Ref> copies = {
      {input, p.Integers(input->shape, [](int64_t i) { return i; })}};
  const auto indices = [&](Ref term) {
    return copies.contains(term)
               ? copies.at(term)
               : p.Expand(p.Scalar(kFromElsewhere, Type::kInt64), term->shape);
  };
  for (const Ref term : MovesBefore(output)) {
    const Refs operands = MovedOperands(term);
    if (std::ranges::none_of(operands,
                             [&](Ref x) { return copies.contains(x); })) {
      continue;
    }
    const bool chooses = term->op == Op::kSelect;
    if (term->op == Op::kBinary || term->op == Op::kCast ||
        (chooses && !term->inputs[0]->constant())) {
      const Ref either = p.Binary("maximum", indices(operands.front()),
                                  indices(operands.back()));
      copies[term] = p.Expand(either, term->shape);
      continue;
    }
    Recipe recipe = *term;
    recipe.type = Type::kInt64;
    std::ranges::transform(operands, recipe.inputs.begin() + (chooses ? 1 : 0),
                           indices);
    copies[term] = p.Make(std::move(recipe));
  }
  return indices(output);
}

// Whether the elements that are kept all move one way and stay in order.
// Several histories in one port each move by their own frame's size.
bool IsShift(const Ints& indices) {
  int64_t added = 0;
  int64_t forward = 0;
  int64_t backward = 0;
  int64_t last = -1;
  for (int64_t i = 0; i < std::ssize(indices); ++i) {
    if (indices[i] == kFromElsewhere) {
      ++added;
      continue;
    }
    if (indices[i] <= last || indices[i] == i) return false;
    ++(indices[i] > i ? forward : backward);
    last = indices[i];
  }
  return (forward > 0) != (backward > 0) && added > 0 &&
         std::ssize(indices) % added == 0;
}

}  // namespace

bool IsShiftedHistory(Ref input, Ref output) {
  if (input->size() > kMaxStateSize ||
      std::ranges::count(StateSources(output), input) == 0) {
    return false;
  }
  // The indices are freed at once, so they do not count against the file.
  Budget budget(0);
  Program scratch(budget);
  const Ref indices = CopiedIndices(scratch, input, output);
  return indices->constant() && IsShift(indices->values->ints);
}

bool IsWrittenCache(Ref input, Ref output) {
  bool written = false;
  // A scatter is traced as one such choice for each place that it writes.
  for (output = Unreshaped(output);
       output->op == Op::kSelect &&
       Unreshaped(output->inputs[0])->is(Op::kBinary, "equal") &&
       !output->inputs[1]->constant() &&
       output->inputs[1]->size() < output->size();
       output = Unreshaped(output->inputs[2])) {
    written = true;
  }
  return written && StateSources(output) == Refs{input};
}

}  // namespace reflexd::onnx_import
