#pragma once

#include <memory>

#include "core/cuda/device.h"
#include "core/plan/engine.h"

namespace reflexd::cuda {

// Until SetPrecision, in fp32 with TF32 off, on a stream of its own.
absl::StatusOr<std::unique_ptr<Engine>> NewCudaEngine(Device& device);

}  // namespace reflexd::cuda
