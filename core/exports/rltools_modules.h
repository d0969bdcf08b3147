#pragma once

// A graph, regrouped into RLtools' layers.

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/graph/graph.h"

namespace reflexd::exports {

// One of RLtools' layers, as its group holds it.
struct Module {
  std::string type;    // Empty for the TD3 head, which has none.
  std::string origin;  // The name of the node that it came from.
  std::map<std::string, std::string> attributes;
  std::map<std::string, std::shared_ptr<const Tensor>> datasets;
  // The chains inside it, by their paths below its group.
  std::map<std::string, std::vector<Module>> parts;
};

struct Modules {
  std::vector<Module> chain;
  // The graph's inputs, in the order in which RLtools' model takes them.
  std::vector<size_t> inputs;
  std::vector<const Node*> fast_grus;
};

absl::StatusOr<Modules> FindModules(const Graph& graph);

}  // namespace reflexd::exports
