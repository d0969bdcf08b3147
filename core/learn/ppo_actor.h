#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "core/learn/distribution.h"
#include "core/learn/network.h"
#include "core/learn/port_batch.h"
#include "core/learn/rollout.h"

namespace reflexd::learn {

// Runs and trains PPO's policy on the rows of one Rollout at a time. It must
// not outlive the backend.
class PpoActor {
 public:
  // Means over the rows of a batch.
  struct Losses {
    double policy = 0;
    double entropy = 0;
    double divergence = 0;  // Kullback and Leibler's, since the round began.
  };

  // `shown` are the values of `policy` that Review reads. `options.capacity` is
  // the most rows in a batch, counting each stretch as long as the longest.
  static absl::StatusOr<std::unique_ptr<PpoActor>> Create(
      Backend& backend, const Graph& policy, const std::vector<ValueId>& shown,
      BackpropOptions options, const OptimizerSettings& adam);

  // Repeats the steps of `revision` with the weights that it had. That gives
  // their choices, those choices' probabilities and the states after them.
  absl::Status Replay(const Graph& policy, uint64_t revision, Rollout& rollout);
  // Makes `policy` the one to train and to measure the round's change from. It
  // writes each row's shown values to the start of its line of `features`.
  absl::Status Review(const Graph& policy, Rollout& rollout, Lines& features);

  // Computes the clipped objective, and its gradient for Step.
  absl::StatusOr<Losses> Measure(const Rollout& rollout,
                                 absl::Span<const Stretch> batch,
                                 double clip_range, double entropy_weight);
  // Returns the gradient's norm before clipping.
  absl::StatusOr<double> Step(double learning_rate, double clip_norm);
  // `policy` with the trained weights.
  absl::StatusOr<Graph> Trained(const Graph& policy) const;

  Network& network() { return network_; }
  // Without the choices, which take `choice_size` floats for each row.
  int64_t bytes() const;
  int64_t choice_size() const { return distribution_.size(); }
  void Reserve(int64_t rows) { choices_.Reserve(rows); }

 private:
  PpoActor(const Graph& policy, Graph replay_graph, Graph training_graph,
           Network network);

  // Fills `places_`, and returns the outputs for them.
  absl::StatusOr<std::vector<Tensor>> Run(Backprop& pass,
                                          const Rollout& rollout,
                                          absl::Span<const Stretch> batch);
  // Sets `distribution_` to that of one place in the outputs of Run.
  void Select(const std::vector<Tensor>& outputs, size_t place);
  // Copies one place of the outputs from number `first` to before `end`.
  void CopyOut(const std::vector<Tensor>& outputs, size_t first, size_t end,
               size_t place, float* to) const;
  absl::Status Load(const Graph& policy);

  const Graph replay_graph_;
  const Graph training_graph_;
  const bool remembers_sample_;
  Network network_;
  std::unique_ptr<Backprop> replay_;
  int64_t capacity_ = 0;
  Distribution distribution_;
  size_t log_stddevs_size_ = 0;

  // A row's noise until Replay has run it, and then its choice.
  Lines choices_;
  PortBatch inputs_;
  PortBatch starts_;
  // The row at each step of each stretch, or kNone past the stretch's end.
  std::vector<int32_t> places_;
  std::vector<Tensor> gradients_;
};

}  // namespace reflexd::learn
