#pragma once

// Free of library headers, so that device code can include it.

#include <cstdint>

#include "core/ops/function.h"

namespace reflexd::ops {

// Uniform on [0, 1), and the same on every device for the same arguments.
REFLEXD_HOST_DEVICE constexpr float NoiseAt(uint64_t key, uint64_t stream,
                                            uint64_t element) {
  const uint64_t parts[] = {key, stream, element};
  uint64_t z = 0;
  for (const uint64_t part : parts) {  // A round of SplitMix64 for each.
    z = (z ^ part) + 0x9e3779b97f4a7c15;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    z ^= z >> 31;
  }
  return static_cast<float>(z >> 40) * 0x1p-24F;
}

}  // namespace reflexd::ops
