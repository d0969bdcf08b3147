#pragma once

// What the host hands to the kernels. Free of library headers, so that device
// code can include it.

#include <cstdint>

#include "core/cuda/instruction.h"
#include "core/plan/slot.h"

namespace reflexd::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr int kMaxBlockThreads = 512;
// What a block may have on every device without asking for more.
inline constexpr int kMaxSharedBytes = 48 * 1024;
// A block takes a tile of at most this many rows through its instructions.
inline constexpr int kMaxTileRows = 32;

enum class Kernel {
  kFused,    // A whole step, with its values in shared memory.
  kSegment,  // A run of small instructions, with values in device memory.
  kSpread,   // One instruction, which is the launch's second argument.
  kUpdate,   // A WeightUpdate, which is its only argument.
};

// What a step knows of one row. The fused kernel keeps these at the start of
// its shared memory, before its values.
struct RowInfo {
  const float* from;
  float* to;
  float* copy;  // For the next state, in mapped host memory; or null.
  int flagged;
};

// All pointers are device addresses.
struct KernelArgs {
  const Instruction* instructions = nullptr;
  int instruction_count = 0;
  int tile_rows = 1;
  // A graph is launched with the arguments that it was captured with, so its
  // kernels read `*live_rows` instead, and skip the bucket's padding.
  int rows = 0;
  const int* live_rows = nullptr;
  // Set for a graph's first kernel, which fetches the count and the slots over
  // the bus and leaves them here and in `row_infos` for the others.
  int* live_rows_copy = nullptr;
  RowInfo* row_infos = nullptr;
  int capacity = 0;        // The rows that `ports` and `arena` have room for.
  float* arena = nullptr;  // The values, except for the fused kernel's.
  float* ports = nullptr;  // In mapped host memory, laid out like values.
  float* normalizers = nullptr;
  float* const* chunks = nullptr;  // The slab's.
  int state_size = 0;
  // In mapped host memory. The slots are null without state, and the flags in
  // all but a step's last kernel.
  const Slot* from = nullptr;
  const Slot* to = nullptr;
  const uint8_t* wants_state = nullptr;
  float* state_copies = nullptr;  // [capacity, state_size]
  uint8_t* finite = nullptr;
  // Set in a graph, whose kNoise needs another key at each launch.
  const uint64_t* noise_key = nullptr;
};

}  // namespace reflexd::cuda
