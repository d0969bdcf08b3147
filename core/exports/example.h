#pragma once

#include <memory>

#include "core/formats/checkpoint.h"
#include "core/plan/plan.h"

namespace reflexd::exports {

// How many steps of one row fit `values` of inputs and outputs, and a moment's
// work: at most `most`, and at least two if there is a state to check.
int64_t AffordableSteps(const Plan& plan, int64_t most, int64_t values);

// Seeded inputs [steps, rows, ...] that suit the model, and the CPU's outputs.
absl::StatusOr<Example> MakeExample(const std::shared_ptr<const Plan>& plan,
                                    int64_t steps, int64_t rows);

}  // namespace reflexd::exports
