#pragma once

#include <memory>

#include "core/cuda/runtime.h"

namespace reflexd::cuda {

// The first device that CUDA_VISIBLE_DEVICES leaves. UNAVAILABLE when there is
// no driver or no device; one that is there but unusable is another error.
absl::StatusOr<std::unique_ptr<Runtime>> OpenNvidiaRuntime();

}  // namespace reflexd::cuda
