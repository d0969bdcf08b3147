#pragma once

// What every emulated library call asks of the memory that it is given.

#include <cstdint>
#include <vector>

#include "absl/status/status.h"

namespace reflexd::emulator {

// A stretch of device memory that a call uses. One of no bytes is not used.
struct Use {
  const void* address = nullptr;
  int64_t bytes = 0;
  bool written = false;
};

inline Use Reads(const float* address, int64_t floats) {
  return {address, floats * int64_t{sizeof(float)}};
}
inline Use Writes(const float* address, int64_t floats) {
  return {address, floats * int64_t{sizeof(float)}, true};
}

inline bool IsAligned(const void* address, int64_t bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

// Whether one that is written shares a byte with another.
bool AnyOverlap(const std::vector<Use>& uses);

// Whether each lies within one allocation of device memory now.
bool AllInDeviceMemory(const std::vector<Use>& uses);

// The host's view of memory that has passed that check. Null stays null.
void* OnHost(const void* address);
inline float* FloatsOnHost(const float* address) {
  return static_cast<float*>(OnHost(address));
}

// In fp32, in an order of its own. No sanitizer watches it, for speed.
float Dot(const float* a, const float* b, int64_t size);

// Where the documentation leaves room, TF32 does the worse thing and truncates.
float ToTf32(float x);
float FromBfloat16(uint16_t bits);
float FromHalf(uint16_t bits);

}  // namespace reflexd::emulator
