#include "server/learning/return_verdict.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "server/rollouts/student_t.h"

namespace reflexd {
namespace {

// Two-sided, so an unchanged policy fails one test in a hundred.
constexpr double kChanceLevel = 0.02;
// A smaller share of the return is no loss, however regular the episodes are.
constexpr double kNegligibleShare = 0.02;
// What exploring's noise may cost, where nothing has measured that.
constexpr double kNoiseShare = 0.25;
// Of an episode's steps. With more, its return is hardly the policy's.
constexpr double kMostOverriddenShare = 0.5;
// So few are enough only if they are clearly better.
constexpr int64_t kFewestEpisodes = 3;
constexpr int64_t kMostLastEpisodes = 50;

double OverriddenShare(const ExploredEpisode& episode) {
  return static_cast<double>(episode.overridden_steps) /
         static_cast<double>(episode.steps);
}

// The returns of a job's episodes. None is in `last` and in one of the others.
struct JobReturns {
  explicit JobReturns(const EpisodeHistory& episodes) {
    const auto all = static_cast<int64_t>(episodes.count);
    const int64_t wanted = std::min(
        all / 2, std::clamp(all / 5, kMinComparedEpisodes, kMostLastEpisodes));
    uint64_t last_began_at = UINT64_MAX;
    for (auto at = episodes.latest.rbegin();
         at != episodes.latest.rend() && last.count < wanted; ++at) {
      if (at->first_revision == 0) continue;
      last.Add(at->total_reward);
      last_overridden.Add(OverriddenShare(*at));
      last_began_at = std::min(last_began_at, at->began_at);
    }
    for (const ExploredEpisode& episode : episodes.first) {
      if (episode.first_revision == 0) {
        begun_unchanged.Add(episode.total_reward);
        has_unchanged |= episode.last_revision == 0;
      } else if (first.count >= wanted || episode.began_at >= last_began_at) {
        continue;
      }
      first.Add(episode.total_reward);
      first_overridden.Add(OverriddenShare(episode));
    }
  }

  Spread first;
  Spread begun_unchanged;      // Those that began before the first round.
  bool has_unchanged = false;  // Whether any also ended before it.
  Spread last;
  Spread first_overridden;  // These two are shares of each episode's steps.
  Spread last_overridden;
};

// How far apart chance may put the two means, by Welch's test. Both need two
// numbers.
double ChanceMargin(const Spread& a, const Spread& b) {
  const double of_a = a.variance() / static_cast<double>(a.count);
  const double of_b = b.variance() / static_cast<double>(b.count);
  if (of_a + of_b == 0) return 0;
  const double share = of_a / (of_a + of_b);
  const double degrees =
      1 / (share * share / static_cast<double>(a.count - 1) +
           (1 - share) * (1 - share) / static_cast<double>(b.count - 1));
  return CriticalT(kChanceLevel, std::max(degrees, 1.0)) *
         std::sqrt(of_a + of_b);
}

// The same if both have one variance, for which `few` needs only one number.
double PooledChanceMargin(const Spread& few, const Spread& many) {
  const auto degrees = static_cast<double>(few.count + many.count - 2);
  const double variance =
      (few.squared_deviations + many.squared_deviations) / degrees;
  return CriticalT(kChanceLevel, degrees) *
         std::sqrt(variance / static_cast<double>(few.count) +
                   variance / static_cast<double>(many.count));
}

bool FallsShort(const Spread& last, const Spread& baseline, double margin) {
  return baseline.mean - last.mean >
         std::max(margin, kNegligibleShare * std::abs(baseline.mean));
}

bool IsClearlyAbove(const Spread& last, const Spread& baseline) {
  return std::min(last.count, baseline.count) >= kFewestEpisodes &&
         last.mean - baseline.mean > ChanceMargin(last, baseline);
}

std::string WorseThan(const Spread& last, const Spread& baseline,
                      const std::string& whose) {
  return absl::StrFormat(
      "it did worse: its last %d episodes had a mean return of %.4g, against "
      "%.4g in %s",
      last.count, last.mean, baseline.mean, whose);
}

std::string WorseThanFirst(const Spread& last, const Spread& first) {
  return WorseThan(last, first,
                   absl::StrFormat("the job's first %d", first.count));
}

std::string WorseThanServed(const Spread& last, const ReturnsToMatch& parent) {
  return WorseThan(last, parent.plain,
                   absl::StrFormat("the %d of version %d", parent.plain.count,
                                   parent.version));
}

std::string TooFewEpisodes(const JobReturns& returns) {
  return absl::StrFormat(
      "too few episodes have ended to show that it is no worse: that takes %d "
      "at the job's start and %d after its first round, and there are %d and "
      "%d; learn for longer, report a time-out as truncated, or activate it "
      "yourself",
      kMinComparedEpisodes, kMinComparedEpisodes, returns.first.count,
      returns.last.count);
}

// Whoever takes over earns returns that the policy would not.
bool LeansOnOverrides(const JobReturns& returns, bool has_baseline) {
  const Spread& last = returns.last_overridden;
  const Spread none{.count = kMinComparedEpisodes};
  return last.mean > kMostOverriddenShare ||
         IsClearlyAbove(last, has_baseline ? returns.first_overridden : none);
}

}  // namespace

std::string ReasonToHoldByReturns(const EpisodeHistory& episodes,
                                  const ReturnsToMatch& parent) {
  const JobReturns returns(episodes);
  const Spread& last = returns.last;
  const bool knows_plain = parent.plain.count >= kMinComparedEpisodes;
  if (!parent.is_start && !knows_plain) {
    return absl::StrFormat(
        "the job did not start from version %d, and too few of that version's "
        "episodes have been reported to compare with; try it as a canary, or "
        "activate it yourself",
        parent.version);
  }
  const Spread& baseline = parent.is_start ? returns.first : parent.plain;
  const bool has_improved = IsClearlyAbove(last, baseline);
  if (!has_improved &&
      std::min(last.count, baseline.count) < kMinComparedEpisodes)
    return TooFewEpisodes(returns);
  if (FallsShort(last, baseline, ChanceMargin(last, baseline))) {
    return parent.is_start ? WorseThanFirst(last, baseline)
                           : WorseThanServed(last, parent);
  }
  if (LeansOnOverrides(returns, parent.is_start)) {
    return absl::StrFormat(
        "robots executed other actions than its own in %.3g%% of the steps of "
        "its last episodes, so their returns do not show how it does; try it "
        "as a canary, or activate it yourself",
        100 * returns.last_overridden.mean);
  }
  if (!parent.is_start) return "";

  // A policy that is ruined at once spoils most of its own baseline.
  const Spread& unchanged = returns.begun_unchanged;
  if (unchanged.count > 0 &&
      FallsShort(last, unchanged, PooledChanceMargin(unchanged, last)))
    return WorseThanFirst(last, unchanged);
  if (knows_plain && !returns.has_unchanged && !has_improved &&
      FallsShort(last, parent.plain,
                 ChanceMargin(last, parent.plain) +
                     kNoiseShare * std::abs(parent.plain.mean)))
    return WorseThanServed(last, parent);
  return "";
}

}  // namespace reflexd
