#include "core/train/cell_loops.h"

#include <algorithm>
#include <utility>

namespace reflexd::train {
namespace {

class CellLoopFinder {
 public:
  CellLoopFinder(const ops::Program& program, size_t forward_ops)
      : writer_(program.buffers.size()),
        forward_reads_(program.buffers.size()),
        backward_readers_(program.buffers.size()) {
    for (size_t i = 0; i < program.ops.size(); ++i) {
      const ops::Op& op = program.ops[i];
      for (const ops::BufferId id : op.outputs) writer_[id] = &op;
      for (const ops::BufferId id : op.inputs) {
        if (i < forward_ops) {
          ++forward_reads_[id];
        } else {
          backward_readers_[id].push_back(&op);
        }
      }
    }
    for (const ops::BufferId id : program.outputs) ++forward_reads_[id];
    for (const ops::Carry& state : program.states) ++forward_reads_[state.next];
  }

  std::optional<CellLoop> Match(const Stage& stage) const {
    // A reset for each state, the product with h, and the gates.
    if (!stage.loop || stage.ops.size() != stage.carries.size() + 2) return {};
    const ops::Op& cell = *stage.ops.back();
    const auto* gates = cell.As<ops::Gates>();
    if (gates == nullptr || cell.outputs.size() != stage.carries.size()) {
      return {};
    }
    const ops::Op* outer = ProductBehind(cell.inputs[0]);
    const ops::Op* inner = ProductBehind(cell.inputs[1]);
    if (outer == nullptr || inner == nullptr) return {};
    CellLoop loop{.cell = {*gates, outer->As<ops::Dense>()->depth},
                  .stage = &stage,
                  .x = outer->inputs[0],
                  .parameters = {outer->inputs[1], inner->inputs[1],
                                 outer->inputs[2], inner->inputs[2]},
                  .states = {{inner->inputs[0], cell.outputs[0]}}};
    // Only h after each step comes out of a Recurrence, so nothing else may
    // read the rest.
    const ops::BufferId h = inner->inputs[0];
    const ops::BufferId last = cell.inputs[2];
    if (gates->kind == ops::Gates::Kind::kLstm) {
      loop.states.push_back({last, cell.outputs[1]});
      if (forward_reads_[h] != 1 || forward_reads_[last] != 1 ||
          forward_reads_[cell.outputs[1]] != 1) {
        return {};
      }
    } else if (last != h || forward_reads_[h] != 2) {
      return {};
    }
    for (const ops::Carry& state : loop.states) {
      if (!IsReset(state, stage)) return {};
      loop.resets.push_back(writer_[state.current]);
    }
    if (!MatchBackward(cell.inputs[0], loop)) return {};
    return loop;
  }

 private:
  const ops::Op* ProductBehind(ops::BufferId sums) const {
    const ops::Op* op = writer_[sums];
    const bool plain = op != nullptr && op->As<ops::Dense>() != nullptr &&
                       op->inputs.size() == 3 && forward_reads_[sums] == 1;
    return plain ? op : nullptr;
  }

  // Whether the state is one of the stage's carries, behind its reset.
  bool IsReset(const ops::Carry& state, const Stage& stage) const {
    const ops::Op* op = writer_[state.current];
    return op != nullptr && op->node == nullptr &&
           op->As<ops::Map>() != nullptr &&
           op->As<ops::Map>()->f.function == Function::kSelect &&
           std::ranges::any_of(stage.carries, [&](const ops::Carry& carry) {
             return carry.current == op->inputs[2] && carry.next == state.next;
           });
  }

  bool MatchBackward(ops::BufferId a, CellLoop& loop) const {
    if (backward_readers_[a].empty()) return true;
    loop.gradient = backward_readers_[a][0];
    const std::vector<ops::BufferId>& results = loop.gradient->outputs;
    for (const int side : {0, 2}) {  // da, and a GRU's du.
      if (side >= std::ssize(results)) continue;
      for (const ops::Op* op : backward_readers_[results[side]]) {
        std::optional<ops::BufferId>* result = ResultOf(*op, side == 2, loop);
        if (result == nullptr || result->has_value()) return false;
        *result = op->outputs[0];
        loop.replaced.push_back(op);
      }
    }
    return loop.dh.has_value();
  }

  static std::optional<ops::BufferId>* ResultOf(const ops::Op& op,
                                                bool reads_du, CellLoop& loop) {
    if (op.As<ops::MatMul>() != nullptr) {
      return op.inputs[1] == loop.parameters[0] ? &loop.dx : &loop.dh;
    }
    if (op.As<ops::DenseWeightGradient>() != nullptr) {
      return &loop.totals[op.inputs[0] == loop.x ? 0 : 1];
    }
    if (op.As<ops::SumRows>() == nullptr) return nullptr;
    // An LSTM's two biases have the same gradient.
    return &loop.totals[reads_du || loop.totals[2] ? 3 : 2];
  }

  // For each buffer.
  std::vector<const ops::Op*> writer_;
  std::vector<int> forward_reads_;
  std::vector<std::vector<const ops::Op*>> backward_readers_;
};

}  // namespace

std::vector<CellLoop> FindCellLoops(const ops::Program& program,
                                    const std::vector<Stage>& stages) {
  size_t forward_ops = 0;
  for (const Stage& stage : stages) forward_ops += stage.ops.size();
  const CellLoopFinder finder(program, forward_ops);
  std::vector<CellLoop> loops;
  for (const Stage& stage : stages) {
    if (auto loop = finder.Match(stage)) loops.push_back(*std::move(loop));
  }
  return loops;
}

}  // namespace reflexd::train
