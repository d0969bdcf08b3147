#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "core/cpu/aligned_buffer.h"
#include "core/cpu/kernels.h"
#include "core/plan/plan.h"

namespace reflexd::cpu {

// The memory of a block of rows on its way through the ops.
struct Frame {
  int64_t rows;
  int64_t first_row;           // Of the batch.
  const float* const* inputs;  // The whole batch's.
  const float* normalizers;
  float* arena;
  float* scratch;  // kCellScratch floats a row.

  // [rows, operand.size]
  const float* Read(const Operand& operand) const {
    return operand.port == Operand::kArena
               ? Write(operand)
               : inputs[operand.port] + first_row * operand.size;
  }
  float* Write(const Operand& operand) const {
    return arena + operand.offset * rows;
  }
};

// A plan's ops, bound to their kernels and packed weights. It refers to the
// plan, which must outlive it.
struct Program {
  std::vector<std::function<void(const Frame&)>> steps;
  std::vector<AlignedBuffer> weights;
};

absl::StatusOr<Program> BindOps(const Plan& plan, const Kernels& kernels);

}  // namespace reflexd::cpu
