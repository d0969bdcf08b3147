#pragma once

#include <string>
#include <vector>

#include "core/learn/algorithm.h"

namespace reflexd::learn {

struct PpoPolicy {
  Graph graph;  // It has exactly one Sample layer.
  // Whether it came with weights that are worth keeping.
  bool trained = true;
  // The Standardize nodes whose statistics are to follow their input ports.
  std::vector<size_t> normalizers;
  std::vector<std::string> notices;
};

// Adds to any policy what PPO needs. A trained one keeps its plain actions,
// apart from the bounds in `settings`, which must have passed CheckSettings.
absl::StatusOr<PpoPolicy> PrepareForPpo(const Graph& policy,
                                        const Settings& settings);

}  // namespace reflexd::learn
