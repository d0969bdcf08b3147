#pragma once

#include <string>
#include <vector>

#include "core/learn/algorithm.h"

namespace reflexd::learn::sac {

// The policy with one Gaussian Sample layer, and with its bounds. A trained
// policy's plain actions stay what they were, if they were within the bounds.
absl::StatusOr<Graph> PreparePolicy(const Graph& policy,
                                    const Settings& settings,
                                    std::vector<std::string>& notices);

}  // namespace reflexd::learn::sac
