#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/formats/tree.h"
#include "core/graph/builder.h"

namespace reflexd {

// What the layers tell of an input's shape.
struct RltoolsInput {
  enum class Form {
    kUnknown,
    kVector,  // Of `features`.
    // The next two take their size from the example.
    kImage,
    kAgents,  // A vector of several agents' features.
  };
  Form form = Form::kUnknown;
  int64_t features = 0;
};

// An RLtools model, flattened.
struct RltoolsChain {
  std::vector<RltoolsInput> inputs;
  // GRUs are exact. A node's inputs are the numbers of earlier nodes, or -1 for
  // the first input, -2 for the second. The last node is the output.
  std::vector<NodeSpec> nodes;
  std::vector<float> log_std;  // Of the last mlp that has one.
  std::vector<std::string> notices;
};

// Reads /actor. Nodes are named by their path in it, such as "layers/0".
absl::StatusOr<RltoolsChain> ReadRltoolsChain(Tree& tree);

// The deterministic form of RLtools' TD3 head: a clamp to [-1, 1]. Its
// parameters are left for FillTd3Head, when its width is known.
NodeSpec Td3Head(std::string name);
void FillTd3Head(NodeSpec& spec, int64_t features);

}  // namespace reflexd
