#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/plan/input_values.h"

namespace reflexd {

// XXH3's 128 bits: the same on every machine, and too many to collide by
// accident. It is no defence against forgery.
struct Fingerprint {
  uint64_t low = 0;
  uint64_t high = 0;

  static Fingerprint Of(const void* data, size_t bytes, uint64_t seed = 0);
  // That of the values as floats, however they are held. Marks, logs of steps
  // and saved sessions do not say whether a robot sent bytes.
  static Fingerprint OfValues(InputValues values, uint64_t seed = 0);

  // Combines parts in any order. Give each kind of part its own seed.
  void operator+=(const Fingerprint& other) {
    low += other.low;
    high += other.high;
  }
  // Shortened to a session's mark, which is never 0.
  uint32_t mark() const { return std::max(static_cast<uint32_t>(low), 1U); }

  bool operator==(const Fingerprint&) const = default;
};

}  // namespace reflexd
