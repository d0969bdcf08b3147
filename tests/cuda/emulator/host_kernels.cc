// Compiled once for each function of host_kernels.h.

#include "tests/cuda/emulator/host_kernels.h"

#include "tests/cuda/emulator/simt.h"
// After simt.h, which it is written in terms of.
#include REFLEXD_KERNELS_SOURCE

namespace reflexd::emulator {

void REFLEXD_KERNELS_NAME(cuda::Kernel kernel, const cuda::KernelArgs& args) {
  if (kernel == cuda::Kernel::kFused) {
    cuda::RunTile<cuda::Kernel::kFused>(args);
  } else {
    cuda::RunTile<cuda::Kernel::kSegment>(args);
  }
}

}  // namespace reflexd::emulator
