#pragma once

// One forward and backward pass, with all that it gives.

#include <map>
#include <string>
#include <vector>

#include "core/base/random.h"
#include "core/train/backprop.h"

namespace reflexd {

struct Trial {
  std::vector<Tensor> inputs;
  std::vector<float> resets;
  std::vector<Tensor> starts;
  std::vector<Tensor> output_gradients;
  bool training = false;

  Window window() const { return {inputs, resets, starts, 7}; }
  BackpropOptions options() const;
};

// With resets and starting states, if the graph has states.
Trial RandomTrial(const Graph& graph, int64_t steps, int64_t rows,
                  Random& random);

using NamedTensors = std::map<std::string, Tensor>;

// "output <i>", "final <i>", the gradients "input <i>", "start <i>" and
// "<layer>.<parameter>", and "new <layer>.<parameter>" for running statistics.
NamedTensors RunTrial(Backend& backend, const Graph& graph, const Trial& trial);

// `tolerance` is a share of each tensor's largest value, or of 1 if that is
// more. `actual` may hold further tensors.
void ExpectAllNear(const NamedTensors& actual, const NamedTensors& expected,
                   double tolerance);

}  // namespace reflexd
