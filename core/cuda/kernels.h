#pragma once

#include "core/cuda/kernel_args.h"

namespace reflexd::cuda {

// For cudaLaunchKernel.
const void* KernelAddress(Kernel kernel);

}  // namespace reflexd::cuda
