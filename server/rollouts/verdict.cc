#include "server/rollouts/verdict.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace reflexd {
namespace {

struct Contender {
  uint64_t number;
  const VersionHistory& history;
};

Contender ContenderOf(const OutcomeHistory& history, uint64_t number) {
  static const auto* const kNothing = new VersionHistory();
  const auto found = history.versions.find(number);
  return {number, found == history.versions.end() ? *kNothing : found->second};
}

double LatencyQuantile(const StepTally& tally, double share) {
  const double rank = share * static_cast<double>(tally.steps);
  uint64_t steps = 0;
  size_t bucket = 0;
  for (; bucket + 1 < LatencyCounts::kBuckets; ++bucket) {
    steps += tally.latency.steps[bucket];
    if (static_cast<double>(steps) >= rank) break;
  }
  return LatencyCounts::MiddleSeconds(bucket);
}

api::Interval IntervalAround(double value, double margin) {
  api::Interval interval;
  interval.set_low(value - margin);
  interval.set_high(value + margin);
  return interval;
}

// Short episodes end first. So while most steps are in episodes that are still
// running, those that have ended are mostly the falls.
bool IsMostlyUnended(const Contender& version) {
  return version.history.tally.ended_steps < version.history.tally.reports / 2;
}

// Why no version can be named, or nothing if one can.
std::string ObjectionTo(const Comparison& comparison, const Contender& a,
                        const Contender& b) {
  switch (comparison.finding) {
    case Comparison::Finding::kTooFewRobots: {
      const Contender& fewer =
          a.history.returns.size() < b.history.returns.size() ? a : b;
      return absl::StrFormat(
          "each version needs reported episodes from %d robots, and version %d "
          "has them from %d",
          kMinComparedRobots, fewer.number, fewer.history.returns.size());
    }
    case Comparison::Finding::kTooFewEpisodes: {
      const Contender& fewer =
          a.history.lengths.count < b.history.lengths.count ? a : b;
      return absl::StrFormat(
          "each version needs %d episodes, and version %d has %d",
          kMinComparedEpisodes, fewer.number, fewer.history.lengths.count);
    }
    case Comparison::Finding::kWithinChance:
      return absl::StrFormat(
          "the difference of %.4g is within the %.4g that chance can give; "
          "more "
          "robots narrow that",
          std::abs(comparison.difference->value),
          *comparison.difference->margin);
    case Comparison::Finding::kNotConfirmed:
      return "the robots that ran both versions do not show the difference, so "
             "it may lie in the robots; try the version on others";
    case Comparison::Finding::kDifferent:
      break;
  }
  if (!IsMostlyUnended(a) && !IsMostlyUnended(b)) return "";
  return absl::StrFormat(
      "most of version %d's reported steps are in episodes that have not "
      "ended; "
      "wait for them, and report a time-out as truncated",
      IsMostlyUnended(a) ? a.number : b.number);
}

}  // namespace

api::VersionOutcomes Summarize(uint64_t version,
                               const VersionHistory& history) {
  api::VersionOutcomes outcomes;
  outcomes.set_version(version);
  outcomes.set_episodes(history.lengths.count);
  outcomes.set_robots(history.returns.size());
  outcomes.set_terminations(history.terminations);
  outcomes.set_steps(history.tally.steps);
  outcomes.set_guard_violations(history.tally.violations);
  if (history.tally.steps > 0) {
    outcomes.set_latency_p50_seconds(LatencyQuantile(history.tally, 0.5));
    outcomes.set_latency_p99_seconds(LatencyQuantile(history.tally, 0.99));
  }
  if (history.returns.empty()) return outcomes;
  outcomes.set_mean_length(history.lengths.mean);
  const Estimate mean = MeanReturn(history.returns);
  outcomes.set_mean_return(mean.value);
  if (mean.margin)
    *outcomes.mutable_return_interval() =
        IntervalAround(mean.value, *mean.margin);
  return outcomes;
}

api::CompareVersionsResponse Judge(const OutcomeHistory& history,
                                   uint64_t first, uint64_t second) {
  const Contender a = ContenderOf(history, first);
  const Contender b = ContenderOf(history, second);
  api::CompareVersionsResponse verdict;
  *verdict.add_versions() = Summarize(first, a.history);
  *verdict.add_versions() = Summarize(second, b.history);

  const Comparison comparison =
      CompareReturns(a.history.returns, b.history.returns);
  const std::optional<Estimate>& difference = comparison.difference;
  if (difference) verdict.set_difference(difference->value);
  if (difference && difference->margin) {
    *verdict.mutable_difference_interval() =
        IntervalAround(difference->value, *difference->margin);
  }
  const std::string objection = ObjectionTo(comparison, a, b);
  if (objection.empty()) {
    verdict.set_better(difference->value > 0 ? second : first);
    verdict.set_explanation(absl::StrFormat(
        "version %d is better, by a return of %.4g give or take %.4g",
        verdict.better(), std::abs(difference->value), *difference->margin));
  } else {
    verdict.set_explanation("no version is named: " + objection);
  }
  if (history.has_gaps) {
    absl::StrAppend(verdict.mutable_explanation(),
                    " (some outcomes are missing, because the store was full, "
                    "out of reach or damaged)");
  }
  return verdict;
}

}  // namespace reflexd
