#pragma once

// Primitives as instructions. Making a program touches no device.

#include <cstdint>
#include <vector>

#include "core/cuda/kernel_args.h"
#include "core/plan/backend.h"

namespace reflexd::cuda {

// What a program is made for.
struct Target {
  // kFused calls no library. kSegment leaves products and windows to the
  // libraries, and large values to kSpread, which is the engine's only kernel.
  Kernel kernel = Kernel::kFused;
  Precision precision = Precision::kFp32;
  int threads = 0;  // In a block.
};

// A view of one of the plan's constants, and how the device is to hold it.
struct Constant {
  enum class Layout { kPlain, kInterleaved, kNarrow };

  absl::Span<const float> values;
  Layout layout = Layout::kPlain;
  int width = 1;  // Except for kPlain, the values are this many units' weights.
  int group = 1;  // Each unit's are padded with zeros to a multiple of this.
};

struct Program {
  Target target;
  std::vector<Instruction> instructions;
  std::vector<Constant> constants;
  int64_t values_size = 0;  // Floats of working memory for one row.
};

inline DataType TypeOf(Precision precision) {
  return precision == Precision::kBf16   ? DataType::kBfloat16
         : precision == Precision::kFp16 ? DataType::kHalf
                                         : DataType::kFloat;
}

}  // namespace reflexd::cuda
