#pragma once

// Finds attention among a plan's primitives, whether a layer or a file's own
// operators spelled it, and tries cuDNN's fused kernel on it.

#include <array>
#include <vector>

#include "core/cuda/assembler.h"
#include "core/cuda/device.h"
#include "core/cuda/notices.h"
#include "core/ops/program.h"

namespace reflexd::cuda {

struct AttentionMatch {
  AttentionShape shape;
  std::array<ops::BufferId, 3> inputs = {};  // q, k and v.
  std::vector<size_t> ops;  // Those that it replaces. The last has its result.
};

// The attention that the fused kernel takes, and for which it agrees with the
// plain path on a sample. `notices` gets the reason for the rest.
absl::StatusOr<std::vector<AttentionMatch>> FusableAttention(
    const ops::Program& program, Device& device, Notices& notices);

// The notice for attention that runs as products and a softmax.
std::string UnfusedAttention(absl::string_view why);

}  // namespace reflexd::cuda
