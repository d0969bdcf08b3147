#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/formats/tree.h"
#include "core/graph/builder.h"

namespace reflexd {

// An RLtools model, flattened: each node reads the one before it.
struct RltoolsChain {
  std::vector<NodeSpec> nodes;  // Not yet wired. GRUs are exact.
  int64_t features = 0;         // Of the input; 0 if no layer tells.
  std::vector<std::string> notices;
};

// Reads /actor. Nodes are named by their path in it, such as "layers/0".
absl::StatusOr<RltoolsChain> ReadRltoolsChain(Tree& tree);

// The deterministic form of RLtools' TD3 head: a clamp to [-1, 1]. Its
// parameters are left for FillTd3Head, when its width is known.
NodeSpec Td3Head(std::string name);
void FillTd3Head(NodeSpec& spec, int64_t features);

}  // namespace reflexd
