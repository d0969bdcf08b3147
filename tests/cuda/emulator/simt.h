#pragma once

// The host's twin of core/cuda/simt.h. Only a kernel under RunGrid may call it.

#include <cstdint>

#include "core/base/narrow.h"
#include "tests/cuda/emulator/operands.h"

#define REFLEXD_DEVICE inline
#define REFLEXD_DEVICE_CALL inline
#define REFLEXD_KERNEL(max_threads)
#define REFLEXD_KERNEL_ARGS const
#define REFLEXD_UNROLL
#define REFLEXD_NO_UNROLL

namespace reflexd::emulator {

enum class Access { kLoad, kLoadConstant, kStore, kAtomic };

// Checks an access and returns the host memory behind it. After a fault that is
// some harmless memory, so that the kernel can run to its end.
void* Touch(const void* address, int bytes, int alignment, Access access);

template <typename T>
void* Touch(const T* address, Access access) {
  // NOLINTNEXTLINE(bugprone-sizeof-expression): T may well be a pointer.
  return Touch(address, sizeof(T), alignof(T), access);
}

}  // namespace reflexd::emulator

namespace reflexd::cuda {

int ThreadIndex();
int ThreadCount();
int BlockIndex();
int BlockCount();
void* SharedMemory();
void Barrier(int line = __builtin_LINE());
float ShuffleXor(float value, int mask, int line = __builtin_LINE());

template <typename T>
T Load(const T* address) {
  return *static_cast<T*>(Touch(address, emulator::Access::kLoad));
}

inline float LoadConstant(const float* address) {
  return *static_cast<float*>(Touch(address, emulator::Access::kLoadConstant));
}

template <typename T>
const T& ViewConstant(const T* address) {
  return *static_cast<T*>(Touch(address, emulator::Access::kLoadConstant));
}

inline void Prefetch(const char* address) { ViewConstant(address); }

template <typename T>
void Store(T* address, T value) {
  *static_cast<T*>(Touch(address, emulator::Access::kStore)) = value;
}

inline void AtomicOr(int* address, int bits) {
  *static_cast<int*>(Touch(address, emulator::Access::kAtomic)) |= bits;
}

inline float FloatOfBits(uint32_t bits) { return std::bit_cast<float>(bits); }
inline float FloatOfHalf(uint16_t bits) { return emulator::FromHalf(bits); }
inline uint16_t Bfloat16Bits(float x) { return RoundToBfloat16(x); }
inline uint16_t HalfBits(float x) { return RoundToHalf(x); }

}  // namespace reflexd::cuda
