#pragma once

// The largest automatic update that keeps a policy's actions near those of the
// statistics that a person chose.

#include "server/lifecycle/catalog.h"

namespace reflexd {

// In units of the actions' spread, as ActionShift.relative.
inline constexpr double kMaxAutomaticShift = 0.1;
inline constexpr double kMaxTotalAutomaticShift = 0.25;

struct BoundedUpdate {
  Graph graph;
  api::ActionShift shift;        // From the revision in force.
  api::ActionShift total_shift;  // From the chosen statistics.
};

// Moves node `node` of the revision in force as far toward `target` as the
// bounds allow, but for the features that are `unreliable`. `chosen` has the
// statistics that a person chose. FAILED_PRECONDITION says why it cannot move.
// Slow.
absl::StatusOr<BoundedUpdate> BoundUpdate(const KeptVersion& kept, size_t node,
                                          const Graph& chosen,
                                          const Statistics& target,
                                          const std::vector<bool>& unreliable);

}  // namespace reflexd
