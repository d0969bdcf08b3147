#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "core/cuda/dnn.h"

namespace reflexd::cuda {

// cuDNN is loaded at the first call: it is hundreds of megabytes, and most
// policies never need it. FAILED_PRECONDITION if it is missing. Thread-safe.
absl::StatusOr<std::unique_ptr<Dnn>> OpenCudnn(cudaStream_t stream);

}  // namespace reflexd::cuda
