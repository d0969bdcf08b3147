#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "core/plan/backend.h"
#include "core/train/backprop.h"

namespace reflexd {

struct ProbeOptions {
  // If set, the gradients are those of its mean over all steps and rows.
  Objective objective;
  // These two are [steps, rows], or empty. The first weighs that mean. Where
  // the second is 1, the row's step starts from the initial state.
  absl::Span<const float> weights;
  absl::Span<const float> resets;
  int64_t max_bytes = int64_t{1} << 30;
  int64_t max_work = int64_t{1} << 36;  // Multiply-adds, forward.
  // If set, called between ops. An error from it ends the run.
  std::function<absl::Status()> keep_going;
};

// A run of a graph as it is served, from its initial state, that keeps every
// layer's results and their gradients. Unlike Backprop it fuses nothing and
// reuses no memory. It must not outlive the backend or the graph.
class Probe {
 public:
  // `inputs` has [steps, rows, ...] for each port, and then for each input of
  // the objective. The backend must be the CPU. What passes a limit is
  // RESOURCE_EXHAUSTED before it starts.
  static absl::StatusOr<std::unique_ptr<Probe>> Run(
      Backend& backend, const Graph& graph, absl::Span<const Tensor> inputs,
      const ProbeOptions& options);

  // Of a node's output: [steps, rows, ...], or only one row of a constant.
  absl::Span<const float> values(ValueId value) const;
  // These two are empty where no gradient arrives.
  absl::Span<const float> gradient(ValueId value) const;
  absl::Span<const float> gradient(size_t node, size_t parameter) const;

  double objective() const { return objective_; }
  int64_t bytes() const { return bytes_; }

 private:
  Probe() = default;

  absl::Status Derive(const Graph& graph, const Objective& objective,
                      bool resets);
  absl::Status Allocate(const Graph& graph, const ProbeOptions& options);
  absl::Status RunSteps(absl::Span<const ops::Op> ops,
                        absl::Span<const ops::Carry> carries, bool against_time,
                        const ProbeOptions& options);
  absl::Span<float> All(ops::BufferId id) const;
  float* At(ops::BufferId id, int64_t step) const;
  absl::Span<const float> GradientOf(ops::BufferId id) const;

  ops::Program program_;
  size_t forward_ops_ = 0;
  train::Backward backward_;
  std::vector<ops::BufferId> values_;                   // For each value.
  std::vector<std::vector<ops::BufferId>> parameters_;  // For each node.
  std::map<ops::BufferId, ops::BufferId> gradients_;
  int64_t steps_ = 0;
  int64_t rows_ = 0;
  int64_t bytes_ = 0;
  double objective_ = 0;
  std::unique_ptr<Engine> engine_;
  std::vector<float*> addresses_;  // For each buffer.
};

}  // namespace reflexd
