#pragma once

#include <memory>
#include <optional>

#include "core/devices/devices.h"
#include "core/plan/lane_pool.h"

namespace reflexd {

// The graph that a model's exploring steps run, or nothing if the model has no
// noise for them. An error says why its trainer's noise cannot be sampled.
absl::StatusOr<std::optional<Graph>> ExploringGraph(const Graph& graph);

// A policy compiled to sample its actions. It shares the slab of the version
// that it belongs to, so a session can use either in any step. Thread-safe.
class Explorer {
 public:
  // Slow. `lanes` is how many batches of steps can run without allocating.
  static absl::StatusOr<std::unique_ptr<Explorer>> Compile(
      const Graph& graph, const Placement& beside, int lanes);

  ~Explorer();

  // Where its episodes start from, which learning may have moved from the
  // slab's own initial state.
  Slot initial_slot() const { return initial_slot_; }
  const Executable& executable() const { return *executable_; }
  LanePool& step_lanes() { return step_lanes_; }
  LanePool& evaluation_lanes() { return evaluation_lanes_; }

 private:
  explicit Explorer(std::unique_ptr<Executable> executable)
      : executable_(std::move(executable)) {}

  const std::unique_ptr<Executable> executable_;
  Slot initial_slot_ = kInitialSlot;
  LanePool step_lanes_{*executable_};
  LanePool evaluation_lanes_{*executable_};
};

}  // namespace reflexd
