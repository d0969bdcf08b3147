#include "core/plan/plan.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "core/base/status.h"
#include "core/layers/activation.h"
#include "core/layers/combination.h"
#include "core/layers/standardize.h"
#include "core/plan/arena.h"

namespace reflexd {
namespace {

// An elementwise function costs about as much as this many multiply-adds.
constexpr int64_t kWorkPerOutput = 16;

// An op whose values have no place yet.
struct PendingOp {
  Op op;
  std::vector<ValueId> outputs;
};

// How often each value is read, leaving out nodes that no result depends on.
std::vector<int> CountReads(const Graph& graph) {
  std::vector<int> reads(graph.values().size());
  for (const Port& port : graph.outputs()) ++reads[port.value];
  for (const State& state : graph.states()) ++reads[state.next];
  for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend();
       ++node) {
    if (std::ranges::any_of(node->outputs,
                            [&](ValueId value) { return reads[value] > 0; })) {
      for (const ValueId input : node->inputs) ++reads[input];
    }
  }
  return reads;
}

// The needed nodes, with each elementwise activation moved into the
// Combination before it when nothing else reads that one's result.
std::vector<PendingOp> SelectOps(const Graph& graph,
                                 const std::vector<int>& reads) {
  constexpr int kNone = -1;
  std::vector<PendingOp> ops;
  std::vector<int> fusable_producer(reads.size(), kNone);
  int64_t normalizer_offset = 0;
  for (const Node& node : graph.nodes()) {
    Op op{.node = &node};
    if (op.As<Standardize>() != nullptr) {
      op.normalizer_offset = normalizer_offset;
      normalizer_offset += 2 * std::ssize(node.parameter(Standardize::kMean));
    }
    if (std::ranges::none_of(node.outputs,
                             [&](ValueId value) { return reads[value] > 0; })) {
      continue;
    }
    if (const auto* activation = op.As<Activation>()) {
      const int producer = fusable_producer[node.inputs[0]];
      const Nonlinearity& f = activation->nonlinearity();
      if (producer != kNone && f.function != ActivationFunction::kSoftmax) {
        ops[producer].op.fused = f;
        ops[producer].outputs = node.outputs;
        continue;
      }
    }
    if (op.As<Combination>() != nullptr && reads[node.outputs[0]] == 1) {
      fusable_producer[node.outputs[0]] = static_cast<int>(ops.size());
    }
    ops.push_back({std::move(op), node.outputs});
  }
  return ops;
}

int64_t WorkPerRow(const Op& op) {
  return op.node->ParameterCount() * op.outputs[0].lines() +
         kWorkPerOutput * op.outputs[0].size;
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

absl::StatusOr<std::shared_ptr<const Plan>> MakePlan(Graph source) {
  auto plan = std::make_shared<Plan>();
  plan->graph = std::make_shared<const Graph>(std::move(source));
  const Graph& graph = *plan->graph;
  plan->normalizers = Normalizers::Of(graph);

  std::vector<int> reads = CountReads(graph);
  std::vector<Operand> places;
  for (const Value& value : graph.values()) {
    places.push_back({.size = ElementCount(value.shape),
                      .width = value.shape.empty() ? 1 : value.shape.back()});
  }
  for (const Port& port : graph.inputs()) {
    places[port.value].port = static_cast<int>(plan->inputs.size());
    plan->inputs.push_back(places[port.value]);
  }

  ArenaLayout arena(kArenaAlignment);
  const auto reserve = [&](ValueId value) {
    places[value].offset = arena.Reserve(places[value].size);
    return places[value];
  };
  const auto release_if_unread = [&](ValueId value) {
    if (reads[value] == 0 && places[value].port == Operand::kArena) {
      arena.Release(places[value].offset);
    }
  };
  for (const State& state : graph.states()) reserve(state.current);
  for (auto& [op, outputs] : SelectOps(graph, reads)) {
    for (const ValueId output : outputs) op.outputs.push_back(reserve(output));
    for (const ValueId input : op.node->inputs) {
      op.inputs.push_back(places[input]);
      --reads[input];
      release_if_unread(input);
    }
    for (const ValueId output : outputs) release_if_unread(output);
    plan->work_per_row += WorkPerRow(op);
    plan->ops.push_back(std::move(op));
  }
  plan->arena_size = arena.peak();
  if (plan->arena_size > kMaxArenaSize) {
    return Invalid("one row needs %d values of working memory; the limit is %d",
                   plan->arena_size, kMaxArenaSize);
  }

  for (const Port& port : graph.outputs()) {
    plan->outputs.push_back(places[port.value]);
    plan->work_per_row += plan->outputs.back().size;
  }
  for (const State& state : graph.states()) {
    plan->states.push_back(
        {plan->state_size(), places[state.current], places[state.next]});
    plan->initial_state.insert(plan->initial_state.end(),
                               state.initial->values.begin(),
                               state.initial->values.end());
  }
  return plan;
}

}  // namespace reflexd
