#pragma once

#include <cstdint>

#include "core/plan/backend.h"

namespace reflexd {

// Runs `executable` for several steps, at several batch sizes of which one is
// `expected_batch`, beside the scalar reference or, for a model that is too
// large for that, beside `cpu`. Returns the largest difference of an output, or
// FAILED_PRECONDITION if rounding in `precision` cannot explain it. Of an
// output that may jump, such as an argmax, the worst quarter does not count.
absl::StatusOr<double> SelfCheck(Executable& executable, Backend& cpu,
                                 Precision precision, int64_t expected_batch);

}  // namespace reflexd
