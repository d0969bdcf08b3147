#include "core/learn/graph_queries.h"

#include <algorithm>

namespace reflexd::learn {

const std::string& NameOf(const Graph& graph, ValueId value) {
  return graph.values()[value].name;
}

const Node* ProducerOf(const Graph& graph, ValueId value) {
  for (const Node& node : graph.nodes()) {
    if (std::ranges::count(node.outputs, value) > 0) return &node;
  }
  return nullptr;
}

int64_t ObservationSize(const Graph& policy) {
  int64_t size = 0;
  for (const Port& port : policy.inputs()) size += policy.size(port.value);
  return size;
}

std::vector<float> InitialState(const Graph& policy) {
  std::vector<float> all;
  for (const State& state : policy.states()) {
    const std::vector<float>& values = state.initial->values;
    all.insert(all.end(), values.begin(), values.end());
  }
  return all;
}

bool IsTrained(const Node& node) {
  return std::ranges::any_of(node.parameters, &Parameter::trained);
}

std::string TextOption(const Node& node, const std::string& name,
                       const std::string& fallback) {
  const Options options = node.layer->options();
  return OptionReader(options).Text(name, fallback);
}

Sample::Distribution DistributionOf(const Node& sample) {
  return static_cast<const Sample&>(*sample.layer).distribution();
}

}  // namespace reflexd::learn
