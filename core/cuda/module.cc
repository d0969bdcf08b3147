// The entry point of libreflexd_cuda.so.

#include <utility>

#include "core/base/status.h"
#include "core/cuda/cuda_backend.h"
#include "core/cuda/nvidia_runtime.h"

namespace reflexd::cuda {
namespace {

absl::StatusOr<std::unique_ptr<Backend>> Open(const CudaOptions& options) {
  ASSIGN_OR_RETURN(std::unique_ptr<Runtime> runtime, OpenNvidiaRuntime());
  return NewCudaBackend(std::move(runtime), options);
}

}  // namespace
}  // namespace reflexd::cuda

const reflexd::CudaModule reflexd_cuda_module = {.open = reflexd::cuda::Open};
