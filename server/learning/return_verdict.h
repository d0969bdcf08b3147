#pragma once

// Whether a job's returns allow its policy to replace the one that is served.
// docs/learning-rules.md gives the rule.

#include <cstdint>
#include <string>

#include "server/learning/episode_history.h"
#include "server/rollouts/comparison.h"

namespace reflexd {

// The version that a job has to match.
struct ReturnsToMatch {
  uint64_t version = 0;
  // Whether the job's first episodes stand for it, as they do if the job began
  // with its weights or if it is untrained itself.
  bool is_start = false;
  Spread plain;  // The returns that it has had when it was served.
};

// Why the policy should be held, as a clause to follow "because", or empty.
std::string ReasonToHoldByReturns(const EpisodeHistory& episodes,
                                  const ReturnsToMatch& parent);

}  // namespace reflexd
