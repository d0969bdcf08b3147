#include "core/learn/sac_tuning.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "core/base/text.h"

namespace reflexd::learn::sac {
namespace {

constexpr double kGamma = 0.99;
constexpr int64_t kHorizon = 3;
constexpr double kLearningRate = 1e-3;
constexpr double kTrainedActorShare = 0.1;  // Of the learning rate.
constexpr double kResidualActorShare = 0.3;
constexpr double kLastRateShare = 0.1;
constexpr double kTemperatureRate = 4e-3;
constexpr double kFirstTemperature = 0.01;
constexpr double kTrainedTemperature = 0.001;
constexpr double kTargetShare = 0.01;
// A policy that stands still can be judged sooner.
constexpr double kWarmupTargetShare = 0.1;
// Larger values stand out more from Adam's jitter, but take longer to reach.
constexpr double kValueSpread = 4;
constexpr double kTrainedValueSpread = 1;
constexpr int64_t kActorPeriod = 2;
constexpr double kFirstAnchor = 5;
constexpr int64_t kAnchoredUpdates = 12'000;

// Critics with more weights are updated half as often, unless steps are dear.
constexpr int64_t kSmallCritics = 100'000;
// A longer job makes its batches larger in place of making more updates.
constexpr double kMostUpdates = 1e6;

constexpr int64_t kUsualBufferRows = 1'000'000;
constexpr int64_t kMostShownRows = 250'000;
constexpr int64_t kMostEpisodes = 65536;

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
  const int64_t warmup = trained ? whole(total * updates / 5, 1, 3000) : 0;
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
                                      : 1),
      .first_temperature = trained ? kTrainedTemperature : kFirstTemperature,
      .value_spread = trained ? kTrainedValueSpread : kValueSpread,
      .critic_warmup = warmup,
      // A residual has its own bound, so a short job may let go of it sooner.
      // What was shown may be poor, so an untrained policy ends its job free.
      .anchored_updates =
          residual  ? 4 * warmup
          : trained ? kAnchoredUpdates
                    : whole(total * updates / 2, 1, kAnchoredUpdates)};
}

double Tuning::CriticRate(int64_t steps) const {
  return critic_rate * RateShare(steps, total_steps);
}

bool Tuning::UpdatesActor(int64_t update) const {
  return (update + 1) % kActorPeriod == 0;
}

double Tuning::TargetShare(int64_t update) const {
  if (update < critic_warmup) return kWarmupTargetShare;
  return updates_per_step < 1 ? 2 * kTargetShare : kTargetShare;
}

ActorStep Tuning::ActorStepAt(int64_t update, int64_t steps,
                              double target_entropy) const {
  ActorStep step{.learning_rate = actor_rate * RateShare(steps, total_steps),
                 .temperature_rate = kTemperatureRate,
                 .target_entropy = target_entropy};
  // An untrained policy has nothing of its own that is worth keeping to.
  step.anchors_only_shown_rows = critic_warmup == 0;
  const double done = static_cast<double>(update - critic_warmup) /
                      static_cast<double>(anchored_updates);
  step.anchor = kFirstAnchor * std::max(1 - done, 0.0);
  return step;
}

int64_t EpisodesWithin(int64_t bytes, const ReplaySpec& spec,
                       int64_t state_size) {
  const int64_t each =
      spec.EpisodeBytes() + int64_t{sizeof(float)} * state_size;
  return std::clamp(bytes / 8 / each, int64_t{16}, kMostEpisodes);
}

absl::Status FitRows(const Settings& settings, int64_t batch_size,
                     int64_t other_bytes, ReplaySpec& spec,
                     std::vector<std::string>& notices) {
  const int64_t fitting =
      (settings.max_bytes - other_bytes - spec.Bytes()) / spec.RowBytes();
  const int64_t wanted = std::min(
      settings.buffer_steps.value_or(kUsualBufferRows), settings.total_steps);
  spec.own_rows =
      settings.buffer_steps ? wanted : std::min(wanted, fitting * 3 / 4);
  spec.shown_rows = std::min(fitting - spec.own_rows, kMostShownRows);
  const int64_t fewest = std::min(wanted, 4 * batch_size);
  if (spec.own_rows < fewest ||
      spec.shown_rows < std::min(batch_size, kMostShownRows)) {
    spec.own_rows = std::max(spec.own_rows, fewest);
    spec.shown_rows = spec.own_rows / 3 + batch_size;
    return absl::ResourceExhaustedError(absl::StrFormat(
        "SAC with a buffer of %d steps needs %s, and the limit is %s; lower "
        "--buffer-steps or --batch-size, or raise --max-training-bytes",
        spec.own_rows, FormatBytes(other_bytes + spec.Bytes()),
        FormatBytes(settings.max_bytes)));
  }
  if (spec.own_rows < wanted) {
    notices.push_back(absl::StrFormat(
        "The replay buffer keeps only the latest %d steps, since no more fit "
        "--max-training-bytes.",
        spec.own_rows));
  }
  return absl::OkStatus();
}

}  // namespace reflexd::learn::sac
