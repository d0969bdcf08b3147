// Compiled once for each function of host_kernels.h.

#include "tests/cuda/emulator/host_kernels.h"

#include "tests/cuda/emulator/simt.h"
// After simt.h, which it is written in terms of.
#include "core/cuda/kernels-inl.h"

namespace reflexd::emulator {

void REFLEXD_KERNELS_NAME(const cuda::KernelLaunch& launch) {
  using enum cuda::Kernel;
  if (launch.kernel == kFused) return cuda::RunTile<kFused>(launch.args);
  if (launch.kernel == kSegment) return cuda::RunTile<kSegment>(launch.args);
  if (launch.kernel == kUpdate) return cuda::RunUpdate(launch.update);
  cuda::RunSpread(launch.args, launch.op);
}

}  // namespace reflexd::emulator
