#pragma once

// The devices that a BackendTest runs on. One named "Emulated" is no evidence
// about a GPU, and one named "Gpu" skips without one.

#include "tests/core/backends/backend_suite.h"
#include "tests/cuda/support.h"

namespace reflexd {

inline BackendUnderTest Emulated(
    const char* name, CudaPath path, int multiprocessors = 4,
    int max_launch_rows = EmulatedGpu::kMaxLaunchRows) {
  return {
      name, [=] {
        return EmulatedGpu(path, {multiprocessors}, max_launch_rows).backend;
      }};
}

inline BackendUnderTest Gpu(
    const char* name, CudaPath path,
    int max_launch_rows = CudaOptions().max_launch_rows) {
  return {name, [=] {
            return OpenCudaModule(RealModule(), emulator::WithoutTimeLimits(
                                                    {path, max_launch_rows}));
          }};
}

inline auto BothEmulatedPaths() {
  return testing::Values(Emulated("fused", CudaPath::kFused, 1, 4096),
                         Emulated("graph", CudaPath::kGraph));
}

inline auto BothGpuPaths() {
  return testing::Values(Gpu("fused", CudaPath::kFused),
                         Gpu("graph", CudaPath::kGraph));
}

}  // namespace reflexd
