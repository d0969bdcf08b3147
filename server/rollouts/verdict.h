#pragma once

// What the API says of versions' histories.

#include "server/rollouts/outcome_stream.h"

namespace reflexd {

api::VersionOutcomes Summarize(uint64_t version, const VersionHistory& history);

// Sums up both versions, and names the better one if the evidence does.
api::CompareVersionsResponse Judge(const OutcomeHistory& history,
                                   uint64_t first, uint64_t second);

}  // namespace reflexd
