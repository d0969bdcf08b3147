#pragma once

#include "core/cuda/attention.h"
#include "core/cuda/program.h"

namespace reflexd::cuda {

// The four-byte words that a row of an input takes in mapped memory. A uint8
// port's values cross the bus as bytes.
inline int64_t StagedWords(const PlannedPort& input) {
  return input.uint8 ? (input.size + 3) / 4 : input.size;
}

// The same for all inputs.
inline int64_t StagedInputWords(const Plan& plan) {
  int64_t words = 0;
  for (const PlannedPort& input : plan.inputs) words += StagedWords(input);
  return words;
}

// A whole step, from fetching the rows to flagging them. Each of `fused` goes
// to cuDNN in one piece.
absl::StatusOr<Program> Lower(const Plan& plan, const Target& target,
                              absl::Span<const AttentionMatch> fused = {});

}  // namespace reflexd::cuda
