#pragma once

// Free of library headers, so that device code can include it.

#include <cstdint>

namespace reflexd {

// Names a row of a slab: the chunk in the high bits, the row in the low ones.
using Slot = uint32_t;

inline constexpr int kSlotRowBits = 24;
inline constexpr Slot kSlotRowMask = (Slot{1} << kSlotRowBits) - 1;
inline constexpr int kMaxSlabChunks = 1 << (32 - kSlotRowBits);

// Holds the initial state. Batches read it and never write it.
inline constexpr Slot kInitialSlot = 0;

}  // namespace reflexd
