#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/plan/plan.h"
#include "core/train/backprop.h"
#include "core/train/loss.h"

namespace reflexd {

using Arrays = std::map<std::string, Tensor>;

// Checked examples for one model and loss: sequences of equal length. For a
// model without state each is one step. A batch is a Dataset too.
class Dataset {
 public:
  // `arrays` has one for each input and target, under its port's name:
  // [N, ...], or [T, N, ...] for a model with state. It may have `resets`,
  // `mask` and `weights`, and a recording's `states`, `state_index` and
  // `state_sizes`. An error names the array and the position. What is ignored
  // gets a sentence in `notices`.
  static absl::StatusOr<Dataset> From(Arrays arrays, const Plan& plan,
                                      const Loss& loss,
                                      std::vector<std::string>& notices);

  int64_t steps() const { return steps_; }
  int64_t sequences() const { return sequences_; }

  // Some steps of some sequences. Class numbers become probabilities.
  Dataset Take(absl::Span<const int64_t> sequences, int64_t first_step,
               int64_t steps) const;

  // The inputs and then the targets, [T, N, ...].
  const std::vector<Tensor>& tensors() const { return tensors_; }
  // These two are [T, N]. A masked row has no weight.
  const std::vector<float>& resets() const { return resets_; }
  const std::vector<float>& weights() const { return weights_; }
  double TotalWeight() const;
  // Of the table of recorded states, which its batches keep alive.
  int64_t state_values() const {
    return states_ == nullptr ? 0 : std::ssize(states_->values);
  }
  // By row, and then by step.
  const std::vector<GivenState>& given_states() const { return given_states_; }

 private:
  class Reader;

  int64_t steps_ = 0;
  int64_t sequences_ = 0;
  std::vector<Tensor> tensors_;
  // For each tensor, the number of classes if it holds their numbers, or 0.
  std::vector<int64_t> classes_;
  std::vector<float> resets_;
  std::vector<float> weights_;
  std::vector<GivenState> given_states_;
  std::shared_ptr<const Tensor> states_;  // What those point into. May be null.
};

// What a recording calls an array such as "mask", which is no port's. A port
// keeps its name, so that array may have a suffix.
std::string RowArrayName(const Graph& graph, std::string name);

}  // namespace reflexd
