#include "core/cuda/kernels.h"
#include "core/cuda/simt.h"
// After simt.h, which it is written in terms of.
#include "core/cuda/kernels-inl.h"

namespace reflexd::cuda {

const void* KernelAddress(Kernel kernel) {
  switch (kernel) {
    case Kernel::kFused:
      return reinterpret_cast<const void*>(&RunTile<Kernel::kFused>);
    case Kernel::kSegment:
      return reinterpret_cast<const void*>(&RunTile<Kernel::kSegment>);
    case Kernel::kUpdate:
      return reinterpret_cast<const void*>(&RunUpdate);
    case Kernel::kSpread:
      break;
  }
  return reinterpret_cast<const void*>(&RunSpread);
}

}  // namespace reflexd::cuda
