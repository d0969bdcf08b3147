#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "core/cuda/runtime.h"

namespace reflexd::cuda {

// cuBLASLt, loaded at run time: it is hundreds of megabytes, and small policies
// never need it. Thread-safe.
class CublasLt {
 public:
  static absl::StatusOr<std::unique_ptr<CublasLt>> Load();
  ~CublasLt();

  absl::Status Matmul(cudaStream_t stream, const MatmulCall& call) const;

 private:
  struct Api;
  explicit CublasLt(std::unique_ptr<Api> api);

  const std::unique_ptr<Api> api_;
};

}  // namespace reflexd::cuda
