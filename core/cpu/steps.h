#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "core/base/aligned_buffer.h"
#include "core/cpu/context.h"
#include "core/plan/plan.h"

namespace reflexd::cpu {

// The memory of a block of rows on its way through the steps.
struct Frame {
  const Context& context;
  int64_t rows;
  const float* const* inputs;  // For each port, these rows.
  const float* normalizers;
  float* arena;
  float* scratch;            // Steps::scratch_per_row floats a row.
  ops::Argument* arguments;  // Room for Steps::most_arguments.

  // Of a batched buffer.
  const float* Read(const ops::Buffer& buffer) const {
    return buffer.kind == ops::Buffer::Kind::kValue ? Write(buffer)
                                                    : inputs[buffer.offset];
  }
  float* Write(const ops::Buffer& buffer) const {
    return arena + buffer.offset * rows;
  }
};

// A plan's ops, bound to their kernels and packed weights. It refers to the
// plan, which must outlive it.
struct Steps {
  static absl::StatusOr<Steps> Bind(const Plan& plan, const Kernels& kernels,
                                    Storage storage);

  std::vector<std::function<void(const Frame&)>> in_order;  // For each op.
  std::vector<ops::Stretch> stretches;
  std::vector<AlignedBuffer> weights;
  int64_t bytes = 0;  // Of packed weights.
  int64_t scratch_per_row = 0;
  size_t most_arguments = 0;
};

}  // namespace reflexd::cpu
