#pragma once

#include <memory>

#include "core/cuda/runtime.h"
#include "core/devices/cuda_module.h"

namespace reflexd::cuda {

// Keeps weights and state on the runtime's device. A batch runs between
// Lane::Start and Lane::Finish.
std::unique_ptr<Backend> NewCudaBackend(std::unique_ptr<Runtime> runtime,
                                        const CudaOptions& options);

}  // namespace reflexd::cuda
