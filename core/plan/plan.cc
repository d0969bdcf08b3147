#include "core/plan/plan.h"

#include <algorithm>
#include <atomic>
#include <set>
#include <utility>

#include "core/base/status.h"
#include "core/layers/standardize.h"
#include "core/plan/arena.h"
#include "core/plan/fusion.h"
#include "core/plan/lower.h"

namespace reflexd {
namespace {

using ops::Buffer;
using ops::BufferId;

// An elementwise function costs about as much as this many multiply-adds.
constexpr double kWorkPerOutput = 16;
constexpr double kWorkPerDraw = 64;
// To start an op again. It is most of the cost of a long loop over few values.
constexpr double kWorkPerRepeat = 256;

// The values that go into one element of an op's result.
int64_t TermsPerOutput(const ops::Op& op) {
  if (const auto* dense = op.As<ops::Dense>()) return dense->depth;
  if (const auto* product = op.As<ops::MatMul>()) return product->k;
  if (const auto* window = op.As<ops::Convolution>()) return window->depth();
  if (const auto* reduce = op.As<ops::Reduce>()) return 4 * reduce->length;
  if (const auto* cell = op.As<ops::Cell>()) {
    return cell->gates.count() * (cell->depth + cell->gates.hidden);
  }
  if (const auto* pool = op.As<ops::Pool>()) {
    const auto cells = [](const ops::Window& w) {
      return w.adaptive ? w.in / w.out + 2 : w.kernel;
    };
    return 4 * cells(pool->height) * cells(pool->width);
  }
  return 0;
}

// For each buffer, the op after which it is free. What a loop finds and uses is
// needed again in its next turn, and so lasts until its last op.
std::vector<size_t> LastUses(const ops::Program& program) {
  std::vector<size_t> last(program.buffers.size());
  std::vector<bool> written(program.buffers.size());
  for (const auto [begin, end, turns] : ops::StretchesOf(program)) {
    std::set<BufferId> own;  // Those that this stretch writes first.
    for (size_t i = begin; i < end; ++i) {
      const ops::Op& op = program.ops[i];
      for (const BufferId id : op.outputs) {
        if (turns > 1 && !written[id]) own.insert(id);
        written[id] = true;
      }
      for (const auto* ids : {&op.inputs, &op.outputs}) {
        for (const BufferId id : *ids)
          last[id] = turns == 1 || own.contains(id) ? i : end - 1;
      }
    }
  }
  const size_t never = program.ops.size();
  for (const BufferId output : program.outputs) last[output] = never;
  for (const BufferId guard : program.guards) last[guard] = never;
  for (const ops::Carry& state : program.states) last[state.next] = never;
  return last;
}

// Gives each value its offset, and returns the arena's size.
int64_t PlaceValues(ops::Program& program) {
  const std::vector<size_t> last = LastUses(program);
  ArenaLayout arena(kArenaAlignment);
  std::vector<bool> placed(program.buffers.size());
  std::vector<std::vector<int64_t>> free_after(program.ops.size() + 1);
  const auto reserve = [&](BufferId id) {
    if (placed[id]) return;
    placed[id] = true;
    Buffer& buffer = program.buffers[id];
    buffer.offset = arena.Reserve(buffer.size);
    free_after[last[id]].push_back(buffer.offset);
  };
  for (const ops::Carry& state : program.states) reserve(state.current);
  for (const ops::Draw& draw : program.draws) reserve(draw.buffer);
  for (size_t i = 0; i < program.ops.size(); ++i) {
    for (const BufferId output : program.ops[i].outputs) reserve(output);
    for (const int64_t offset : free_after[i]) arena.Release(offset);
  }
  return arena.peak();
}

// Weights that were folded, or folded again, need not be kept.
void ReleaseUnusedConstants(ops::Program& program) {
  std::vector<bool> used(program.buffers.size());
  for (const ops::Op& op : program.ops) {
    for (const BufferId input : op.inputs) used[input] = true;
  }
  for (size_t id = 0; id < used.size(); ++id) {
    if (!used[id]) program.buffers[id].data = nullptr;
  }
}

PlannedPort PlanInput(const ops::Program& program, BufferId id,
                      ElementType type) {
  PlannedPort port{program.buffers[id].size, /*whole=*/false, -kLargestWhole,
                   kLargestWhole};
  port.uint8 = type == ElementType::kUint8;
  const auto narrow = [&](int64_t lowest, int64_t highest) {
    port.whole = true;
    port.lowest = std::max(port.lowest, static_cast<float>(lowest));
    port.highest = std::min(port.highest, static_cast<float>(highest));
  };
  if (const auto range = WholeRangeOf(type))
    narrow(range->lowest, range->highest);
  for (const ops::Op& op : program.ops) {
    const auto* lookup = op.As<ops::Lookup>();
    if (lookup != nullptr && op.inputs[1] == id) {
      narrow(lookup->wrap ? -lookup->length : 0, lookup->length - 1);
    }
  }
  return port;
}

}  // namespace

Normalizers Normalizers::Of(const Graph& graph) {
  static std::atomic<uint64_t> last_id = 0;
  Normalizers normalizers{.id = ++last_id};
  for (const Node& node : graph.nodes()) {
    if (node.layer->type() != Standardize::kType) continue;
    for (const float mean : node.parameter(Standardize::kMean)) {
      normalizers.values.push_back(mean);
    }
    for (const float precision : node.parameter(Standardize::kPrecision)) {
      normalizers.values.push_back(Standardize::Scale(precision));
    }
  }
  return normalizers;
}

int64_t Plan::noise_size() const {
  int64_t size = 0;
  for (const ops::Draw& draw : program.draws)
    size += program.buffers[draw.buffer].size;
  return size;
}

double WorkOf(const ops::Program& program, const ops::Op& op) {
  const BufferId written = op.As<ops::Collect>() ? op.inputs[0] : op.outputs[0];
  return static_cast<double>(program.buffers[written].size) *
         (kWorkPerOutput + static_cast<double>(TermsPerOutput(op)));
}

absl::StatusOr<std::shared_ptr<const Plan>> MakePlan(Graph source,
                                                     Acting acting,
                                                     Loops loops) {
  auto plan = std::make_shared<Plan>();
  plan->graph = std::make_shared<const Graph>(std::move(source));
  const Graph& graph = *plan->graph;
  plan->acting = acting;
  plan->normalizers = Normalizers::Of(graph);

  ASSIGN_OR_RETURN(Lowered lowered,
                   LowerGraph(graph, {.explores = acting == Acting::kExploring,
                                      .may_draw = true,
                                      .loops = loops}));
  ops::Program& program = plan->program = std::move(lowered.program);
  DropUnusedOps(program);
  Fuse(program, Fusion::kAll);
  plan->draws = !program.draws.empty();
  ReleaseUnusedConstants(program);
  plan->arena_size = PlaceValues(program);
  if (plan->arena_size > kMaxArenaSize) {
    return Invalid("one row needs %d values of working memory; the limit is %d",
                   plan->arena_size, kMaxArenaSize);
  }

  for (size_t i = 0; i < program.inputs.size(); ++i) {
    plan->inputs.push_back(
        PlanInput(program, program.inputs[i], graph.inputs()[i].type));
  }
  for (const BufferId output : program.outputs) {
    plan->outputs.push_back({program.buffers[output].size});
  }
  for (const State& state : graph.states()) {
    plan->initial_state.insert(plan->initial_state.end(),
                               state.initial->values.begin(),
                               state.initial->values.end());
  }

  auto work = static_cast<double>(plan->output_size()) +
              kWorkPerDraw * static_cast<double>(plan->noise_size());
  for (const ops::Op& op : program.ops) {
    work += static_cast<double>(op.turns) * WorkOf(program, op) +
            static_cast<double>(op.turns - 1) * kWorkPerRepeat;
    plan->op_runs += op.turns;
  }
  if (plan->op_runs > kMaxOpRuns) {
    return Invalid(
        "with every turn of its loops, a step runs %d operations; the limit is "
        "%d",
        plan->op_runs, kMaxOpRuns);
  }
  if (work > kMaxWorkPerRow) {
    return Invalid("one row takes %.3g multiply-adds; the limit is %.3g", work,
                   static_cast<double>(kMaxWorkPerRow));
  }
  plan->work_per_row = static_cast<int64_t>(work);
  return plan;
}

}  // namespace reflexd
