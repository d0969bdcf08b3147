#pragma once

// What the algorithms need to know of a policy's graph.

#include <string>
#include <vector>

#include "core/graph/graph.h"
#include "core/layers/sample.h"

namespace reflexd::learn {

const std::string& NameOf(const Graph& graph, ValueId value);
// The node that computes `value`, or null for an input or a state.
const Node* ProducerOf(const Graph& graph, ValueId value);

// The values of all inputs together.
int64_t ObservationSize(const Graph& policy);
// The initial values of each state in turn.
std::vector<float> InitialState(const Graph& policy);

// Whether it has weights that training changes.
bool IsTrained(const Node& node);
std::string TextOption(const Node& node, const std::string& name,
                       const std::string& fallback = "");
// `sample` must be a Sample layer.
Sample::Distribution DistributionOf(const Node& sample);

}  // namespace reflexd::learn
