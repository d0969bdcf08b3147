#pragma once

// Rewrites that leave a program's results as they are, but for rounding.

#include "core/ops/program.h"

namespace reflexd {

// Drops the ops that no output, state or guard depends on.
void DropUnusedOps(ops::Program& program);

enum class Fusion {
  kRelu,  // Only ReLU, whose gradient needs nothing but its result.
  kAll,
};

// Moves what follows a Dense or a Convolution into it: a batch norm into its
// weights, a residual sum, and an activation.
void Fuse(ops::Program& program, Fusion fusion);

}  // namespace reflexd
