#pragma once

#include <cstdint>
#include <memory>

#include "core/learn/numbers.h"
#include "core/train/optimizer.h"

namespace reflexd::learn {

// OUT_OF_RANGE, with `how` and a remedy.
absl::Status Diverged(absl::string_view how);

// A graph that Adam trains. It must not outlive the backend.
class Network {
 public:
  // `options.max_bytes` covers the optimizer too.
  static absl::StatusOr<Network> Create(Backend& backend, Graph graph,
                                        BackpropOptions options,
                                        const OptimizerSettings& adam = {});

  Backprop& pass() const { return *pass_; }

  // Takes a step with the gradients, clipped to `clip_norm` unless that is 0,
  // and zeroes them. Returns their norm before clipping; OUT_OF_RANGE if that
  // is not finite, and then the weights are untouched.
  absl::StatusOr<double> Step(double learning_rate, double clip_norm);
  // OUT_OF_RANGE if a weight is not finite.
  absl::StatusOr<Graph> CurrentGraph() const;

  // Adam's state, and the trained weights unless a graph will bring them back.
  absl::Status Save(NumberWriter& writer, bool with_weights) const;
  absl::Status Restore(NumberReader& reader, bool with_weights);

  int64_t bytes() const;

 private:
  Network() = default;

  std::unique_ptr<Backprop> pass_;
  std::unique_ptr<Optimizer> optimizer_;
  int64_t updates_ = 0;
};

}  // namespace reflexd::learn
