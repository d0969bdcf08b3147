#include "core/learn/sac_tuning.h"

#include <algorithm>
#include <cmath>

namespace reflexd::learn::sac {
namespace {

constexpr double kGamma = 0.99;
constexpr int64_t kHorizon = 3;
constexpr double kLearningRate = 1e-3;
constexpr double kUntrainedActorShare = 1;  // Of the learning rate.
constexpr double kTrainedActorShare = 0.1;
constexpr double kResidualActorShare = 0.3;
constexpr double kLastRateShare = 0.1;
constexpr double kTemperatureRate = 3e-3;
constexpr double kFirstTemperature = 0.01;
constexpr double kTrainedTemperature = 0.001;
constexpr double kTargetShare = 0.02;
constexpr double kValueSpread = 4;
constexpr int64_t kActorPeriod = 2;
constexpr double kFirstAnchor = 5;
constexpr double kAnchoredWarmups = 4;

// Critics with more weights are updated half as often, unless steps are dear.
constexpr int64_t kSmallCritics = 100'000;
// A longer job makes its batches larger in place of making more updates.
constexpr double kMostUpdates = 1e6;

// The rates fall over the second half of the job, so that it ends settled.
double RateShare(int64_t steps, int64_t total_steps) {
  const double left =
      1 - static_cast<double>(steps) / static_cast<double>(total_steps);
  return std::lerp(kLastRateShare, 1.0, std::clamp(2 * left, 0.0, 1.0));
}

}  // namespace

Tuning Tuning::For(const Settings& settings, int64_t critic_weights) {
  const bool residual = !settings.residual.empty();
  const bool trained = residual || !settings.untrained;
  const auto total = static_cast<double>(settings.total_steps);
  const double usual_updates =
      residual || critic_weights < kSmallCritics ? 1 : 0.5;
  const double updates = settings.updates_per_step.value_or(
      std::min(usual_updates, kMostUpdates / total));
  const auto whole = [](double x, double least, double most) {
    return std::llround(std::clamp(x, least, most));
  };
  const double rate = settings.learning_rate.value_or(kLearningRate);
  return {
      .total_steps = settings.total_steps,
      .gamma = settings.gamma.value_or(kGamma),
      .horizon = kHorizon,
      .batch_size =
          settings.batch_size.value_or(whole(64 / updates, 128, 2048)),
      .updates_per_step = updates,
      .steps_per_round = settings.steps_per_round.value_or(
          whole(std::max(total / 2000, 32 / updates), 64, 65536)),
      .first_steps = whole(total / 40, std::min(total / 2, 256.0), 5000),
      .critic_rate = rate,
      .actor_rate = rate * (residual  ? kResidualActorShare
                            : trained ? kTrainedActorShare
                                      : kUntrainedActorShare),
      .target_share = kTargetShare,
      .first_temperature = trained ? kTrainedTemperature : kFirstTemperature,
      .value_spread = kValueSpread,
      .critic_warmup = trained ? whole(total * updates / 10, 1, 5000) : 0};
}

double Tuning::CriticRate(int64_t steps) const {
  return critic_rate * RateShare(steps, total_steps);
}

bool Tuning::UpdatesActor(int64_t update) const {
  return (update + 1) % kActorPeriod == 0;
}

ActorStep Tuning::ActorStepAt(int64_t update, int64_t steps,
                              double target_entropy) const {
  ActorStep step{.learning_rate = actor_rate * RateShare(steps, total_steps),
                 .temperature_rate = kTemperatureRate,
                 .target_entropy = target_entropy};
  if (critic_warmup == 0) return step;
  const double warmups = static_cast<double>(update - critic_warmup) /
                         static_cast<double>(critic_warmup);
  step.anchor = kFirstAnchor * std::max(1 - warmups / kAnchoredWarmups, 0.0);
  return step;
}

}  // namespace reflexd::learn::sac
