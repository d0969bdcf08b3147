#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "core/learn/algorithm.h"
#include "core/train/backprop.h"

namespace reflexd::learn {

// Runs transitions through a graph with one output, in batches, and follows
// each robot's state. It must not outlive the backend.
class FrozenPolicy {
 public:
  // Takes a transition whose observations the graph's outputs have replaced.
  // They are empty if the robot's state is unknown.
  using Sink = absl::FunctionRef<void(const Transition&)>;

  // It follows at most `episodes` at once.
  static absl::StatusOr<std::unique_ptr<FrozenPolicy>> Create(
      Backend& backend, const Graph& graph, int64_t episodes,
      int64_t max_bytes);

  // Transitions reach a sink in their order, by the next Flush at the latest.
  // Their sizes must suit the graph.
  absl::Status Add(const Transition& step, Sink sink);
  absl::Status Flush(Sink sink);

  int64_t bytes() const { return pass_->bytes() + host_bytes_; }

 private:
  using Robot = std::pair<uint64_t, bool>;

  struct Waiting {
    Transition step;  // Its spans are stale.
    bool state_is_known = false;
    std::vector<float> state;  // Before the next observation to be run.
    std::vector<float> observation;
    std::vector<float> next_observation;
    std::vector<float> action;
  };

  FrozenPolicy(Graph graph, int64_t episodes)
      : graph_(std::move(graph)), episodes_(episodes) {}

  // Replaces that observation of each row, and moves its state on.
  absl::Status Run(const std::vector<Waiting*>& rows,
                   std::vector<float> Waiting::*observation);

  const Graph graph_;
  const int64_t episodes_;
  int64_t host_bytes_ = 0;
  std::unique_ptr<Backprop> pass_;
  std::vector<float> initial_state_;
  std::vector<Waiting> waiting_;
  std::map<Robot, std::vector<float>> states_;  // After each one's last step.
};

}  // namespace reflexd::learn
