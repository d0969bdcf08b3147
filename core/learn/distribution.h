#pragma once

#include <cstdint>
#include <vector>

#include "core/graph/graph.h"

namespace reflexd::learn {

// The probabilities behind a Sample layer, for one row at a time, on the host.
//
// A *choice* is what the layer drew, with the shape of its first input: the
// Gaussian sample before any squashing, or a 1 for each chosen logit among 0s.
// Squashing adds the same term to every policy's log-probability of a choice,
// so it is left out.
class Distribution {
 public:
  Distribution(const Graph& graph, const Node& sample);

  bool is_categorical() const { return !groups_.empty(); }
  int64_t size() const { return size_; }

  // Writes what a step with this key drew as its noise.
  void DrawNoise(uint64_t step_key, absl::Span<float> noise) const;

  // Borrows the row's means or logits, and a Gaussian's log-stddevs, which
  // repeat if they are fewer. The methods below describe that row.
  void Set(const float* centers, absl::Span<const float> log_stddevs);
  // Turns noise into the choice that it leads to.
  void Choose(absl::Span<float> noise) const;
  float LogProbability(absl::Span<const float> choice) const;
  float entropy() const { return entropy_; }
  // Adds the gradient of a weighted sum of those two.
  void AddGradient(absl::Span<const float> choice, float of_log_probability,
                   float of_entropy, float* centers, float* log_stddevs) const;

 private:
  int64_t size_;
  uint64_t stream_;
  std::vector<int64_t> groups_;  // The sizes of a categorical's.

  const float* centers_ = nullptr;
  float entropy_ = 0;
  std::vector<float> log_stddevs_;
  // These have an entry for each element: the first a Gaussian's 1 / stddev,
  // and the other two a categorical's.
  std::vector<float> precisions_;
  std::vector<float> probabilities_;
  std::vector<float> log_probabilities_;
};

}  // namespace reflexd::learn
