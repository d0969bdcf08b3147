#pragma once

// What the host hands to the kernels. Free of library headers, so that device
// code can include it.

#include <cstdint>

#include "core/layers/activation_function.h"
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
  kSegment,  // What lies between two cuBLASLt products, in device memory.
};

enum class Code {
  kInput,        // out[0] = the port at `external`
  kGather,       // out[0] = the state at `external`
  kOutput,       // The port at `external` = in[0]; flags non-finite values.
  kScatter,      // The state at `external` = in[0]; flags non-finite values.
  kCheck,        // Flags values of in[0] that are NaN or beyond +-`limit`.
  kDense,        // out[0] = f(in[0] weights + bias), weights by InterleavedAt
  kProduct,      // The same by cuBLASLt. It ends a segment; no kernel runs it.
  kActivate,     // out[0] = f(in[0])
  kSoftmax,      // out[0] = the softmax of each line of in[0]
  kStandardize,  // By the normalizers at `external`.
  kBound,        // out[0] = in[0] clamped to [first, second]
  kSquash,       // out[0] = tanh of the first half of each line of in[0]
  kGruGates,     // in: x's product, h's product, h. f is the cell's tanh.
  kLstmGates,    // in: x's product, h's product, c. out: h, c.
  kToBfloat16,   // Lines of `depth` floats become `width` 16-bit numbers,
  kToHalf,       // padded with zeros.
};

// One operation on each row of a tile. A value is named by its offset: that of
// row r starts at float `offset * capacity + r * size`.
struct Instruction {
  static constexpr int kNone = -1;

  Code code = Code::kActivate;
  int barrier = 0;  // Nonzero when it reads what other threads just wrote.
  int in[3] = {kNone, kNone, kNone};
  int out[2] = {kNone, kNone};
  int lines = 1;  // In one row.
  int width = 0;  // The length of a line of the result.
  int depth = 0;  // The length of a line of the input, where that differs.
  int split = 1;  // kDense: how many threads share a sum; a power of two.
  Nonlinearity f;
  float limit = 0;
  int64_t external = 0;
  const float* first = nullptr;   // Weights, or lower bounds.
  const float* second = nullptr;  // Biases (null for none), or upper bounds.
};

// Where kDense finds the weight from input `k` to output `unit`: neighbouring
// threads read neighbouring floats.
constexpr int64_t InterleavedAt(int64_t unit, int64_t k, int64_t width,
                                int64_t split) {
  return (k / split * width + unit) * split + k % split;
}

// The start of a block's shared memory. The fused kernel's values follow it.
struct TileHeader {
  const float* from[kMaxTileRows];
  float* to[kMaxTileRows];
  int flagged[kMaxTileRows];
  int batch_rows;
};

// All pointers are device addresses.
struct KernelArgs {
  const Instruction* instructions = nullptr;
  int instruction_count = 0;
  int tile_rows = 1;
  // A graph is launched with the arguments that it was captured with, so the
  // segments that must skip a bucket's padding read `*live_rows` instead.
  int rows = 0;
  const int* live_rows = nullptr;
  int capacity = 0;        // The rows that `ports` and `arena` have room for.
  float* arena = nullptr;  // kSegment's values.
  float* ports = nullptr;  // In mapped host memory, laid out like values.
  const float* normalizers = nullptr;
  float* const* chunks = nullptr;  // The slab's.
  int state_size = 0;
  // In mapped host memory. Each is null where the launch has no use for it.
  const Slot* from = nullptr;
  const Slot* to = nullptr;
  uint8_t* finite = nullptr;
};

}  // namespace reflexd::cuda
