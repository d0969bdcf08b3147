#pragma once

// What the encoder and the decoder of steps must agree on, beside
// reflex/stored/experience.proto.

#include <cstddef>
#include <cstdint>

namespace reflexd {

// A block has the second only if an input is held as files or as bytes.
inline constexpr uint32_t kPlainFormat = 1;
inline constexpr uint32_t kFormatWithFrames = 2;

// The first bytes of all values are stored together, then the second, and so
// on.
inline constexpr size_t kPlanes = sizeof(float);

enum EventFlag : uint32_t {
  kCloses = 1,
  kTerminated = 2,
  kTruncated = 4,
  kHasValues = 8,
};

}  // namespace reflexd
