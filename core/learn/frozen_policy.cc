#include "core/learn/frozen_policy.h"

#include <algorithm>

#include "core/base/status.h"

namespace reflexd::learn {
namespace {

constexpr int64_t kFrozenRows = 32;

// Cuts each row's values into a tensor for each of `values`.
template <typename Rows, typename ValuesOf>
std::vector<Tensor> Columns(const Graph& graph,
                            absl::Span<const ValueId> values,
                            const Shape& leading, const Rows& rows,
                            ValuesOf values_of) {
  std::vector<Tensor> tensors;
  int64_t offset = 0;
  for (const ValueId value : values) {
    Tensor& tensor = tensors.emplace_back(Tensor{graph.shape(value)});
    tensor.shape.insert(tensor.shape.begin(), leading.begin(), leading.end());
    for (const auto* row : rows) {
      const auto first = (row->*values_of).begin() + offset;
      tensor.values.insert(tensor.values.end(), first,
                           first + graph.size(value));
    }
    offset += graph.size(value);
  }
  return tensors;
}

}  // namespace

absl::StatusOr<std::unique_ptr<FrozenPolicy>> FrozenPolicy::Create(
    Backend& backend, const Graph& graph, int64_t episodes, int64_t max_bytes) {
  std::unique_ptr<FrozenPolicy> policy(new FrozenPolicy(graph, episodes));
  BackpropOptions options{.capacity = kFrozenRows, .max_bytes = max_bytes};
  for (const Node& node : graph.nodes()) options.frozen.insert(node.name);
  ASSIGN_OR_RETURN(policy->pass_, Backprop::Create(backend, graph, options));
  for (const State& state : graph.states()) {
    const std::vector<float>& values = state.initial->values;
    policy->initial_state_.insert(policy->initial_state_.end(), values.begin(),
                                  values.end());
  }
  const int64_t row = graph.size(graph.outputs()[0].value) + graph.StateSize();
  policy->host_bytes_ = int64_t{sizeof(float)} *
                        (4 * kFrozenRows * row + episodes * graph.StateSize());
  return policy;
}

absl::Status FrozenPolicy::Add(const Transition& step, Sink sink) {
  const bool recurrent = !initial_state_.empty();
  const auto is_before = [&](const Waiting& other) {
    return other.step.robot == step.robot;
  };
  if (std::ssize(waiting_) == kFrozenRows ||
      (recurrent && std::ranges::any_of(waiting_, is_before)))
    RETURN_IF_ERROR(Flush(sink));

  const auto copy = [](absl::Span<const float> values) {
    return std::vector<float>(values.begin(), values.end());
  };
  Waiting& row = waiting_.emplace_back(
      Waiting{step, true, copy(step.state), copy(step.observation),
              copy(step.next_observation), copy(step.action)});
  auto last = states_.extract({step.robot, step.demonstrated});
  if (!recurrent || !row.state.empty()) return absl::OkStatus();
  if (step.starts_episode) {
    row.state = initial_state_;
  } else if (step.follows && last) {
    row.state = std::move(last.mapped());
  } else {
    row.state_is_known = false;
    row.observation.clear();
    row.next_observation.clear();
  }
  return absl::OkStatus();
}

absl::Status FrozenPolicy::Run(const std::vector<Waiting*>& rows,
                               std::vector<float> Waiting::*observation) {
  if (rows.empty()) return absl::OkStatus();
  const int64_t count = std::ssize(rows);
  std::vector<ValueId> ports;
  for (const Port& port : graph_.inputs()) ports.push_back(port.value);
  std::vector<ValueId> states;
  for (const State& state : graph_.states()) states.push_back(state.current);
  ASSIGN_OR_RETURN(
      const std::vector<Tensor> outputs,
      pass_->Forward(
          {.inputs = Columns(graph_, ports, {1, count}, rows, observation),
           .starts = Columns(graph_, states, {count}, rows, &Waiting::state)}));
  ASSIGN_OR_RETURN(const std::vector<Tensor> after, pass_->FinalStates());
  for (int64_t i = 0; i < count; ++i) {
    const auto take = [&](const std::vector<Tensor>& from,
                          std::vector<float>& to) {
      to.clear();
      for (const Tensor& tensor : from) {
        const int64_t size = std::ssize(tensor.values) / count;
        const auto first = tensor.values.begin() + i * size;
        to.insert(to.end(), first, first + size);
      }
    };
    take(outputs, rows[i]->*observation);
    take(after, rows[i]->state);
  }
  return absl::OkStatus();
}

absl::Status FrozenPolicy::Flush(Sink sink) {
  std::vector<Waiting> waiting = std::exchange(waiting_, {});
  std::vector<Waiting*> rows;
  for (Waiting& row : waiting) {
    if (row.state_is_known) rows.push_back(&row);
  }
  RETURN_IF_ERROR(Run(rows, &Waiting::observation));
  for (const Waiting* row : rows) {
    const Transition& step = row->step;
    if (row->state.empty() || step.terminated || step.truncated) continue;
    // Most are of robots that have vanished. The others are told their state
    // again with the next revision.
    if (std::ssize(states_) >= episodes_) states_.clear();
    states_[{step.robot, step.demonstrated}] = row->state;
  }
  std::erase_if(
      rows, [](const Waiting* row) { return row->next_observation.empty(); });
  RETURN_IF_ERROR(Run(rows, &Waiting::next_observation));
  for (Waiting& row : waiting) {
    row.step.state = {};
    row.step.observation = row.observation;
    row.step.next_observation = row.next_observation;
    row.step.action = row.action;
    sink(row.step);
  }
  return absl::OkStatus();
}

}  // namespace reflexd::learn
