#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "core/plan/backend.h"

namespace reflexd {

// Whole sequences, each from the initial state. Buffers are time-major.
struct Sequences {
  int64_t steps = 1;
  int64_t rows = 0;
  absl::Span<const InputValues> inputs;  // For each port, [steps, rows, size].
  absl::Span<float* const> outputs;
  const Normalizers* normalizers = nullptr;
  // If set, called between batches. An error from it ends the run.
  std::function<absl::Status()> keep_going;
  // For a plan that draws. Each row's key at each step is SequenceStepKey's.
  uint64_t noise_key = 0;
  absl::Span<const uint64_t> step_keys;  // [steps, rows], if not those.
};

uint64_t SequenceStepKey(uint64_t noise_key, int64_t row, int64_t step);

// Borrows slots from the executable's slab for the call. A non-finite result
// is OUT_OF_RANGE.
absl::Status RunSequences(Executable& executable, Lane& lane,
                          const Sequences& sequences);

// The same, for a tensor [T, B, ...] for each input port in the graph's order.
// Returns such a tensor for each output port.
absl::StatusOr<std::vector<Tensor>> RunSequences(
    Executable& executable, absl::Span<const Tensor> inputs,
    uint64_t noise_key = 0);

}  // namespace reflexd
