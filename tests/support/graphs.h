#pragma once

// Small graphs and inputs for tests, from seeds.

#include <cstdint>
#include <string>
#include <vector>

#include "core/base/random.h"
#include "core/graph/builder.h"
#include "core/plan/backend.h"

namespace reflexd {

struct LayerSpec {
  std::string type;
  Options options;
};

LayerSpec DenseLayer(int64_t out);
LayerSpec ActivationLayer(const std::string& function);
LayerSpec GruLayer(int64_t hidden, bool fast_tanh = false);
LayerSpec LstmLayer(int64_t hidden);

// "input" -> layers -> "output". Every parameter, buffer and initial state is
// random, so that none can be ignored unnoticed.
Graph Chain(const Shape& input, const std::vector<LayerSpec>& layers,
            uint64_t seed = 1);

// Adds one such layer to a graph of any other form.
ValueId AddRandomNode(GraphBuilder& builder, const std::string& name,
                      const LayerSpec& layer, ValueId input, Random& random);

Tensor RandomTensor(const Shape& shape, Random& random, float bound = 1);

// A tensor [steps, rows, ...] for each input port.
std::vector<Tensor> RandomInputs(const Graph& graph, int64_t steps,
                                 int64_t rows, Random& random);

// Compiles `graph` and runs whole sequences. An error ends the test.
std::vector<Tensor> RunOn(Backend& backend, const Graph& graph,
                          const std::vector<Tensor>& inputs);
std::vector<Tensor> RunReference(const Graph& graph,
                                 const std::vector<Tensor>& inputs);

}  // namespace reflexd
