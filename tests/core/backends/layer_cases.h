#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/graph/graph.h"

namespace reflexd {

// The model whose JSON description has these members. All of its parameters and
// initial states are random, so that none can be ignored unnoticed.
Graph Described(const std::string& members);

struct LayerCase {
  std::string name;
  Graph graph;
  bool reads_first_value = true;  // Of its input, on the way to its output.
};

// The table that holds every backend to the reference. A new layer needs a row.
const std::vector<LayerCase>& LayerCases();

// Layers with shapes and options drawn at random.
std::vector<LayerCase> RandomLayerCases(uint64_t seed, int count);

}  // namespace reflexd
