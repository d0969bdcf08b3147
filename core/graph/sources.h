#pragma once

#include <string>
#include <vector>

#include "core/graph/graph.h"

namespace reflexd {

// The names of the input ports on which a node depends within one step, from
// left to right: for a concatenation, in the order of its parts.
std::vector<std::string> SourcePorts(const Graph& graph, const Node& node);

}  // namespace reflexd
