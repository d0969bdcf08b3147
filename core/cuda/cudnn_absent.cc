// Takes the place of cudnn*.cc in a build without cuDNN's headers.

#include "core/cuda/open_cudnn.h"

namespace reflexd::cuda {

absl::StatusOr<std::unique_ptr<Dnn>> OpenCudnn(cudaStream_t /*stream*/) {
  return absl::FailedPreconditionError(
      "this model needs cuDNN, and Reflexd was built without its headers; "
      "install cuDNN 9 and build again, or use the device 'cpu'");
}

}  // namespace reflexd::cuda
