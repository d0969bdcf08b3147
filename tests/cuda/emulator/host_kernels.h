#pragma once

#include "core/cuda/runtime.h"

namespace reflexd::emulator {

// One thread's run of a kernel.
using HostKernels = void(const cuda::KernelLaunch& launch);

// core/cuda/kernels-inl.h, compiled for the host.
HostKernels RealKernels;

// The same with one mistake each, which CMakeLists.txt puts in.
HostKernels KernelsWithoutABarrier;
HostKernels KernelsOffByOneInTheRows;
HostKernels KernelsOffByOneInAGate;

}  // namespace reflexd::emulator
