#pragma once

// A plan as instructions for the kernels. Making one touches no device.

#include <cstdint>
#include <vector>

#include "core/cuda/kernel_args.h"
#include "core/plan/backend.h"

namespace reflexd::cuda {

struct Program {
  Kernel kernel = Kernel::kFused;
  Precision precision = Precision::kFp32;
  int threads = 0;  // In a block.
  std::vector<Instruction> instructions;
  // For each instruction, the host's copy of its `first` and `second`, which
  // stay null until these are uploaded. Views of the plan's parameters.
  struct Constants {
    absl::Span<const float> first;
    absl::Span<const float> second;
  };
  std::vector<Constants> constants;
  int64_t values_size = 0;  // Floats of working memory for one row.
};

// For kFused every product is a kDense, and for kSegment a kProduct.
absl::StatusOr<Program> Lower(const Plan& plan, Kernel kernel,
                              Precision precision, int threads);

inline bool IsNarrow(Precision precision) {
  return precision == Precision::kBf16 || precision == Precision::kFp16;
}

}  // namespace reflexd::cuda
