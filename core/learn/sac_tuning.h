#pragma once

#include <cstdint>

#include "core/learn/sac_update.h"

namespace reflexd::learn::sac {

// SAC's settings with their defaults filled in, and its schedules.
struct Tuning {
  static Tuning For(const Settings& settings, int64_t critic_weights);

  // For update number `update`, from 0, after `steps` transitions.
  double CriticRate(int64_t steps) const;
  bool UpdatesActor(int64_t update) const;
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
  double target_share = 0;  // Polyak's τ, for each update of the actor.
  double first_temperature = 0;
  double value_spread = 0;  // Of new critics' values, whatever the rewards.
  // A policy that has been trained waits this many updates for its critics.
  int64_t critic_warmup = 0;
};

}  // namespace reflexd::learn::sac
