#pragma once

// When a job must leave what is served to the operator.

#include <string>

#include "server/lifecycle/catalog.h"

namespace reflexd {

// What an operator has done that activating the job's `policy` would undo, as a
// clause to follow "because". Empty if there is nothing. The answer holds only
// within a change to the model.
std::string OperatorsObjection(const ModelState& model, const stored::Job& job,
                               const Graph& policy);

// Why the ports of the model's active version must not change, in the same way.
std::string ObjectionToOtherPorts(const ModelState& model,
                                  const stored::Job& job, bool has_replicas);

}  // namespace reflexd
