#pragma once

// What a learner may do to a policy that has learned nothing yet.

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "core/graph/draft.h"

namespace reflexd::learn {

// Whether a network's weights are still spread as PyTorch or a description drew
// them. A few steps of training push some of them beyond those ranges.
bool LooksUntrained(const Graph& graph);

// Gives the dense layers orthogonal weights and zero biases. Those that end in
// `output` start near zero, so that the first actions depend on no observation.
// `draft` is that of `graph`.
void RedrawDenseLayers(const Graph& graph, ValueId output,
                       const std::set<std::string>& frozen, uint64_t seed,
                       GraphDraft& draft);

// Puts a Standardize layer and a clip behind each input that holds measurements
// and has no statistics yet. Returns the names of those Standardize layers.
std::vector<std::string> AddInputNormalizers(
    const Graph& graph, const std::set<std::string>& frozen, GraphDraft& draft);

}  // namespace reflexd::learn
