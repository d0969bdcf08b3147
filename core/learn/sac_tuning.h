#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/learn/sac_update.h"

namespace reflexd::learn::sac {

// SAC's settings with their defaults filled in, and its schedules.
struct Tuning {
  static Tuning For(const Settings& settings, int64_t critic_weights);

  // Updates count from 0, and `steps` are the transitions so far.
  double CriticRate(int64_t steps) const;
  bool UpdatesActor(int64_t update) const;
  // Polyak's τ. The targets move whenever it is the actor's turn.
  double TargetShare(int64_t update) const;
  ActorStep ActorStepAt(int64_t update, int64_t steps,
                        double target_entropy) const;

  int64_t total_steps = 0;
  double gamma = 0;
  int64_t horizon = 0;
  int64_t batch_size = 0;
  double updates_per_step = 0;
  int64_t steps_per_round = 0;
  int64_t first_steps = 0;  // Before the first round.
  double critic_rate = 0;
  double actor_rate = 0;
  double first_temperature = 0;
  double value_spread = 0;  // Of new critics' values, whatever the rewards.
  // A policy that has been trained waits this many updates for its critics.
  int64_t critic_warmup = 0;
  int64_t anchored_updates = 0;  // After those, over which its anchor fades.
};

// How many robots' episodes to follow at once, with a share of `bytes`.
int64_t EpisodesWithin(int64_t bytes, const ReplaySpec& spec,
                       int64_t state_size);
// Sets the spec's rows so that it fits beside `other_bytes`.
absl::Status FitRows(const Settings& settings, int64_t batch_size,
                     int64_t other_bytes, ReplaySpec& spec,
                     std::vector<std::string>& notices);

}  // namespace reflexd::learn::sac
