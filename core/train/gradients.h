#pragma once

#include <optional>
#include <vector>

#include "core/ops/program.h"

namespace reflexd::train {

// Where AppendBackward's ops take and leave gradients.
struct Backward {
  std::vector<ops::BufferId> seeds;  // For each output, an input: its gradient.
  // For each of `wanted`: a value if that is batched, and otherwise a total.
  std::vector<ops::BufferId> gradients;
  // These run against time: `current` at a step is `next` of the step after.
  std::vector<ops::Carry> carries;
};

// Appends the ops that take the outputs' gradients back to the buffers in
// `wanted`, through the states too. It emits none that lead elsewhere.
Backward AppendBackward(ops::Program& program,
                        const std::vector<ops::BufferId>& wanted);

}  // namespace reflexd::train
