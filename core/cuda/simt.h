#pragma once

// All that the kernels ask of the GPU. The tests have a twin of this file that
// runs them on the host, and checks each Load and Store.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#define REFLEXD_DEVICE __device__ __forceinline__
#define REFLEXD_DEVICE_CALL __device__ __noinline__
// Asking for one block at a time lets ptxas take registers rather than spill.
#define REFLEXD_KERNEL(max_threads) __global__ __launch_bounds__(max_threads, 1)
#define REFLEXD_KERNEL_ARGS const __grid_constant__
#define REFLEXD_UNROLL _Pragma("unroll")
#define REFLEXD_NO_UNROLL _Pragma("unroll 1")

namespace reflexd::cuda {

REFLEXD_DEVICE int ThreadIndex() { return static_cast<int>(threadIdx.x); }
REFLEXD_DEVICE int ThreadCount() { return static_cast<int>(blockDim.x); }
REFLEXD_DEVICE int BlockIndex() { return static_cast<int>(blockIdx.x); }
REFLEXD_DEVICE int BlockCount() { return static_cast<int>(gridDim.x); }

REFLEXD_DEVICE void* SharedMemory() {
  extern __shared__ __align__(16) unsigned char memory[];
  return memory;
}

REFLEXD_DEVICE void Barrier() { __syncthreads(); }

// The `value` of the lane whose number differs from this one's by `mask`. The
// whole warp must call it.
REFLEXD_DEVICE float ShuffleXor(float value, int mask) {
  return __shfl_xor_sync(0xffffffffU, value, mask);
}

template <typename T>
REFLEXD_DEVICE T Load(const T* address) {
  return *address;
}

// For device memory that no running kernel writes.
REFLEXD_DEVICE float LoadConstant(const float* address) {
  return __ldg(address);
}

// The same, for a struct of which only a few fields are needed.
template <typename T>
REFLEXD_DEVICE const T& ViewConstant(const T* address) {
  __builtin_assume(__isGlobal(address));
  return *address;
}

REFLEXD_DEVICE void Prefetch(const char* address) {
  asm volatile("prefetch.L1 [%0];" : : "l"(address));
}

template <typename T>
REFLEXD_DEVICE void Store(T* address, T value) {
  *address = value;
}

REFLEXD_DEVICE void AtomicOr(int* address, int bits) {
  atomicOr(address, bits);
}

REFLEXD_DEVICE float FloatOfBits(uint32_t bits) {
  return __uint_as_float(bits);
}

REFLEXD_DEVICE float FloatOfHalf(uint16_t bits) {
  return __half2float(__ushort_as_half(bits));
}

REFLEXD_DEVICE uint16_t Bfloat16Bits(float x) {
  return __bfloat16_as_ushort(__float2bfloat16_rn(x));
}

REFLEXD_DEVICE uint16_t HalfBits(float x) {
  return __half_as_ushort(__float2half_rn(x));
}

}  // namespace reflexd::cuda
