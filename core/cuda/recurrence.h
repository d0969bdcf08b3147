#pragma once

#include <memory>

#include "core/cuda/runner.h"
#include "core/plan/recurrence.h"

namespace reflexd::cuda {

// By cuDNN, for long sequences. Null for a cell that cuDNN does not have. Both
// references must outlive it.
std::unique_ptr<Recurrence> NewCudnnRecurrence(const ops::Cell& cell,
                                               Runner& runner,
                                               Notices& notices);

}  // namespace reflexd::cuda
