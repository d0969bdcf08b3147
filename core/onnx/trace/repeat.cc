#include "core/onnx/trace/repeat.h"

#include <algorithm>
#include <set>

#include "core/graph/builder.h"
#include "core/onnx/decide/cells.h"
#include "core/onnx/trace/node_reader.h"

namespace reflexd::onnx_import {
namespace {

// A turn costs a few small operations of its own, to count and to hand values
// on. They matter only beside a body of about this size.
constexpr int64_t kSmallBody = 64;
constexpr int64_t kFewTurns = 64;

bool IsTensor(Ref x) { return x->op != Op::kSequence && x->size() > 0; }

// Unrolled, a cell shows which input is its old state and which output its new.
bool CarriesCell(const Refs& next) {
  std::set<Ref> states;
  for (const RecurrentCell& cell : FindCells(next))
    states.insert({cell.next, cell.hidden});
  return std::ranges::any_of(next, [&](Ref value) {
    return std::ranges::any_of(StateSources(value), [&](Ref source) {
      return source->op == Op::kCarry || states.contains(source);
    });
  });
}

// As a scan over a stack of layers does. Unrolled, those are packed weights.
bool PicksWeights(Ref term) {
  return term->op == Op::kMatMul &&
         std::ranges::any_of(
             term->inputs, [](Ref x) { return x->turn != nullptr && !x->fed; });
}

bool IsBetterUnrolled(Program& p, Ref end, const Refs& next) {
  const Ref turn = end->inputs[0];
  if (TurnsOf(turn) > kMaxUnrolledSteps) return false;
  if (!end->fed) return true;  // It folds into constants.
  Refs body = Reachable({end});
  p.budget().SpendWork(256 * std::ssize(body));
  std::erase_if(body, [&](Ref term) { return term->turn != turn; });
  return (TurnsOf(turn) <= kFewTurns && std::ssize(body) <= kSmallBody) ||
         std::ranges::any_of(body, PicksWeights) || CarriesCell(next);
}

// One trace of the body.
struct Turn {
  Ref number = nullptr;
  Refs carried;
  Refs results;
};

// The body reads a value that is `fixed` as it was before the loop.
std::optional<Turn> TraceOnce(Program& p, int64_t turns, const Refs& first,
                              const std::vector<bool>& fixed,
                              const TraceTurn& trace_turn) {
  Turn turn{p.Turn(turns), first};
  for (size_t i = 0; i < first.size(); ++i) {
    if (fixed[i]) continue;
    const int64_t index = std::count(
        fixed.begin(), fixed.begin() + static_cast<int64_t>(i), false);
    turn.carried[i] = p.Make({.op = Op::kCarried,
                              .type = first[i]->type,
                              .shape = first[i]->shape,
                              .inputs = {turn.number, first[i]},
                              .numbers = {index}});
  }
  p.loops().turn = turn.number;
  try {
    turn.results = trace_turn(turn.number, turn.carried);
  } catch (const Refusal&) {
    // If the turn's number was not the cause, unrolling meets it again.
  }
  p.loops().turn = nullptr;
  if (turn.results.empty() || !std::ranges::all_of(turn.results, IsTensor))
    return std::nullopt;
  for (size_t i = 0; i < first.size(); ++i) {
    if (turn.results[i]->shape != first[i]->shape ||
        turn.results[i]->type != first[i]->type)
      return std::nullopt;
  }
  return turn;
}

std::optional<Refs> EndLoop(Program& p, const Refs& first,
                            const std::vector<bool>& fixed, const Turn& turn) {
  Refs inputs = {turn.number};
  Refs next;
  for (size_t i = 0; i < first.size(); ++i) {
    if (fixed[i]) continue;
    inputs.push_back(first[i]);
    next.push_back(turn.results[i]);
  }
  inputs.insert(inputs.end(), next.begin(), next.end());
  inputs.insert(inputs.end(), turn.results.begin() + std::ssize(first),
                turn.results.end());
  if (inputs.size() == 1) return first;
  const Ref end = p.Make(
      {.op = Op::kLoop, .inputs = inputs, .numbers = {std::ssize(next)}});
  if (IsBetterUnrolled(p, end, next)) return std::nullopt;

  Refs results;
  int64_t index = 0;
  for (const Ref last : turn.results) {
    const bool collected = results.size() >= first.size();
    if (!collected && fixed[results.size()]) {
      results.push_back(last);
      continue;
    }
    p.loops().hide_constants |= !last->fed;
    Shape shape = last->shape;
    if (collected) shape.insert(shape.begin(), TurnsOf(turn.number));
    results.push_back(p.Make({.op = Op::kLoopResult,
                              .type = last->type,
                              .shape = shape,
                              .inputs = {end},
                              .numbers = {index++}}));
  }
  return results;
}

}  // namespace

std::optional<Refs> Repeat(Program& p, int64_t turns, const Refs& first,
                           const TraceTurn& trace_turn) {
  if (turns < 2 || turns > kMaxTurns || std::ssize(first) >= kMaxNodeInputs ||
      !std::ranges::all_of(first, IsTensor) ||
      (p.loops().unroll && turns <= kMaxUnrolledSteps))
    return std::nullopt;
  // Loops cannot nest, so the shorter of two is unrolled.
  if (const Ref outer = p.loops().turn) {
    if (turns > TurnsOf(outer)) Refuse("it is longer than the loop around it");
    return std::nullopt;
  }
  std::vector<bool> fixed(first.size());
  std::optional<Turn> turn = TraceOnce(p, turns, first, fixed, trace_turn);
  if (!turn) return std::nullopt;
  // Some exporters hand on all that a body reads, even its weights.
  for (size_t i = 0; i < first.size(); ++i)
    fixed[i] = turn->results[i] == turn->carried[i];
  if (std::ranges::count(fixed, true) > 0)
    turn = TraceOnce(p, turns, first, fixed, trace_turn);
  return turn ? EndLoop(p, first, fixed, *turn) : std::nullopt;
}

}  // namespace reflexd::onnx_import
