#pragma once

#include "core/cuda/kernel_args.h"

namespace reflexd::cuda {

// For cudaLaunchKernel. Each takes KernelArgs, and kSpread also an Instruction.
const void* KernelAddress(Kernel kernel);

}  // namespace reflexd::cuda
