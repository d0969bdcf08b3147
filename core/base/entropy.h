#pragma once

#include <cstdint>
#include <random>

namespace reflexd {

// Bits from the system, which no seed repeats. Too slow to call for every step.
inline uint64_t FreshBits() {
  std::random_device source;
  return uint64_t{source()} << 32 | source();
}

}  // namespace reflexd
