#pragma once

#include <string>

#include "core/graph/graph.h"

namespace reflexd {

// SHA-256, in hex, of what decides the meaning of a session's state: layers,
// wiring, weights and initial states. It leaves out names, metadata, and the
// values and statistics of Standardize layers, which may change under a live
// session. Stored state is bound to it, so its definition never changes: a
// layer that gains an option must leave it out of options() at its default.
std::string WeightsDigest(const Graph& graph);

}  // namespace reflexd
