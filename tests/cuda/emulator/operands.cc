#include "tests/cuda/emulator/operands.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "tests/cuda/emulator/address_space.h"

namespace reflexd::emulator {

bool AnyOverlap(const std::vector<Use>& uses) {
  const auto start = [](const Use& use) {
    return reinterpret_cast<intptr_t>(use.address);
  };
  for (const Use& a : uses) {
    for (const Use& b : uses) {
      if (&a != &b && a.written &&
          std::max(start(a), start(b)) <
              std::min(start(a) + a.bytes, start(b) + b.bytes)) {
        return true;
      }
    }
  }
  return false;
}

bool AllInDeviceMemory(const std::vector<Use>& uses) {
  return std::ranges::all_of(uses, [](const Use& use) {
    const Region* region = Locate(use.address, use.bytes).region;
    return use.bytes == 0 ||
           (region != nullptr && region->space == Space::kDevice);
  });
}

void* OnHost(const void* address) {
  return address == nullptr ? nullptr : Locate(address, 1).data();
}

__attribute__((no_sanitize("address", "thread", "undefined"))) float Dot(
    const float* a, const float* b, int64_t size) {
  constexpr int kParts = 8;
  float parts[kParts] = {};
  int64_t k = 0;
  for (; k + kParts <= size; k += kParts) {
    for (int i = 0; i < kParts; ++i) parts[i] += a[k + i] * b[k + i];
  }
  float sum = 0;
  for (; k < size; ++k) sum += a[k] * b[k];
  for (const float part : parts) sum += part;
  return sum;
}

float ToTf32(float x) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(x) & ~uint32_t{0x1fff});
}

float FromBfloat16(uint16_t bits) {
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

float FromHalf(uint16_t bits) {
  const int exponent = (bits >> 10) & 0x1f;
  const auto fraction = static_cast<float>(bits & 0x3ff);
  float size = std::ldexp(1024 + fraction, exponent - 25);
  if (exponent == 0) size = std::ldexp(fraction, -24);
  if (exponent == 0x1f) size = fraction == 0 ? INFINITY : NAN;
  return (bits & 0x8000) != 0 ? -size : size;
}

}  // namespace reflexd::emulator
