#pragma once

#include "core/cuda/attention.h"
#include "core/cuda/program.h"

namespace reflexd::cuda {

// A whole step, from fetching the rows to flagging them. Each of `fused` goes
// to cuDNN in one piece.
absl::StatusOr<Program> Lower(const Plan& plan, const Target& target,
                              absl::Span<const AttentionMatch> fused = {});

}  // namespace reflexd::cuda
