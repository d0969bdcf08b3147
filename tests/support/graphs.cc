#include "tests/support/graphs.h"

#include <algorithm>

#include "core/layers/registry.h"
#include "core/plan/reference.h"
#include "core/plan/sequence.h"
#include "tests/support/testing.h"

namespace reflexd {

LayerSpec DenseLayer(int64_t out) {
  return {"combination", {{"out", static_cast<double>(out)}}};
}

LayerSpec ActivationLayer(const std::string& function) {
  return {"activation", {{"function", function}}};
}

LayerSpec GruLayer(int64_t hidden, bool fast_tanh) {
  return {"gru",
          {{"hidden", static_cast<double>(hidden)}, {"fast_tanh", fast_tanh}}};
}

LayerSpec LstmLayer(int64_t hidden) {
  return {"lstm", {{"hidden", static_cast<double>(hidden)}}};
}

Graph Chain(const Shape& input, const std::vector<LayerSpec>& layers,
            uint64_t seed) {
  Random random(seed);
  GraphBuilder builder;
  ValueId value = Must(builder.AddInput("input", input));
  for (size_t i = 0; i < layers.size(); ++i) {
    value = AddRandomNode(builder, "layer" + std::to_string(i), layers[i],
                          value, random);
  }
  Must(builder.AddOutput("output", value));
  return Must(std::move(builder).Build());
}

ValueId AddRandomNode(GraphBuilder& builder, const std::string& name,
                      const LayerSpec& layer, ValueId input, Random& random) {
  NodeSpec spec{.name = name,
                .layer = Must(MakeLayer(layer.type, layer.options)),
                .inputs = {input},
                .initializer = Initializer{.seed = random.Next()}};
  const auto around = [&](float center, float bound) {
    Tensor tensor = RandomTensor({builder.shape(input).back()}, random, bound);
    for (float& value : tensor.values) value += center;
    return tensor;
  };
  if (layer.type == "standardize") {
    spec.parameters = {{"mean", around(0, 1)}, {"precision", around(1, 0.5)}};
  } else if (layer.type == "bound") {
    spec.parameters = {{"lower", around(-0.3, 0.3)},
                       {"upper", around(0.3, 0.3)}};
  }
  for (const CarriedSpec& carried : spec.layer->carried(builder.shape(input))) {
    spec.parameters["initial_" + carried.name] =
        RandomTensor(carried.shape, random, 0.5);
  }
  return Must(builder.AddNode(std::move(spec)));
}

Tensor RandomTensor(const Shape& shape, Random& random, float bound) {
  Tensor tensor = Tensor::Filled(shape, 0);
  for (float& value : tensor.values) value = random.Uniform(bound);
  return tensor;
}

std::vector<Tensor> RandomInputs(const Graph& graph, int64_t steps,
                                 int64_t rows, Random& random) {
  const auto plan = Must(MakePlan(graph));
  std::vector<Tensor> inputs;
  for (const Port& port : graph.inputs()) {
    const PlannedPort& planned = plan->inputs[inputs.size()];
    Shape shape = {steps, rows};
    for (const int64_t size : graph.shape(port.value)) shape.push_back(size);
    inputs.push_back(RandomTensor(shape, random, 2));
    if (!planned.whole) continue;
    const float lowest = std::max(planned.lowest, -255.0F);
    const auto count =
        static_cast<int64_t>(std::min(planned.highest, 255.0F) - lowest) + 1;
    for (float& value : inputs.back().values)
      value = lowest + static_cast<float>(random.Below(count));
  }
  return inputs;
}

std::vector<Tensor> RunOn(Backend& backend, const Graph& graph,
                          const std::vector<Tensor>& inputs) {
  const auto executable = Must(backend.Compile(Must(MakePlan(graph)), {}));
  return Must(RunSequences(*executable, inputs));
}

std::vector<Tensor> RunReference(const Graph& graph,
                                 const std::vector<Tensor>& inputs) {
  return RunOn(*NewReferenceBackend(), graph, inputs);
}

}  // namespace reflexd
