#include "core/plan/repeat.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/base/status.h"
#include "core/ops/terms.h"

namespace reflexd {
namespace {

using ops::BufferId;
using ops::Term;

Shape Stacked(int64_t count, Shape shape) {
  shape.insert(shape.begin(), count);
  return shape;
}

// Unlike a Map, it is never fused into the op that wrote its input.
ops::Rearrange Copying(const Term& x) {
  return {{{{x.size()}, {0, {1}}, {0, {1}}}}};
}

Term CopyOf(const Term& x) { return x.emitter->Emit(Copying(x), {x}, x.shape); }

Term Zeros(ops::Emitter& emitter, const Shape& shape) {
  return Batched(Expand(emitter.Scalar(0), shape));
}

// One turn's ops, on their way to being a stretch that repeats.
class Repetition {
 public:
  explicit Repetition(ops::Emitter& emitter)
      : emitter_(emitter),
        program_(emitter.program()),
        first_op_(program_.ops.size()),
        first_guard_(program_.guards.size()) {}

  // `first` must be a value of its own, which the turns then overwrite.
  Term Carry(Term first) {
    changing_.insert(first.buffer);
    return first;
  }

  void SetNext(const Term& current, const Term& next) {
    if (next.buffer == current.buffer) return;
    // Another carried value may be overwritten before this one is.
    updates_.emplace_back(
        current, changing_.contains(next.buffer) ? CopyOf(next) : next);
  }

  Term Collect(const Term& item, const Term& turn, int64_t turns) {
    Term all = Zeros(emitter_, Stacked(turns, item.shape));
    emitter_.EmitInto(ops::Collect{item.size()}, {Batched(item), turn}, {all});
    return all;
  }

  void Finish(int64_t turns) {
    // A guard that is not finite in any turn fails the row.
    for (size_t i = first_guard_; i < program_.guards.size(); ++i) {
      const BufferId id = program_.guards[i];
      const Term guard = emitter_.View(id, {program_.buffers[id].size});
      const Term sum = Carry(Zeros(emitter_, guard.shape));
      SetNext(sum, ops::Apply(Function::kMultiplyAdd,
                              {guard, emitter_.Scalar(0), sum}));
      program_.guards[i] = sum.buffer;
    }
    const auto own = absl::MakeSpan(program_.ops).subspan(first_op_);
    for (ops::Op& op : own) {
      const auto changes = [&](BufferId id) { return changing_.contains(id); };
      if (std::ranges::none_of(op.inputs, changes)) continue;
      op.turns = turns;
      changing_.insert(op.outputs.begin(), op.outputs.end());
    }
    std::stable_partition(own.begin(), own.end(),
                          [](const ops::Op& op) { return op.turns == 1; });
    for (const auto& [current, next] : updates_) {
      emitter_.EmitInto(Copying(next), {next}, {current});
      program_.ops.back().turns = turns;
    }
  }

 private:
  ops::Emitter& emitter_;
  ops::Program& program_;
  const size_t first_op_;
  const size_t first_guard_;
  std::set<BufferId> changing_;                 // From turn to turn.
  std::vector<std::pair<Term, Term>> updates_;  // Carried and next values.
};

}  // namespace

absl::StatusOr<std::vector<Term>> SpellTurnsOut(ops::Emitter& emitter,
                                                int64_t turns,
                                                std::vector<Term> carried,
                                                EmitTurn emit_turn) {
  std::vector<std::vector<Term>> collected;
  for (int64_t turn = 0; turn < turns; ++turn) {
    ASSIGN_OR_RETURN(
        const std::vector<Term> results,
        emit_turn(emitter.Scalar(static_cast<float>(turn)), carried));
    auto result = results.begin();
    for (Term& value : carried) value = *result++;
    collected.resize(results.size() - carried.size());
    for (std::vector<Term>& items : collected) {
      items.push_back(Reshape(*result, Stacked(1, result->shape)));
      ++result;
    }
  }
  for (const std::vector<Term>& items : collected)
    carried.push_back(ops::Concat(items, 0));
  return carried;
}

absl::StatusOr<std::vector<Term>> RepeatTurn(ops::Emitter& emitter,
                                             int64_t turns,
                                             std::vector<Term> carried,
                                             EmitTurn emit_turn) {
  Repetition loop(emitter);
  const Term turn = loop.Carry(Zeros(emitter, {}));
  for (Term& value : carried) value = loop.Carry(CopyOf(value));
  ASSIGN_OR_RETURN(std::vector<Term> results, emit_turn(turn, carried));
  for (size_t i = 0; i < results.size(); ++i) {
    if (i < carried.size()) {
      loop.SetNext(carried[i], std::exchange(results[i], carried[i]));
    } else {
      results[i] = loop.Collect(results[i], turn, turns);
    }
  }
  loop.SetNext(turn, turn + 1);
  loop.Finish(turns);
  return results;
}

}  // namespace reflexd
