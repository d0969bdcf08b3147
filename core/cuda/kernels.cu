#include "core/cuda/kernels.h"
#include "core/cuda/simt.h"
// After simt.h, which it is written in terms of.
#include "core/cuda/kernels-inl.h"

namespace reflexd::cuda {

const void* KernelAddress(Kernel kernel) {
  return kernel == Kernel::kFused
             ? reinterpret_cast<const void*>(&RunTile<Kernel::kFused>)
             : reinterpret_cast<const void*>(&RunTile<Kernel::kSegment>);
}

}  // namespace reflexd::cuda
