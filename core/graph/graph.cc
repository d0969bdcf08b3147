#include "core/graph/graph.h"

namespace reflexd {

int64_t Node::ParameterCount() const {
  int64_t count = 0;
  for (const Parameter& parameter : parameters) {
    count += std::ssize(parameter.tensor->values);
  }
  return count;
}

int64_t Graph::ParameterCount() const {
  int64_t count = 0;
  for (const Node& node : nodes_) count += node.ParameterCount();
  return count;
}

int64_t Graph::StateSize() const {
  int64_t count = 0;
  for (const State& state : states_) count += size(state.current);
  return count;
}

}  // namespace reflexd
