// The part of Backprop that hands whole sequences to a device's Recurrence.

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/train/backprop.h"

namespace reflexd {

void Backprop::FindWholeCells(std::vector<ops::BufferId>& kept) {
  for (train::CellLoop& loop :
       train::FindCellLoops(program_, forward_stages_)) {
    std::unique_ptr<Recurrence> recurrence = engine_->NewRecurrence(loop.cell);
    if (recurrence == nullptr) continue;
    // It uses these at other times than the ops do.
    kept.push_back(loop.x);
    for (const ops::Carry& state : loop.states) kept.push_back(state.current);
    if (loop.dx) kept.push_back(*loop.dx);
    whole_cells_.push_back({std::move(loop), std::move(recurrence)});
  }
}

Backprop::WholeCell* Backprop::CellOf(const train::Stage& stage,
                                      bool against_time) {
  const auto cell = std::ranges::find_if(whole_cells_, [&](const WholeCell& c) {
    return against_time
               ? c.ran && std::ranges::count(stage.ops, c.loop.gradient) > 0
               : c.loop.stage == &stage;
  });
  return cell == whole_cells_.end() ? nullptr : &*cell;
}

bool Backprop::IsReplaced(const train::Stage& stage) const {
  if (stage.loop || stage.ops.empty()) return false;
  return std::ranges::any_of(whole_cells_, [&](const WholeCell& cell) {
    return cell.ran && std::ranges::count(cell.loop.replaced, stage.ops[0]) > 0;
  });
}

absl::Status Backprop::ForwardWhole(WholeCell& cell) {
  cell.ran = false;
  if (resets_midway_) return absl::OkStatus();
  const train::CellLoop& loop = cell.loop;
  for (const ops::Op* op : loop.resets) RETURN_IF_ERROR(RunOp(*op, 0, 1));
  Recurrence::Pass pass{.steps = steps_,
                        .rows = rows_,
                        .inputs = {At(loop.x), At(loop.states[0].current)},
                        .y = At(loop.states[0].next)};
  for (size_t i = 0; i < loop.parameters.size(); ++i) {
    pass.parameters[i] = At(loop.parameters[i]);
  }
  if (loop.states.size() > 1) {
    pass.inputs.c = At(loop.states[1].current);
    pass.last_c = At(loop.states[1].next, steps_ - 1);
  }
  ASSIGN_OR_RETURN(cell.ran, cell.recurrence->Forward(pass));
  return absl::OkStatus();
}

// With nothing carried, the loop's ops can take all steps at once. Those before
// the cell then sum what reaches h from outside, and those after it pass on the
// first step's gradient.
absl::Status Backprop::BackwardWhole(const WholeCell& cell,
                                     const train::Stage& stage) {
  for (const ops::Carry& carry : stage.carries) {
    RETURN_IF_ERROR(ZeroSteps(carry.current));
  }
  for (const ops::Op* op : stage.ops) {
    if (std::ranges::count(cell.loop.replaced, op) > 0) continue;
    RETURN_IF_ERROR(op == cell.loop.gradient ? BackwardCell(cell)
                                             : RunOp(*op, 0, steps_));
  }
  return absl::OkStatus();
}

absl::Status Backprop::BackwardCell(const WholeCell& cell) {
  const train::CellLoop& loop = cell.loop;
  const auto at = [&](std::optional<ops::BufferId> id) {
    return id ? At(*id) : nullptr;
  };
  // An LSTM's dc. A GRU's is a share of dh, all of which goes to loop.dh here.
  const ops::BufferId direct = loop.gradient->outputs[1];
  RETURN_IF_ERROR(ZeroSteps(direct));
  RETURN_IF_ERROR(ZeroSteps(*loop.dh));
  Recurrence::Parameters totals = {};
  std::ranges::transform(loop.totals, totals.begin(), at);
  return cell.recurrence->Backward(
      At(loop.gradient->inputs[3]),
      {at(loop.dx), at(loop.dh), loop.states.size() > 1 ? At(direct) : nullptr},
      totals);
}

absl::Status Backprop::ZeroSteps(ops::BufferId id) {
  return engine_->Zero(At(id), steps_ * rows_ * program_.buffers[id].size);
}

}  // namespace reflexd
