#pragma once

// The CUDA backend is a module that is loaded on demand, so that the programs
// link nothing of NVIDIA's. This is what the two sides agree on.

#include <memory>
#include <string>

#include "core/plan/backend.h"

namespace reflexd {

enum class CudaPath {
  kAuto,   // By the size of the model and of the batch.
  kFused,  // One kernel for a step. Refuses a model that does not fit.
  kGraph,  // cuBLASLt and our kernels, as a CUDA graph.
};

struct CudaOptions {
  CudaPath path = CudaPath::kAuto;
  int max_launch_rows = 4096;  // A larger batch runs in pieces.
  // How long a small step may take before the GPU counts as hung.
  double hang_seconds = 10;
  // How long a model may spend on graphs for batch sizes that it can do
  // without.
  double capture_seconds = 10;

  // These two come from counting, and the GPU bundle times other values.
  // Rows are spread thinly until each multiprocessor has this many blocks.
  int blocks_per_multiprocessor = 4;
  // Repacking a cell's weights for cuDNN takes about as many calls as this many
  // steps do.
  int least_rnn_steps = 16;
};

// C++ objects cross this boundary, so both sides must come from one release.
struct CudaModule {
  const char* version = REFLEXD_MODULE_VERSION;
  absl::StatusOr<std::unique_ptr<Backend>> (*open)(const CudaOptions& options);
};

// $REFLEXD_CUDA_MODULE, or else ../lib/libreflexd_cuda.so from the program.
std::string CudaModulePath();

// Whether the module is worth loading unasked. It only looks for files.
bool GpuSeemsPresent();

// Loads the module for good. UNAVAILABLE when it, the driver or a GPU is
// absent.
absl::StatusOr<std::unique_ptr<Backend>> OpenCudaModule(
    const std::string& path, const CudaOptions& options = {});

}  // namespace reflexd

// Defined by the module.
extern "C" const reflexd::CudaModule reflexd_cuda_module;
