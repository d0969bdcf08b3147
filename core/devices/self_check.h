#pragma once

#include <cstdint>

#include "core/plan/backend.h"

namespace reflexd {

// Runs `executable` beside the scalar reference for several steps, at several
// batch sizes of which one is `expected_batch`. Returns the largest difference
// of an output, or FAILED_PRECONDITION if rounding in `precision` cannot
// explain it.
absl::StatusOr<double> SelfCheck(Executable& executable, Precision precision,
                                 int64_t expected_batch);

}  // namespace reflexd
