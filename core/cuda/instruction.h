#pragma once

// One operation, as the kernels and the library calls see it. Free of library
// headers, so that device code can include it.

#include <cstdint>

#include "core/ops/function.h"
#include "core/ops/window.h"

namespace reflexd::cuda {

// Kernels index with int, so no operand has more floats than this in all rows.
inline constexpr int64_t kMaxOperandSize = int64_t{1} << 30;

// Those named after a primitive have its operands, in its order.
enum class Code {
  kInput,        // out[0] = the port at `external`
  kInputBytes,   // The same from bytes, four to each of `items` words.
  kGather,       // out[0] = the state at `external`
  kOutput,       // The port at `external` = in[0]; flags non-finite values.
  kScatter,      // The state at `external` = in[0]; flags non-finite values.
  kCheck,        // Flags values of in[0] that are NaN or beyond +-`scalar`.
  kReadStates,   // KernelArgs::state_copies = the slots `from`
  kWriteStates,  // The slots `to` = KernelArgs::state_copies

  kRepeat,  // Ends a turn: the `lines` instructions before it run `count`
            // times.

  kFill,  // out[0] = `scalar`
  kMove,  // One piece of a Rearrange.
  kMap,
  kFinish,  // out[0] = f(in[0] + the bias in[2] + the residual in[3])
  kLookup,  // The table is [lines, depth, width], and there are `count` ids.
  kCollect,
  kGates,       // `width` is the hidden size.
  kToBfloat16,  // Lines of `depth` floats become `width` 16-bit numbers,
  kToHalf,      // padded with zeros.
  kFromBfloat16,

  kDense,   // With its weights by InterleavedAt.
  kMatMul,  // `count` times [lines, depth] by [depth, width]; see `product`.
  // in[0] is [lines, depth, width], and the result [lines, count, width]: one
  // for every `chunk` along the depth.
  kSum,      // Divided by `scalar`.
  kExtreme,  // The largest after multiplying by `scalar`, in out[0], and its
             // index in out[1]. in[1], if there is one, has in[0]'s indices.
  kSoftmax,
  kLayerNorm,  // `scalar` is epsilon.

  kConvolution,  // in[2] is the bias and in[3] the residual, or neither.
  kPool,
  kMendPool,  // Computes again each maximum that is not above -FLT_MAX.

  kAttention,  // Of `count` heads in bf16: [lines, width] on [depth, width].

  // For training only.
  kNoise,  // `scalar` is the rate.
  kLookupGradient,
  kGatesGradient,
  kConvolutionInputGradient,
  kConvolutionWeightGradient,
  kPoolGradient,
};

// What runs an instruction.
enum class Site {
  kTile,     // Each block for its own rows, along with its neighbours.
  kGrid,     // A launch of its own, with every row spread over all blocks.
  kLibrary,  // cuBLASLt or cuDNN.
};

enum class Home {
  kNone,
  // Row r starts at float `offset * capacity + r * stride` of the working
  // memory. Until the program is scheduled, `offset` only numbers the value.
  kValue,
  kNormalizers,  // At `offset`.
  kConstant,     // Program::constants[offset]. Uploading makes it kMemory.
  kMemory,       // At `address`.
};

struct Operand {
  REFLEXD_HOST_DEVICE constexpr bool given() const {
    return home != Home::kNone;
  }

  Home home = Home::kNone;
  int stride = 0;  // The floats in one row, or 0 if all rows share it.
  int offset = 0;
  float* address = nullptr;
};

// A block of elements, and where each lies in up to three operands.
struct Walk {
  static constexpr int kMaxRank = 12;

  int rank = 0;
  int starts[3] = {};
  struct Axis {
    int extent = 1;
    int strides[3] = {};
  } axes[kMaxRank];
};

struct Windows {
  enum class Pooling { kMax, kAverage, kAverageWithPadding };

  ops::Window height;
  ops::Window width;
  int channels = 1;
  int filters = 1;
  int groups = 1;
  bool interleaved = false;  // Whether the weights are by InterleavedAt.
  Pooling pooling = Pooling::kMax;
};

enum class DataType { kFloat, kBfloat16, kHalf };

// A library's kMatMul may also add the bias in[2], and then apply ReLU as `f`.
struct Product {
  bool transpose_a = false;
  bool transpose_b = false;
  DataType type = DataType::kFloat;  // Of both factors.
};

enum class CellKind { kGru, kFastGru, kLstm };

struct Instruction {
  Code code = Code::kMap;
  Site site = Site::kTile;
  bool barrier = false;  // Whether it needs what other threads just wrote.
  // Whether it adds to out[0] instead of writing it. If all rows share that,
  // `items` counts for all of them together.
  bool accumulates = false;
  int items = 0;  // The pieces of work in one row; mostly one for each result.
  int split = 1;  // How many threads share an item; a power of two.
  int count = 1;
  int lines = 1;
  int depth = 1;
  int width = 1;
  Nonlinearity f;
  float scalar = 0;
  int64_t external = 0;
  Operand out[3];
  Operand in[5];

  // Each of the rest is for a few codes only.
  Walk walk;
  Windows windows;
  Product product;
  CellKind cell = CellKind::kGru;
  int chunk = 1;
  bool empty_is_zero = false;
  bool wrap = false;
  int padding_id = -1;
  uint64_t key = 0;
  uint64_t stream = 0;
};

// Where kDense finds the weight from input `k` to output `unit`: neighbouring
// threads read neighbouring floats.
constexpr int64_t InterleavedAt(int64_t unit, int64_t k, int64_t width,
                                int64_t split) {
  return (k / split * width + unit) * split + k % split;
}

}  // namespace reflexd::cuda
