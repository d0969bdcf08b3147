// The statistics of `compare`, on simulated fleets.

#include "server/rollouts/comparison.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numbers>
#include <random>
#include <vector>

#include "server/rollouts/student_t.h"
#include "server/rollouts/verdict.h"
#include "tests/support/sanitizers.h"

namespace reflexd {
namespace {

using Finding = Comparison::Finding;

// Robots that differ among themselves, and whose episodes are noisy.
class TrialFleet {
 public:
  struct Traits {
    double between_robots = 1;  // These two are standard deviations.
    double between_episodes = 1;
    double memory = 0;  // The correlation of one episode's noise with the next.
    double fall_rate = 0;  // A fall costs ten.
  };

  TrialFleet(uint64_t seed, const Traits& traits)
      : random_(seed), traits_(traits) {}

  // One episode of each robot from `first` to before `end`.
  void Run(int version, size_t first, size_t end, double gain = 0) {
    while (robots_.size() < end)
      robots_.push_back({traits_.between_robots * Normal(), Normal()});
    for (size_t i = first; i < end; ++i) {
      Robot& robot = robots_[i];
      robot.noise = traits_.memory * robot.noise +
                    std::sqrt(1 - traits_.memory * traits_.memory) * Normal();
      returns_[version][i].Add(gain + robot.level +
                               traits_.between_episodes * robot.noise -
                               (Uniform() < traits_.fall_rate ? 10 : 0));
    }
  }

  Comparison Compare() const {
    return CompareReturns(returns_[0], returns_[1]);
  }
  bool NamesAWinner() const { return Compare().finding == Finding::kDifferent; }

 private:
  struct Robot {
    double level;
    double noise;
  };

  // The standard distributions differ between libraries.
  double Uniform() { return static_cast<double>(random_() >> 11) * 0x1p-53; }
  double Normal() {
    const double radius = std::sqrt(-2 * std::log(1 - Uniform()));
    return radius * std::cos(2 * std::numbers::pi * Uniform());
  }

  std::mt19937_64 random_;
  const Traits traits_;
  std::vector<Robot> robots_;
  ReturnsByRobot returns_[2];
};

constexpr int kTrialFleets = 500;

// The share of seeded fleets of which `trial` is true. The manual quotes these.
template <typename Trial>
double ShareOfFleets(const char* name, const TrialFleet::Traits& traits,
                     const Trial& trial) {
  int count = 0;
  for (int seed = 0; seed < kTrialFleets; ++seed) {
    TrialFleet fleet(seed, traits);
    if (trial(fleet)) ++count;
  }
  const double share = static_cast<double>(count) / kTrialFleets;
  std::printf("%s: %.1f%%\n", name, 100 * share);
  return share;
}

// Looks after every round of 6 robots on the second version and 10 on the
// first.
bool EverNamesAWinner(TrialFleet& fleet) {
  for (int round = 0; round < 40; ++round) {
    fleet.Run(1, 0, 6);
    fleet.Run(0, 6, 16);
    if (fleet.NamesAWinner()) return true;
  }
  return false;
}

bool NamesTheCanaryAfterTenEpisodes(TrialFleet& fleet) {
  for (int round = 0; round < 10; ++round) {
    fleet.Run(1, 0, 6, /*gain=*/3);
    fleet.Run(0, 6, 16);
  }
  return fleet.NamesAWinner() && fleet.Compare().difference->value > 0;
}

void RunOnTheFirstVersion(TrialFleet& fleet, int rounds) {
  for (int round = 0; round < rounds; ++round) fleet.Run(0, 0, 16);
}

ReturnsByRobot ReturnsOf(const std::vector<double>& means, uint64_t first_robot,
                         int episodes = 10) {
  ReturnsByRobot returns;
  for (const double mean : means)
    returns[first_robot++] = {.count = episodes, .mean = mean};
  return returns;
}

TEST(Comparison, CriticalValuesMatchSciPy) {
  const struct {
    double level, degrees, t;
  } cases[] = {{0.05, 1, 12.7062047},   {1e-5, 1, 63661.977},
               {0.001, 1.5, 82.847447}, {0.0008, 2, 35.334122},
               {0.003, 7.3, 4.3599398}, {0.012, 14, 2.8846712},
               {1e-4, 45, 4.2689552},   {1e-5, 1e5, 4.4173999}};
  for (const auto& [level, degrees, t] : cases)
    EXPECT_NEAR(CriticalT(level, degrees), t, t * 1e-3) << degrees;
}

TEST(Comparison, EqualVersionsRarelyGetAWinnerHoweverOftenOneLooks) {
  SKIP_UNDER_A_SANITIZER();
  const std::pair<const char*, TrialFleet::Traits> cases[] = {
      {"robots differ as much as episodes", {}},
      {"robots differ far more", {.between_episodes = 0.1}},
      {"robots differ far less", {.between_robots = 0.3}},
      {"robots are alike", {.between_robots = 0}},
      {"luck lasts for episodes", {.between_robots = 0.3, .memory = 0.7}},
      {"rare falls",
       {.between_robots = 0, .between_episodes = 0, .fall_rate = 0.03}}};
  for (const auto& [name, traits] : cases)
    EXPECT_LE(ShareOfFleets(name, traits, EverNamesAWinner), 0.05) << name;
}

TEST(Comparison, ALongHistoryOfOneVersionMakesNoWinner) {
  SKIP_UNDER_A_SANITIZER();
  const auto trial = [](TrialFleet& fleet) {
    RunOnTheFirstVersion(fleet, 100);
    return EverNamesAWinner(fleet);
  };
  EXPECT_LE(ShareOfFleets("history", {.between_robots = 0.3}, trial), 0.05);
}

TEST(Comparison, MovingTheWholeFleetMakesNoWinner) {
  SKIP_UNDER_A_SANITIZER();
  const auto trial = [](TrialFleet& fleet) {
    RunOnTheFirstVersion(fleet, 10);
    for (int round = 0; round < 40; ++round) {
      fleet.Run(1, 0, 16);
      if (fleet.NamesAWinner()) return true;
    }
    return false;
  };
  EXPECT_LE(ShareOfFleets("before and after", {}, trial), 0.05);
}

TEST(Comparison, RobotsThatJoinOneByOneRarelyMakeAWinner) {
  SKIP_UNDER_A_SANITIZER();
  const auto trial = [](TrialFleet& fleet) {
    for (size_t robot = 0; robot < 80; ++robot) {
      for (int round = 0; round < 10; ++round)
        fleet.Run(robot % 3 == 0 ? 1 : 0, robot, robot + 1);
      if (fleet.NamesAWinner()) return true;
    }
    return false;
  };
  EXPECT_LE(ShareOfFleets("robots join", {}, trial), 0.05);
}

TEST(Comparison, AGainOfThreeDeviationsOnSixOfSixteenRobotsIsNamed) {
  EXPECT_GE(ShareOfFleets("quiet episodes", {.between_episodes = 0.3},
                          NamesTheCanaryAfterTenEpisodes),
            0.98);
  EXPECT_GE(ShareOfFleets("noisy episodes", {}, NamesTheCanaryAfterTenEpisodes),
            0.97);
  const auto after_history = [](TrialFleet& fleet) {
    RunOnTheFirstVersion(fleet, 10);
    return NamesTheCanaryAfterTenEpisodes(fleet);
  };
  EXPECT_GE(ShareOfFleets("after a history", {}, after_history), 0.99);
}

TEST(Comparison, OneRobotOrAFewEpisodesProveNothing) {
  const ReturnsByRobot fleet = ReturnsOf({1, 2, 3, 2, 1, 2}, 0);
  EXPECT_EQ(CompareReturns(fleet, {}).finding, Finding::kTooFewRobots);
  EXPECT_EQ(CompareReturns(fleet, ReturnsOf({900}, 10, 1000)).finding,
            Finding::kTooFewRobots);
  EXPECT_EQ(CompareReturns(fleet, ReturnsOf({900, 901}, 10, 3)).finding,
            Finding::kTooFewEpisodes);
  EXPECT_EQ(CompareReturns(fleet, ReturnsOf({900, 901}, 10, 4)).finding,
            Finding::kDifferent);
}

TEST(Comparison, ConstantReturnsDifferOnlyBeyondTheirRounding) {
  const ReturnsByRobot tenths = ReturnsOf({0.1, 0.1}, 0);
  EXPECT_EQ(CompareReturns(tenths, ReturnsOf({0.1F, 0.1F}, 2)).finding,
            Finding::kWithinChance);
  EXPECT_EQ(CompareReturns(tenths, ReturnsOf({0.2, 0.2}, 2)).finding,
            Finding::kDifferent);
}

TEST(Comparison, ChoosingTheBestRobotsDoesNotMakeAVersionBetter) {
  std::vector<double> levels(40, 0);
  levels[0] = levels[1] = levels[2] = 50;
  EXPECT_EQ(
      CompareReturns(ReturnsOf(levels, 0), ReturnsOf({50, 50, 50}, 0)).finding,
      Finding::kNotConfirmed);
}

TEST(Comparison, TheFirstFallsDoNotSpeakForEpisodesThatStillRun) {
  OutcomeHistory history;
  history.versions[1].returns = ReturnsOf({500, 490, 495, 480}, 0);
  VersionHistory& canary = history.versions[2];
  canary.returns = ReturnsOf(std::vector<double>(8, 20), 10, 1);
  canary.tally = {.reports = 20'000, .ended_steps = 160};
  EXPECT_FALSE(Judge(history, 1, 2).has_better());
  canary.tally.reports = 200;
  EXPECT_EQ(Judge(history, 1, 2).better(), 1);
}

TEST(LatencyCounts, ABucketIsWithinASixteenthOfItsLatencies) {
  for (Duration time(500); time < std::chrono::minutes(5); time += time / 37) {
    EXPECT_NEAR(LatencyCounts::MiddleSeconds(LatencyCounts::BucketOf(time)),
                Seconds(time), Seconds(time) / 15.9);
  }
  EXPECT_EQ(LatencyCounts::BucketOf(Duration::max()),
            LatencyCounts::kBuckets - 1);
}

}  // namespace
}  // namespace reflexd
