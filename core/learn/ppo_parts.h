#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/learn/ppo_actor.h"
#include "core/learn/ppo_critic.h"
#include "core/learn/ppo_policy.h"
#include "core/learn/ppo_tuning.h"

namespace reflexd::learn {

// A row is masked if its weights are more rounds old than this.
inline constexpr size_t kMostLag = 4;

// PPO's networks and the sizes of its buffers, fitted into its memory.
struct PpoParts {
  // It makes batches and rounds smaller if need be, unless `settings` sets
  // them.
  static absl::StatusOr<PpoParts> Create(Backend& backend, const Graph& policy,
                                         const Settings& settings,
                                         const PpoTuning& tuning);

  PpoTuning tuning;
  std::unique_ptr<PpoActor> actor;
  std::unique_ptr<PpoCritic> critic;
  bool keeps_critic = false;
  Rollout::Layout layout;  // For two Rollouts.
  int64_t bytes = 0;       // Of all of these, and of the older policies.
  std::vector<std::string> notices;
};

}  // namespace reflexd::learn
