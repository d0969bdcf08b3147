#include "core/learn/frozen_policy.h"

#include <algorithm>

#include "core/base/status.h"
#include "core/learn/graph_queries.h"
#include "core/learn/port_batch.h"

namespace reflexd::learn {
namespace {

constexpr int64_t kFrozenRows = 32;

}  // namespace

absl::StatusOr<std::unique_ptr<FrozenPolicy>> FrozenPolicy::Create(
    Backend& backend, const Graph& graph, int64_t episodes, int64_t max_bytes) {
  std::unique_ptr<FrozenPolicy> policy(new FrozenPolicy(graph, episodes));
  BackpropOptions options{.capacity = kFrozenRows, .max_bytes = max_bytes};
  for (const Node& node : graph.nodes()) options.frozen.insert(node.name);
  ASSIGN_OR_RETURN(policy->pass_, Backprop::Create(backend, graph, options));
  policy->initial_state_ = InitialState(graph);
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
  PortBatch inputs = PortBatch::OfInputs(graph_);
  PortBatch starts = PortBatch::OfStates(graph_);
  inputs.Resize({1, count});
  starts.Resize({count});
  for (int64_t i = 0; i < count; ++i) {
    inputs.Put(i, rows[i]->*observation);
    starts.Put(i, rows[i]->state);
  }
  ASSIGN_OR_RETURN(
      const std::vector<Tensor> outputs,
      pass_->Forward({.inputs = inputs.tensors(), .starts = starts.tensors()}));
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
