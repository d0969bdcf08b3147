#pragma once

// The 16-bit formats, rounded to nearest with ties to even.

#include <bit>
#include <cmath>
#include <cstdint>

namespace reflexd {

inline uint16_t RoundToBfloat16(float x) {
  if (std::isnan(x)) return 0x7fff;
  const auto bits = std::bit_cast<uint32_t>(x);
  return static_cast<uint16_t>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

inline uint16_t RoundToHalf(float x) {
  if (std::isnan(x)) return 0x7fff;
  const uint32_t sign = std::signbit(x) ? 0x8000 : 0;
  const float size = std::abs(x);
  if (size >= 65520) return static_cast<uint16_t>(sign | 0x7c00);
  if (size < 0x1p-14F) {  // Subnormal: a whole number of the smallest step.
    return static_cast<uint16_t>(sign | std::lrint(size * 0x1p24F));
  }
  const uint32_t bits = std::bit_cast<uint32_t>(size) - ((127 - 15) << 23);
  return static_cast<uint16_t>(sign |
                               (bits + 0xfff + ((bits >> 13) & 1)) >> 13);
}

}  // namespace reflexd
