#include "server/rollouts/verdict.h"

#include <cmath>
#include <utility>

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

bool SkipsMostReports(const Contender& version) {
  return version.history.tally.reports < version.history.tally.ended_steps / 2;
}

// Short episodes end first. So while most steps are in episodes that are still
// running, those that have ended are mostly the falls.
bool IsMostlyUnended(const Contender& version, bool reports_are_sparse) {
  const VersionHistory& history = version.history;
  const StepTally& tally = history.tally;
  // Robots that report only the end show a running episode only by its steps.
  // Those may also be of robots that never report, so they count only at first.
  constexpr int64_t kFewEpisodesEach = 5;
  const bool goes_by_steps =
      reports_are_sparse &&
      history.lengths.count < kFewEpisodesEach * std::ssize(history.returns);
  return tally.ended_steps < (goes_by_steps ? tally.steps : tally.reports) / 2;
}

uint64_t FirstSerial(const Contender& version) {
  const auto& periods = version.history.returns_by_serial;
  return periods.empty() ? 0 : periods.begin()->first;
}

// Its returns at the level that they have had since the canary with `serial`.
ReturnsByRobot LevelledReturns(const Contender& version, uint64_t serial) {
  ReturnsByRobot earlier;
  ReturnsByRobot later;
  for (const auto& [period, returns] : version.history.returns_by_serial) {
    for (const auto& [robot, own] : returns)
      (period < serial ? earlier : later)[robot].Merge(own);
  }
  return AtLaterLevel(earlier, std::move(later));
}

// Whether the difference lasts once the older version's history is brought to
// the level that it has had beside the newer one.
bool OutlastsLevelling(double difference, const Contender& older,
                       const Contender& newer) {
  if (FirstSerial(older) == FirstSerial(newer)) return true;
  const Comparison levelled = CompareReturns(
      LevelledReturns(older, FirstSerial(newer)), newer.history.returns);
  return levelled.finding == Comparison::Finding::kDifferent &&
         levelled.difference->value * difference > 0;
}

// What else than the versions may have made `b` differ from `a`, if anything.
std::string OtherCauseOf(double difference, const Contender& a,
                         const Contender& b) {
  for (const Contender* version : {&a, &b}) {
    if (!IsMostlyUnended(*version, SkipsMostReports(a) || SkipsMostReports(b)))
      continue;
    return absl::StrFormat(
        "most of version %d's steps are in episodes that have not ended; wait "
        "for them, and report a time-out as truncated",
        version->number);
  }
  const bool a_is_older = FirstSerial(a) <= FirstSerial(b);
  const Contender& older = a_is_older ? a : b;
  const Contender& newer = a_is_older ? b : a;
  if (OutlastsLevelling(a_is_older ? difference : -difference, older, newer))
    return "";
  return absl::StrFormat(
      "version %d's own return has changed since version %d joined it, which "
      "may be all of the difference; compare only the time since then",
      older.number, newer.number);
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
          "more robots narrow that",
          std::abs(comparison.difference->value),
          *comparison.difference->margin);
    case Comparison::Finding::kNotConfirmed:
      return "the robots that ran both versions do not show the difference, so "
             "it may lie in the robots; try the version on others";
    case Comparison::Finding::kDifferent:
      break;
  }
  return OtherCauseOf(comparison.difference->value, a, b);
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
  outcomes.set_mean_episode_steps(history.lengths.mean);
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
