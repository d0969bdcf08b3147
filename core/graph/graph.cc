#include "core/graph/graph.h"

#include <set>
#include <utility>

#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {

int64_t Node::ParameterCount() const {
  int64_t count = 0;
  for (const Parameter& parameter : parameters) {
    count += std::ssize(parameter.tensor->values);
  }
  return count;
}

absl::StatusOr<Graph> Graph::WithNode(
    size_t index, LayerPtr layer,
    std::vector<std::vector<float>> values) const {
  Graph graph = *this;
  Node& node = graph.nodes_[index];
  std::vector<Shape> inputs;
  for (const ValueId input : node.inputs) inputs.push_back(shape(input));
  ASSIGN_OR_RETURN(const Signature signature, layer->Resolve(inputs));
  bool fits = layer->type() == node.layer->type() &&
              signature.outputs[0] == shape(node.outputs[0]) &&
              values.size() == node.parameters.size();
  for (size_t i = 0; fits && i < values.size(); ++i) {
    auto& tensor = node.parameters[i].tensor;
    fits =
        values[i].size() == tensor->values.size() && !FindNonFinite(values[i]);
    tensor = std::make_shared<const Tensor>(
        Tensor{tensor->shape, std::move(values[i])});
  }
  if (!fits) {
    return Invalid("layer %s: its replacement does not fit, or is not finite",
                   Quote(node.name));
  }
  node.layer = std::move(layer);
  return graph;
}

absl::StatusOr<Graph> Graph::WithValues(std::vector<Node> nodes,
                                        std::vector<State> states) const {
  std::set<const Tensor*> checked;
  for (size_t n = 0; n < nodes.size(); ++n) {
    const std::string context = "layer " + Quote(nodes[n].name);
    std::vector<absl::Span<const float>> values;
    for (const Parameter& parameter : nodes[n].parameters) {
      // A constant, such as a mask or a bound, may be infinite as it was.
      const auto& old = nodes_[n].parameters[values.size()].tensor;
      const bool changed =
          parameter.tensor != old && parameter.tensor->values != old->values;
      values.emplace_back(parameter.tensor->values);
      if (changed && checked.insert(parameter.tensor.get()).second &&
          FindNonFinite(values.back())) {
        return Invalid("%s: '%s' is not finite", context, parameter.name);
      }
    }
    RETURN_IF_ERROR(Within(context, nodes[n].layer->CheckParameters(values)));
  }
  for (const State& state : states) {
    if (FindNonFinite(state.initial->values)) {
      return Invalid("state %s is not finite",
                     Quote(values_[state.current].name));
    }
  }
  Graph graph = *this;
  graph.nodes_ = std::move(nodes);
  graph.states_ = std::move(states);
  return graph;
}

int64_t Graph::ParameterCount() const {
  int64_t count = 0;
  std::set<const Tensor*> counted;
  for (const Node& node : nodes_) {
    for (const Parameter& parameter : node.parameters) {
      if (counted.insert(parameter.tensor.get()).second)
        count += std::ssize(parameter.tensor->values);
    }
  }
  return count;
}

int64_t Graph::StateSize() const {
  int64_t count = 0;
  for (const State& state : states_) count += size(state.current);
  return count;
}

}  // namespace reflexd
