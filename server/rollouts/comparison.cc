#include "server/rollouts/comparison.h"

#include <algorithm>
#include <cmath>

#include "server/rollouts/student_t.h"

namespace reflexd {
namespace {

double Square(double x) { return x * x; }

// The chance of a false winner that one look may take. A new look is a new
// chance only as far as the robots or their episodes have grown by some factor.
// So the level falls with the square of the logarithm of each, which keeps the
// sum over all looks finite. The constants come from simulation: they keep that
// sum under 5%, and spend most of it at the size of a usual first canary.
double LevelOfOneLook(double robots, double episodes_each) {
  constexpr double kHighestLevel = 0.012;
  constexpr double kUsualRobots = 15;
  constexpr double kUsualEpisodes = 10;
  const double fleet = std::log(robots / kUsualRobots);
  const double length = std::log(episodes_each / kUsualEpisodes);
  return kHighestLevel / (1 + Square(fleet / (fleet < 0 ? 0.35 : 0.4))) /
         (1 + Square(length / 1.4));
}

// What the test needs to know of the robots on one version.
struct RobotGroup {
  explicit RobotGroup(const ReturnsByRobot& returns) {
    for (const auto& [robot, own] : returns) {
      means.Add(own.mean);
      noise_share.Add(1.0 / static_cast<double>(own.count));
      episodes += own.count;
      squared_deviations += own.squared_deviations;
    }
  }

  double robots() const { return static_cast<double>(means.count); }
  double episodes_each() const {
    return static_cast<double>(episodes) / robots();
  }

  Spread means;
  // The share of one episode's variance that is left in each robot's mean.
  Spread noise_share;
  int64_t episodes = 0;
  double squared_deviations = 0;  // Of episodes from their own robot's mean.
};

// The robots that ran both versions.
struct RobotPairs {
  RobotPairs(const ReturnsByRobot& first, const ReturnsByRobot& second) {
    for (const auto& [robot, on_second] : second) {
      const auto on_first = first.find(robot);
      if (on_first == first.end()) continue;
      differences.Add(on_second.mean - on_first->second.mean);
      noise_share.Add(1.0 / static_cast<double>(on_second.count) +
                      1.0 / static_cast<double>(on_first->second.count));
    }
  }

  // One pair says nothing of the spread. Counting it as two robots only widens
  // the interval.
  double usable() const {
    return differences.count < 2 ? 0 : static_cast<double>(differences.count);
  }

  Spread differences;
  Spread noise_share;
};

// The variance of an episode about its own robot's mean.
double EpisodeNoise(const RobotGroup& a, const RobotGroup& b) {
  const int64_t degrees =
      a.episodes - a.means.count + b.episodes - b.means.count;
  return (a.squared_deviations + b.squared_deviations) /
         static_cast<double>(std::max<int64_t>(degrees, 1));
}

// Of the difference between the groups' means. It is a two-sample t-test if no
// robot ran both versions, a paired one if all did, and otherwise in between.
double MarginOfDifference(const RobotGroup& a, const RobotGroup& b,
                          const RobotPairs& pairs) {
  const double noise = EpisodeNoise(a, b);
  const double noise_a = noise * a.noise_share.mean;
  const double noise_b = noise * b.noise_share.mean;
  const double degrees_a = a.robots() - 1;
  const double degrees_b = b.robots() - 1;
  const double between_robots =
      std::max(0.0, (degrees_a * (a.means.variance() - noise_a) +
                     degrees_b * (b.means.variance() - noise_b)) /
                        (degrees_a + degrees_b));

  const double product = a.robots() * b.robots();
  const double weight_a = (b.robots() - pairs.usable()) / product;
  const double weight_b = (a.robots() - pairs.usable()) / product;
  // A pooled variance is fooled by one fall in a small group, and the groups'
  // own are fooled by a small group that has had no fall yet.
  const double unpaired =
      std::max(weight_a * (between_robots + noise_a) +
                   weight_b * (between_robots + noise_b),
               weight_a * a.means.variance() + weight_b * b.means.variance());
  const double paired =
      pairs.usable() / product *
      std::max(pairs.differences.variance(), noise * pairs.noise_share.mean);
  // The noise of episodes is what changes from one look to the next, so it
  // counts half again.
  const double wander = (noise_a / a.robots() + noise_b / b.robots()) / 2;
  if (unpaired + paired == 0) return 0;

  // Satterthwaite's approximation.
  const double unpaired_degrees =
      std::max(1.0, degrees_a + degrees_b - pairs.usable());
  const double paired_share = paired / (unpaired + paired);
  const double degrees =
      1 / (Square(1 - paired_share) / unpaired_degrees +
           Square(paired_share) / std::max(1.0, pairs.usable() - 1));
  // Two equal groups of this many robots in all would be as informative.
  const double robots = 4 * product / (a.robots() + b.robots());
  const double level =
      LevelOfOneLook(robots, std::min(a.episodes_each(), b.episodes_each()));
  return CriticalT(level, degrees) * std::sqrt(unpaired + paired + wander);
}

}  // namespace

void Spread::Merge(const Spread& other) {
  if (other.count == 0) return;
  const double shift = other.mean - mean;
  const double share = static_cast<double>(other.count) /
                       static_cast<double>(count + other.count);
  squared_deviations += other.squared_deviations +
                        Square(shift) * share * static_cast<double>(count);
  mean += shift * share;
  count += other.count;
}

double Spread::variance() const {
  return count < 2 ? 0 : squared_deviations / static_cast<double>(count - 1);
}

Estimate MeanReturn(const ReturnsByRobot& returns) {
  Spread all;
  for (const auto& [robot, own] : returns) all.Merge(own);
  if (std::ssize(returns) < kMinComparedRobots) return {all.mean};
  // A standard error in which each robot is a cluster.
  const auto robots = static_cast<double>(returns.size());
  const auto episodes = static_cast<double>(all.count);
  double variance = 0;
  for (const auto& [robot, own] : returns) {
    variance += Square((own.mean - all.mean) * static_cast<double>(own.count) /
                       episodes);
  }
  variance *= robots / (robots - 1);
  // It counts as one half of a comparison.
  const double level = LevelOfOneLook(2 * robots, episodes / robots);
  return {all.mean, CriticalT(level, robots - 1) * std::sqrt(variance)};
}

Comparison CompareReturns(const ReturnsByRobot& first,
                          const ReturnsByRobot& second) {
  using enum Comparison::Finding;
  if (first.empty() || second.empty()) return {kTooFewRobots};
  const RobotGroup a(first);
  const RobotGroup b(second);
  Estimate difference{b.means.mean - a.means.mean};
  const int64_t fewer_robots = std::min(a.means.count, b.means.count);
  if (fewer_robots < kMinComparedRobots) return {kTooFewRobots, difference};
  if (std::min(a.episodes, b.episodes) < kMinComparedEpisodes)
    return {kTooFewEpisodes, difference};

  const RobotPairs pairs(first, second);
  // Rewards are 32-bit floats, so less than this is only their rounding.
  const double rounding = 1e-6 * std::abs(a.means.mean);
  difference.margin = std::max(MarginOfDifference(a, b, pairs), rounding);
  if (std::abs(difference.value) <= *difference.margin)
    return {kWithinChance, difference};
  const bool unconfirmed = 2 * pairs.differences.count >= fewer_robots &&
                           pairs.differences.mean / difference.value < 1.0 / 3;
  return {unconfirmed ? kNotConfirmed : kDifferent, difference};
}

ReturnsByRobot AtLaterLevel(const ReturnsByRobot& earlier,
                            ReturnsByRobot later) {
  if (later.empty()) return earlier;
  const RobotPairs pairs(earlier, later);
  const double shift = pairs.usable() > 0 ? pairs.differences.mean
                                          : RobotGroup(later).means.mean -
                                                RobotGroup(earlier).means.mean;
  for (auto [robot, own] : earlier) {
    own.mean += shift;
    later[robot].Merge(own);
  }
  return later;
}

}  // namespace reflexd
