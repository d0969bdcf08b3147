#pragma once

// The two graphs that PPO derives from a policy with one Sample layer. Both
// have the policy's inputs and states. Their first outputs are the means or the
// logits, and then a Gaussian's log-stddevs.

#include <vector>

#include "core/graph/graph.h"

namespace reflexd::learn {

const Node& SampleOf(const Graph& policy);

// Whether a state depends on the sample, as a last action does. Both graphs
// then have one more input, with the shape of the means or the logits.
bool RemembersSample(const Graph& policy);
// Whether a state depends on weights other than through the sample, so that
// gradients pass from step to step.
bool LearnsThroughTime(const Graph& policy);

// Repeats steps as they ran. Its further input is the noise, and its further
// outputs are the values in `shown` and then the next states.
absl::StatusOr<Graph> ReplayGraph(const Graph& policy,
                                  const std::vector<ValueId>& shown);
// Its further input is the choice that was made; see Distribution.
absl::StatusOr<Graph> TrainingGraph(const Graph& policy);

// One of those two, with the weights and statistics of a later `policy`.
absl::StatusOr<Graph> WithWeightsOf(const Graph& policy, const Graph& derived);
// The reverse, for the weights that are trained.
absl::StatusOr<Graph> WithTrainedWeightsOf(const Graph& derived,
                                           const Graph& policy);

}  // namespace reflexd::learn
