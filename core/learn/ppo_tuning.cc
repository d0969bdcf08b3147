#include "core/learn/ppo_tuning.h"

#include <algorithm>

#include "core/learn/ppo_graphs.h"

namespace reflexd::learn {
namespace {

// A job should have about this many rounds, as far as their size allows.
constexpr int64_t kRounds = 128;
// Long episodes make rounds larger, but leave a job at least this many.
constexpr int64_t kFewestRounds = 48;
// A round should be as long as this many episodes.
constexpr double kEpisodes = 4;
constexpr int64_t kMostRoundForEpisodes = 4096;
// The steps of each robot in a round.
constexpr int64_t kLeastHorizon = 4;
constexpr int64_t kMostHorizon = 32;
constexpr int64_t kMostRobots = 4096;

}  // namespace

PpoTuning PpoTuning::Of(const Settings& settings, const Graph& policy) {
  PpoTuning t{.total_steps = settings.total_steps};
  t.gamma = settings.gamma.value_or(t.gamma);
  t.gae_lambda = settings.gae_lambda.value_or(t.gae_lambda);
  t.clip_range = settings.clip_range.value_or(t.clip_range);
  t.entropy_weight = settings.entropy_weight.value_or(t.entropy_weight);
  t.epochs = settings.epochs.value_or(t.epochs);
  if (settings.learning_rate) {
    t.most_rate = t.first_rate_if_trained = t.critic_rate =
        *settings.learning_rate;
  }

  const int64_t even = settings.total_steps / kRounds;
  t.least_round = std::max(std::clamp<int64_t>(even, 1024, 2048),
                           std::min<int64_t>(even / 8, 8192));
  t.least_round =
      std::min(t.least_round, std::max<int64_t>(settings.total_steps / 16, 16));
  t.least_round = std::max(t.least_round, settings.batch_size.value_or(1));
  t.most_round =
      std::max(t.least_round, std::clamp(even, kLeastHorizon * kMostRobots,
                                         kMostHorizon * kMostRobots));
  if (settings.steps_per_round)
    t.least_round = t.most_round = *settings.steps_per_round;
  t.least_round_if_trained =
      std::clamp(std::min<int64_t>(settings.total_steps / 16, 2048),
                 t.least_round, t.most_round);

  t.window = LearnsThroughTime(policy) ? 16 : 1;
  t.least_batch = settings.batch_size.value_or(t.window > 1 ? 128 : 64);
  t.most_batch = settings.batch_size.value_or(4096);
  t.warm_up_rounds = std::clamp<int64_t>(
      settings.total_steps / (8 * t.least_round_if_trained), 1, 4);
  return t;
}

int64_t PpoTuning::RoundFor(int64_t robots) const {
  return std::clamp(std::clamp(total_steps / kRounds, kLeastHorizon * robots,
                               kMostHorizon * robots),
                    least_round, most_round);
}

// A round that sees only one part of the episodes spoils the policy for others.
int64_t PpoTuning::RoundFor(int64_t robots, double episode_steps) const {
  const int64_t most = std::min(
      {kMostRoundForEpisodes, total_steps / kFewestRounds, most_round});
  return std::max(RoundFor(robots),
                  static_cast<int64_t>(std::min(kEpisodes * episode_steps,
                                                static_cast<double>(most))));
}

int64_t PpoTuning::BatchFor(int64_t round) const {
  // Kernels are fastest on whole tiles of rows.
  return std::clamp(round / batches / 32 * 32, least_batch, most_batch);
}

}  // namespace reflexd::learn
