#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

#include "absl/strings/string_view.h"

namespace reflexd {

// SplitMix64. Unlike <random>'s distributions it gives the same numbers on
// every platform, which a seed in a model file relies on.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}
  // An independent sequence for each `key` under one seed.
  Random(uint64_t seed, absl::string_view key) : state_(seed) {
    for (const char c : key) state_ = Next() ^ static_cast<uint8_t>(c);
  }

  uint64_t Next() {
    uint64_t z = state_ += 0x9e3779b97f4a7c15;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return z ^ (z >> 31);
  }

  // Uniform on [-bound, bound).
  float Uniform(float bound) {
    return (static_cast<float>(Next() >> 40) * 0x1p-23F - 1) * bound;
  }

  // From N(0, 1), by Box and Muller's method.
  float Normal() {
    const double radius =
        std::sqrt(-2 * std::log((1 - double{Uniform(1)}) / 2));
    return static_cast<float>(radius * std::cos(std::numbers::pi * Uniform(1)));
  }

  // Uniform on [0, count).
  int64_t Below(int64_t count) { return static_cast<int64_t>(Next() % count); }

 private:
  uint64_t state_;
};

}  // namespace reflexd
