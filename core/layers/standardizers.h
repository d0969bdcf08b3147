#pragma once

// Which of a graph's Standardize nodes hold statistics, and of what.

#include <optional>
#include <vector>

#include "core/graph/graph.h"

namespace reflexd {

// A Standardize node whose values are a mean and a standard deviation.
struct Standardizer {
  size_t node = 0;
  // The number of the input port that it reads, perhaps reshaped, if it does.
  std::optional<size_t> port;
};

// In running order. It leaves out a node whose result is then shifted by one
// number or clipped to [0, 1], as in 2 (x - min) / (max - min) - 1. Such a node
// holds a range, and a mean and a stddev in its place would ruin the policy.
std::vector<Standardizer> FindStandardizers(const Graph& graph);

}  // namespace reflexd
