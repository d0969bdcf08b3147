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

  absl::Status Allocate();
  // Leaves the sum of the gradients' squares in `sums_`, in several parts.
  absl::Status SumSquares();

  const Backprop::Flat flat_;
  const OptimizerSettings settings_;
  // A row of these two is kArenaAlignment gradients.
  const ops::Primitive square_ =
      ops::Map{{Function::kMultiply}, {kArenaAlignment}, {{1}, {1}}};
  const ops::Primitive sum_ = ops::SumRows{1, kArenaAlignment};
  float* squares_ = nullptr;  // Of one chunk of the gradients.
  float* sums_ = nullptr;
  std::vector<float*> moments_;  // The means, and then Adam's squares.
};

}  // namespace reflexd
