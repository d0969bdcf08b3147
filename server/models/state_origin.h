#pragma once

// Which version a state that comes from outside belongs to.

#include <cstdint>

#include "server/models/model.h"

namespace reflexd {

// A short hash of the values of a graph's Standardize layers, and never 0.
// Stored state is bound to it, so its definition never changes.
uint32_t StatisticsId(const Graph& graph);

// What made a state, as a token or a saved session records it.
struct StateOrigin {
  absl::string_view digest;  // Of the weights, or the start of that.
  uint64_t version = 0;      // Other servers may number otherwise.
  // StatisticsIds: the version's at upload, and the last step's. 0 if unknown.
  uint32_t uploaded_statistics = 0;
  uint32_t statistics = 0;
};

// The version that can go on from such a state, or null. It has the weights,
// and it either has those statistics or is the same version at another
// revision. Of several, that is `preferred`, or else one that is not revoked.
// A learning version goes on from any state that its job's weights made.
const VersionPtr* FindVersion(const ModelSnapshot& snapshot,
                              const StateOrigin& origin, uint64_t preferred);

}  // namespace reflexd
