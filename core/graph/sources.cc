#include "core/graph/sources.h"

#include <algorithm>

namespace reflexd {

std::vector<std::string> SourcePorts(const Graph& graph, const Node& node) {
  std::vector<const Node*> producers(graph.values().size());
  for (const Node& other : graph.nodes()) {
    for (const ValueId output : other.outputs) producers[output] = &other;
  }
  std::vector<std::string> ports;
  std::vector<bool> seen(graph.values().size());
  std::vector<ValueId> pending(node.inputs.rbegin(), node.inputs.rend());
  while (!pending.empty()) {
    const ValueId value = pending.back();
    pending.pop_back();
    if (seen[value]) continue;
    seen[value] = true;
    if (const Node* producer = producers[value]) {
      pending.insert(pending.end(), producer->inputs.rbegin(),
                     producer->inputs.rend());
    } else if (std::ranges::count(graph.inputs(), value, &Port::value) > 0) {
      ports.push_back(graph.values()[value].name);
    }
  }
  return ports;
}

}  // namespace reflexd
