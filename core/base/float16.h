#pragma once

// The 16-bit floats as files and messages hold them.

#include <bit>
#include <cmath>
#include <cstdint>

namespace reflexd {

struct Half {
  explicit operator float() const {
    // Lined up with a float's fields, only the exponent's bias differs.
    float size = std::bit_cast<float>((bits & 0x7fffU) << 13) * 0x1p112F;
    if (size >= 0x1p16F) size = (bits & 0x3ffU) == 0 ? INFINITY : NAN;
    return (bits & 0x8000U) == 0 ? size : -size;
  }
  explicit operator double() const { return static_cast<float>(*this); }

  uint16_t bits;
};

struct Bfloat16 {
  explicit operator float() const {
    return std::bit_cast<float>(uint32_t{bits} << 16);
  }

  uint16_t bits;
};

}  // namespace reflexd
