#include "core/plan/plan.h"

#include <algorithm>
#include <atomic>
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

// Gives each value its offset, and returns the arena's size.
int64_t PlaceValues(ops::Program& program) {
  std::vector<int> reads(program.buffers.size());
  for (const BufferId output : program.outputs) ++reads[output];
  for (const BufferId guard : program.guards) ++reads[guard];
  for (const ops::Carry& state : program.states) ++reads[state.next];
  for (const ops::Op& op : program.ops) {
    for (const BufferId input : op.inputs) ++reads[input];
  }

  ArenaLayout arena(kArenaAlignment);
  const auto reserve = [&](BufferId id) {
    program.buffers[id].offset = arena.Reserve(program.buffers[id].size);
  };
  const auto release_if_unread = [&](BufferId id) {
    const Buffer& buffer = program.buffers[id];
    if (reads[id] == 0 && buffer.kind == Buffer::Kind::kValue) {
      arena.Release(buffer.offset);
    }
  };
  for (const ops::Carry& state : program.states) reserve(state.current);
  for (const ops::Draw& draw : program.draws) reserve(draw.buffer);
  for (const ops::Op& op : program.ops) {
    for (const BufferId output : op.outputs) reserve(output);
    for (const BufferId input : op.inputs) {
      --reads[input];
      release_if_unread(input);
    }
    for (const BufferId output : op.outputs) release_if_unread(output);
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
  return static_cast<double>(program.buffers[op.outputs[0]].size) *
         (kWorkPerOutput + static_cast<double>(TermsPerOutput(op)));
}

absl::StatusOr<std::shared_ptr<const Plan>> MakePlan(Graph source,
                                                     Acting acting) {
  auto plan = std::make_shared<Plan>();
  plan->graph = std::make_shared<const Graph>(std::move(source));
  const Graph& graph = *plan->graph;
  plan->acting = acting;
  plan->normalizers = Normalizers::Of(graph);

  ASSIGN_OR_RETURN(Lowered lowered,
                   LowerGraph(graph, {.explores = acting == Acting::kExploring,
                                      .may_draw = true}));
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
  for (const ops::Op& op : program.ops) work += WorkOf(program, op);
  if (work > kMaxWorkPerRow) {
    return Invalid("one row takes %.3g multiply-adds; the limit is %.3g", work,
                   static_cast<double>(kMaxWorkPerRow));
  }
  plan->work_per_row = static_cast<int64_t>(work);
  return plan;
}

}  // namespace reflexd
