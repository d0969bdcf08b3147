#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/base/mutex.h"
#include "core/layers/standardizers.h"
#include "core/plan/input_values.h"
#include "server/models/fleet_moments.h"

namespace reflexd {

// While it is on, sums up the observations that reach each standardizer
// straight from an input port: exactly for a person's update, and robot by
// robot for an automatic one. Thread-safe.
class Gatherer {
 public:
  // What it holds for one node.
  struct Summary {
    Moments exact = Moments();  // Since an update last used them.
    double fleet_rows = 0;      // Since an automatic update was last tried.
    std::vector<uint64_t>
        outliers;             // For each feature, since it was turned on.
    std::string hold_reason;  // Why the last automatic update was not made.
  };
  struct Taken {
    Moments exact = Moments();
    std::optional<RobustMoments> robust;
  };

  Gatherer(const Graph& graph, absl::Span<const Standardizer> standardizers);

  bool on() const { return on_.load(std::memory_order_relaxed); }
  // Turning it off discards everything.
  void set_on(bool on);
  // The statistics of `graph` say from now on what an outlier is.
  void JudgeBy(const Graph& graph);

  // Adds row `row` of each port's values.
  void Add(absl::Span<const InputValues> ports, int64_t row, uint64_t robot);

  // The nodes that it can watch, by their numbers in the graph.
  const std::vector<size_t>& nodes() const { return nodes_; }
  // These are unset, or do nothing, for any other node and while it is off.
  std::optional<Summary> Peek(size_t node) const;
  std::optional<Taken> Take(size_t node);
  // For what was taken but not used.
  void PutBack(size_t node, const Moments& exact);
  // Returns whether the reason is new.
  bool SetHoldReason(size_t node, const std::string& reason);

 private:
  struct Watch {
    size_t node;
    size_t port;
    int64_t row_size;
    Statistics statistics;
    Summary summary;
    FleetMoments fleet;
  };

  Watch* Find(size_t node) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::vector<size_t> nodes_;
  size_t features_ = 0;           // Of all of them.
  std::atomic<bool> on_ = false;  // Written only under the mutex.
  mutable Mutex mutex_;
  mutable std::vector<Watch> watches_ ABSL_GUARDED_BY(mutex_);
  std::vector<float> widened_ ABSL_GUARDED_BY(mutex_);  // A row of bytes.
};

}  // namespace reflexd
