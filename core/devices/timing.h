#pragma once

#include <cstdint>
#include <functional>

#include "core/plan/backend.h"

namespace reflexd {

// Seconds since any fixed moment.
using SecondsClock = std::function<double()>;
double SteadySeconds();

// The time of a step, host buffer to host buffer, as a line in its rows.
struct StepCost {
  double seconds_per_batch = 0;
  double seconds_per_row = 0;

  double At(int64_t rows) const {
    return seconds_per_batch + seconds_per_row * static_cast<double>(rows);
  }
};

// Times two batch sizes. The line passes through the time at `expected_batch`,
// unless that batch is too costly to run here.
absl::StatusOr<StepCost> MeasureStepCost(Executable& executable,
                                         int64_t expected_batch,
                                         const SecondsClock& clock);

}  // namespace reflexd
