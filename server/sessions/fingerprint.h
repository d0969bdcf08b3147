#pragma once

#include <cstddef>
#include <cstdint>

namespace reflexd {

// XXH3's 128 bits: the same on every machine, and too many to collide by
// accident. It is no defence against forgery.
struct Fingerprint {
  uint64_t low = 0;
  uint64_t high = 0;

  static Fingerprint Of(const void* data, size_t bytes, uint64_t seed = 0);

  // Combines parts in any order. Give each kind of part its own seed.
  void operator+=(const Fingerprint& other) {
    low += other.low;
    high += other.high;
  }
  bool operator==(const Fingerprint&) const = default;
};

}  // namespace reflexd
