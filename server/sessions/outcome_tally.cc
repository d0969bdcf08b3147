#include "server/sessions/outcome_tally.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

namespace reflexd {
namespace {

constexpr size_t kMaxWaitingEpisodes = size_t{1} << 20;
constexpr std::chrono::seconds kLongestTallyHold(10);

// A latency's bucket is a tiny float: an exponent, and three bits after the
// leading one.
constexpr std::chrono::nanoseconds kLatencyUnit(16);
constexpr size_t kBucketsPerOctave = 8;

uint64_t HashText(absl::string_view text, uint64_t seed) {
  return Fingerprint::Of(text.data(), text.size(), seed).low;
}

EndedEpisode EpisodeEndedBy(const Outcome& outcome) {
  const Episode& episode = *outcome.episode;
  const uint64_t robot = HashText(outcome.session, HashText(outcome.owner, 0));
  const std::array<uint64_t, 4> facts = {
      outcome.step, outcome.mark, outcome.version,
      std::bit_cast<uint64_t>(episode.total_reward)};
  return {.version = outcome.version,
          .robot = robot,
          .report = Fingerprint::Of(facts.data(), sizeof(facts), robot).low,
          .total_reward = episode.total_reward,
          .steps = episode.steps,
          .terminated = outcome.terminated,
          .may_be_copy = outcome.may_be_copy};
}

}  // namespace

size_t LatencyCounts::BucketOf(Duration latency) {
  const auto units = static_cast<uint64_t>(
      std::max<int64_t>(latency / kLatencyUnit, kBucketsPerOctave));
  const size_t octave =
      std::bit_width(units) - std::bit_width(kBucketsPerOctave);
  return std::min(kBuckets - 1, octave * kBucketsPerOctave + (units >> octave) -
                                    kBucketsPerOctave);
}

double LatencyCounts::MiddleSeconds(size_t bucket) {
  const auto mantissa =
      static_cast<double>(kBucketsPerOctave + bucket % kBucketsPerOctave);
  return std::ldexp((mantissa + 0.5) * Seconds(kLatencyUnit),
                    static_cast<int>(bucket / kBucketsPerOctave));
}

void OutcomeTally::Configure(const ModelSnapshot& snapshot) {
  const auto is_removed = [&snapshot](const auto& entry) {
    return !snapshot.versions.contains(entry.first);
  };
  const MutexLock lock(mutex_);
  const bool new_canary = snapshot.canary_serial != period_.canary_serial;
  if (new_canary || std::ranges::any_of(period_.versions, is_removed))
    EndPeriod();
  std::erase_if(period_.versions, is_removed);
  std::erase_if(totals_, is_removed);
  if (new_canary) canary_violations_ = 0;
  period_.canary_serial = snapshot.canary_serial;
  canary_ = snapshot.canary == nullptr ? 0 : snapshot.canary->number();
}

void OutcomeTally::Observe(const StepJob& job) {
  if (job.request.explore) return;
  const size_t bucket =
      LatencyCounts::BucketOf(clock_.Now() - job.result.arrived);
  for (const VersionPtr& version : job.result.versions) {
    uint64_t steps = 0;
    for (const RowResult& row : job.result.rows)
      steps += row.version == version.get() && row.runs() ? 1 : 0;
    if (steps == 0) continue;
    const MutexLock lock(mutex_);
    StepTally& tally = period_.versions[version->number()];
    tally.steps += steps;
    tally.latency.steps[bucket] += steps;
  }
}

void OutcomeTally::ObserveViolations(const StepJob& job) {
  if (job.request.explore) return;
  const MutexLock lock(mutex_);
  for (const RowResult& row : job.result.rows) {
    const bool clamped = row.clamped != 0 && !job.refused() && row.runs();
    if (row.refused_by == 0 && !clamped) continue;
    ++period_.versions[row.version->number()].violations;
    if (row.version->number() == canary_) ++canary_violations_;
    due_ = TimePoint::min();
  }
}

void OutcomeTally::ObserveOutcomes(absl::Span<const Outcome> outcomes) {
  const MutexLock lock(mutex_);
  for (const Outcome& outcome : outcomes) {
    if (outcome.explored) continue;
    StepTally& tally = period_.versions[outcome.version];
    ++tally.reports;
    if (!outcome.episode) continue;
    tally.ended_steps += outcome.episode->steps;
    due_ = TimePoint::min();
    if (!outcome.episode->mixed) AddEpisode(outcome);
  }
}

void OutcomeTally::AddEpisode(const Outcome& outcome) {
  const EndedEpisode episode = EpisodeEndedBy(outcome);
  // A close that is sent again finds no session that remembers its report.
  uint64_t& recent = recent_[episode.report % recent_.size()];
  if (std::exchange(recent, episode.report) == episode.report &&
      episode.may_be_copy)
    return;

  Totals& totals = totals_[episode.version];
  ++(episode.terminated ? totals.terminated : totals.truncated);
  totals.steps += static_cast<double>(episode.steps);
  totals.positive_return += std::max(0.0, episode.total_reward);
  totals.negative_return += std::max(0.0, -episode.total_reward);
  if (period_.episodes.size() < kMaxWaitingEpisodes) {
    period_.episodes.push_back(episode);
  } else {
    ++dropped_;
  }
}

void OutcomeTally::EndPeriod() {
  OutcomePeriod ended{.canary_serial = period_.canary_serial};
  ended.episodes.swap(period_.episodes);
  for (auto& [version, tally] : period_.versions) {
    if (tally.steps + tally.violations + tally.reports > 0)
      ended.versions[version] = std::exchange(tally, {});
  }
  if (!ended.versions.empty()) ended_periods_.push_back(std::move(ended));
}

std::vector<OutcomePeriod> OutcomeTally::Take() {
  const TimePoint now = clock_.Now();
  const MutexLock lock(mutex_);
  if (now >= due_) {
    EndPeriod();
    due_ = now + kLongestTallyHold;
  }
  return std::exchange(ended_periods_, {});
}

int64_t OutcomeTally::TakeDropped() {
  const MutexLock lock(mutex_);
  return std::exchange(dropped_, 0);
}

void OutcomeTally::Hurry() {
  const MutexLock lock(mutex_);
  due_ = TimePoint::min();
}

bool OutcomeTally::IsFilling() const {
  const MutexLock lock(mutex_);
  return period_.episodes.size() > kMaxWaitingEpisodes / 16;
}

uint64_t OutcomeTally::CanaryViolations(uint64_t serial) const {
  const MutexLock lock(mutex_);
  return serial == period_.canary_serial ? canary_violations_ : 0;
}

void OutcomeTally::Collect(const ModelSnapshot& snapshot,
                           MetricSink& sink) const {
  std::map<uint64_t, Totals> all;
  {
    const MutexLock lock(mutex_);
    all = totals_;
  }
  for (const auto& [number, version] : snapshot.versions) {
    const Totals& totals = all[number];
    MetricSink::Labels labels = {{"model", snapshot.name},
                                 {"version", std::to_string(number)}};
    sink.AddSum("reflexd_episode_steps_total",
                "The lengths of the version's episodes.", labels, totals.steps);
    sink.AddSum("reflexd_episode_positive_return_total",
                "The sum of its episodes' returns that were above zero.",
                labels, totals.positive_return);
    sink.AddSum("reflexd_episode_negative_return_total",
                "The sum of those below zero, without the sign.", labels,
                totals.negative_return);
    labels.emplace_back("end", "");
    for (const auto& [end, count] : {std::pair{"terminated", totals.terminated},
                                     {"truncated", totals.truncated}}) {
      labels.back().second = end;
      sink.AddCounter("reflexd_episodes_total",
                      "Episodes that the version ran to their reported end.",
                      labels, count);
    }
  }
}

}  // namespace reflexd
