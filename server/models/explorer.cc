#include "server/models/explorer.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/formats/trainers_noise.h"
#include "core/layers/noise.h"
#include "core/layers/sample.h"
#include "core/layers/sample_and_squash.h"

namespace reflexd {
namespace {

bool DrawsOnlyToExplore(const Node& node) {
  const absl::string_view type = node.layer->type();
  if (type == Noise::kType)
    return !static_cast<const Noise&>(*node.layer).always();
  return type == Sample::kType || type == SampleAndSquash::kType;
}

std::vector<float> InitialStateOf(const Graph& graph) {
  std::vector<float> row;
  for (const State& state : graph.states()) {
    row.insert(row.end(), state.initial->values.begin(),
               state.initial->values.end());
  }
  return row;
}

absl::StatusOr<Graph> WithInitialState(const Graph& graph, const Graph& from) {
  std::vector<State> states = graph.states();
  const auto shape_of = [](const State& state) { return state.initial->shape; };
  if (!std::ranges::equal(states, from.states(), {}, shape_of, shape_of))
    return Invalid("its states differ from those of its version");
  for (size_t i = 0; i < states.size(); ++i)
    states[i].initial = from.states()[i].initial;
  return graph.WithValues(graph.nodes(), std::move(states));
}

}  // namespace

absl::StatusOr<std::optional<Graph>> ExploringGraph(const Graph& graph) {
  ASSIGN_OR_RETURN(Graph noisy, WithTrainersNoise(graph));
  if (std::ranges::none_of(noisy.nodes(), DrawsOnlyToExplore))
    return std::nullopt;
  return noisy;
}

absl::StatusOr<std::unique_ptr<Explorer>> Explorer::Compile(
    const Graph& graph, const Placement& beside, int lanes) {
  // Only executables with the same initial state can share a slab.
  const Plan& other = beside.executable->plan();
  const std::vector<float> initial = InitialStateOf(graph);
  const bool starts_elsewhere = initial != other.initial_state;
  ASSIGN_OR_RETURN(Graph compiled, starts_elsewhere
                                       ? WithInitialState(graph, *other.graph)
                                       : graph);
  ASSIGN_OR_RETURN(auto plan,
                   MakePlan(std::move(compiled), Acting::kExploring));
  ASSIGN_OR_RETURN(
      auto executable,
      beside.backend->Compile(std::move(plan),
                              {.precision = beside.precision,
                               .shares_slab_with = beside.executable.get()}));
  std::unique_ptr<Explorer> explorer(new Explorer(std::move(executable)));
  RETURN_IF_ERROR(explorer->step_lanes_.Reserve(lanes));
  if (starts_elsewhere) {
    Slab& slab = explorer->executable_->slab();
    RETURN_IF_ERROR(slab.Allocate({&explorer->initial_slot_, 1}));
    RETURN_IF_ERROR(slab.Write(explorer->initial_slot_, initial));
  }
  return explorer;
}

Explorer::~Explorer() {
  if (initial_slot_ != kInitialSlot) executable_->slab().Free({initial_slot_});
}

}  // namespace reflexd
