#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "core/train/backprop.h"

namespace reflexd {

// As PyTorch's SGD, Adam and AdamW define them.
struct OptimizerSettings {
  enum class Kind { kSgd, kAdam, kAdamW };
  Kind kind = Kind::kAdam;
  double weight_decay = 0;
  double momentum = 0;  // SGD's.
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;

  absl::Status Check() const;
};

// Updates a Backprop's weights where they lie, and keeps its own state beside
// them. It must not outlive the Backprop.
class Optimizer {
 public:
  static absl::StatusOr<std::unique_ptr<Optimizer>> Create(
      const Backprop::Flat& flat, const OptimizerSettings& settings);
  // At most this much device memory, for `size` weights.
  static int64_t BytesFor(int64_t size);

  absl::StatusOr<double> GradientNorm();
  // Update number `count`, from 1, with the gradients times `scale`.
  absl::Status Update(int64_t count, double learning_rate, double scale);

  int64_t state_size() const { return std::ssize(moments_) * flat_.size; }
  absl::Status ReadState(absl::Span<float> state) const;
  absl::Status WriteState(absl::Span<const float> state);

 private:
  Optimizer(const Backprop::Flat& flat, const OptimizerSettings& settings)
      : flat_(flat), settings_(settings) {}

  void Define();
  absl::Status Allocate();
  // Runs some of the ops over all weights, a chunk at a time.
  absl::Status Run(absl::Span<const ops::Op> ops,
                   absl::Span<const ops::Carry> results);

  const Backprop::Flat flat_;
  const OptimizerSettings settings_;
  // Its rows are kArenaAlignment weights each, and its states what it updates.
  ops::Program program_;
  size_t norm_ops_ = 0;  // The first ones.
  ops::BufferId gradient_ = 0;
  ops::BufferId squares_ = 0;
  // The first of the buffers that change with each update.
  ops::BufferId scalars_ = 0;
  std::vector<float*> moments_;
  std::vector<float*> addresses_;  // For each buffer.
};

}  // namespace reflexd
