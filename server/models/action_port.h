#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "core/graph/graph.h"

namespace reflexd {

// Which output is the action. `named` is the model's setting action-output.
absl::StatusOr<size_t> FindActionPort(const Graph& graph,
                                      const std::string& named);

}  // namespace reflexd
