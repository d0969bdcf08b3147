#pragma once

#include <string>

#include "core/plan/plan.h"

namespace reflexd::exports {

// The statements of one step. They read `input` and the arrays that
// ConstantName names, work in `s`, and only on success write `output` and
// `carried`.
absl::StatusOr<std::string> StepStatements(const Plan& plan);

std::string ConstantName(ops::BufferId id);

}  // namespace reflexd::exports
