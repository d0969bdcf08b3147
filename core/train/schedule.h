#pragma once

// Orders one step's ops for a window of many steps. Only what feeds back into
// itself through a state runs step by step. The rest, such as a cell's product
// with its input and every weight's gradient, takes all steps in one call.

#include <set>
#include <vector>

#include "core/ops/program.h"

namespace reflexd::train {

// Without ops it is a lone carry; without carries, a lone op; with both, a loop
// over the steps, which does its carries first.
struct Stage {
  std::vector<ops::Carry> carries;
  std::vector<const ops::Op*> ops;
  bool loop = false;
};

// `ops` are in running order for one step, and outlive the result.
std::vector<Stage> Schedule(absl::Span<const ops::Op> ops,
                            absl::Span<const ops::Carry> carries);

// The stages that `wanted` depends on. Each of `stages` is a lone op.
std::vector<Stage> StagesFor(std::set<ops::BufferId> wanted,
                             absl::Span<const Stage> stages);

// Gives each of the program's batched buffers an offset in one row's share of
// an arena, and returns its size. Those in `kept` share their room with none.
int64_t PlaceBuffers(ops::Program& program,
                     absl::Span<const Stage* const> stages,
                     const std::vector<ops::BufferId>& kept);

}  // namespace reflexd::train
