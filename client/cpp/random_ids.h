#pragma once

#include <cstdint>
#include <random>
#include <string>

#include "absl/strings/str_format.h"

namespace reflexd::client {

// Bits from the system, which no seed repeats. Too slow to call for every step.
inline uint64_t RandomKey() {
  std::random_device source;
  return uint64_t{source()} << 32 | source();
}

inline std::string RandomRequestId() {
  return absl::StrFormat("%016x%016x", RandomKey(), RandomKey());
}

}  // namespace reflexd::client
