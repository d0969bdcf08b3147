#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "core/learn/algorithm.h"

namespace reflexd::learn {

// All of PPO's hyperparameters. docs/ppo-and-sac.md explains their defaults.
struct PpoTuning {
  // The defaults, with what `settings` sets in their place.
  static PpoTuning Of(const Settings& settings, const Graph& policy);

  // The transitions of a round, for that many robots.
  int64_t RoundFor(int64_t robots) const;
  // The same, raised to hold a few episodes of that many steps.
  int64_t RoundFor(int64_t robots, double episode_steps) const;
  int64_t BatchFor(int64_t round) const;

  int64_t total_steps = 0;
  double gamma = 0.99;
  double gae_lambda = 0.95;
  double clip_range = 0.2;
  double entropy_weight = 0;
  double clip_norm = 0.5;
  double adam_epsilon = 1e-5;

  int64_t least_round = 0;
  int64_t least_round_if_trained = 0;  // Larger, as it has more to lose.
  int64_t most_round = 0;
  int64_t least_batch = 0;
  int64_t most_batch = 0;
  int64_t batches = 16;  // In an epoch, if their size allows.
  int64_t window = 1;    // The most steps that a gradient goes back.
  int64_t epochs = 8;

  // The policy's rate adapts so that a round moves it about this far, in
  // Kullback and Leibler's divergence.
  double target_divergence = 0.02;
  double most_rate = 1e-3;
  double first_rate_if_trained = 5e-5;
  double critic_rate = 1e-3;
  // The rates and the target fall in a line to this share, at the last step.
  double last_share = 0.02;

  // The rounds in which a trained policy waits for its critic.
  int64_t warm_up_rounds = 0;
};

// NewPpo, with any hyperparameters.
absl::StatusOr<std::unique_ptr<Algorithm>> NewTunedPpo(Backend& backend,
                                                       const Start& start,
                                                       const Settings& settings,
                                                       PpoTuning tuning);

}  // namespace reflexd::learn
