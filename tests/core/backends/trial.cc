#include "tests/core/backends/trial.h"

#include <algorithm>
#include <cmath>

#include "tests/support/graphs.h"
#include "tests/support/testing.h"

namespace reflexd {

BackpropOptions Trial::options() const {
  // Spare capacity shows up any use of it in place of the window's size.
  return {.capacity = inputs[0].shape[0] * inputs[0].shape[1] + 1,
          .training = training,
          .input_gradients = true,
          .state_gradients = true};
}

Trial RandomTrial(const Graph& graph, int64_t steps, int64_t rows,
                  Random& random) {
  Trial trial{.inputs = RandomInputs(graph, steps, rows, random)};
  const auto draw = [&](Shape shape, ValueId value) {
    const Shape& row = graph.shape(value);
    shape.insert(shape.end(), row.begin(), row.end());
    return RandomTensor(shape, random);
  };
  for (const Port& port : graph.outputs()) {
    trial.output_gradients.push_back(draw({steps, rows}, port.value));
  }
  if (steps == 1) return trial;
  for (const State& state : graph.states())
    trial.starts.push_back(draw({rows}, state.current));
  for (int64_t i = 0; i < steps * rows; ++i)
    trial.resets.push_back(random.Below(4) == 0 ? 1 : 0);
  return trial;
}

NamedTensors RunTrial(Backend& backend, const Graph& graph,
                      const Trial& trial) {
  const auto pass = Must(Backprop::Create(backend, graph, trial.options()));
  const std::vector<Tensor> outputs = Must(pass->Forward(trial.window()));
  Must(pass->Backward(trial.output_gradients));
  NamedTensors results = Must(pass->Gradients());
  const auto add = [&](const char* prefix, const std::vector<Tensor>& tensors) {
    for (size_t i = 0; i < tensors.size(); ++i)
      results[prefix + std::to_string(i)] = tensors[i];
  };
  add("output ", outputs);
  add("final ", Must(pass->FinalStates()));
  add("input ", Must(pass->InputGradients()));
  add("start ", Must(pass->StartGradients()));
  const Graph after = Must(pass->CurrentGraph());
  for (const Node& node : after.nodes()) {
    for (const Parameter& parameter : node.parameters) {
      if (!parameter.name.starts_with("running_")) continue;
      results["new " + node.name + "." + parameter.name] = *parameter.tensor;
    }
  }
  return results;
}

void ExpectAllNear(const NamedTensors& actual, const NamedTensors& expected,
                   double tolerance) {
  for (const auto& [name, tensor] : expected) {
    ASSERT_TRUE(actual.contains(name)) << name;
    float scale = 1;
    for (const float value : tensor.values)
      scale = std::max(scale, std::abs(value));
    EXPECT_EQ(actual.at(name).shape, tensor.shape) << name;
    EXPECT_TRUE(
        AllNear(actual.at(name).values, tensor.values, tolerance * scale))
        << name;
  }
}

}  // namespace reflexd
