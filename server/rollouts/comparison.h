#pragma once

// Whether one version earns more than another. The episodes of one robot are
// not independent, so the unit of evidence is a robot's mean return.
// docs/rollouts.md gives the method and its error rates.

#include <cstdint>
#include <map>
#include <optional>

namespace reflexd {

// With less than this on either version, no comparison names a winner.
inline constexpr int64_t kMinComparedRobots = 2;
inline constexpr int64_t kMinComparedEpisodes = 8;

// The count, mean and spread of some numbers.
struct Spread {
  int64_t count = 0;
  double mean = 0;
  double squared_deviations = 0;

  void Add(double value) { Merge({.count = 1, .mean = value}); }
  void Merge(const Spread& other);
  double variance() const;  // Of the sample; 0 for fewer than two numbers.
};

// One version's returns, by a hash of each session's owner and id.
using ReturnsByRobot = std::map<uint64_t, Spread>;

struct Estimate {
  double value = 0;
  // Half the width of its interval. It takes two robots to have one.
  std::optional<double> margin;
};

// Over all episodes, of which there must be one.
Estimate MeanReturn(const ReturnsByRobot& returns);

struct Comparison {
  enum class Finding {
    kTooFewRobots,
    kTooFewEpisodes,
    kWithinChance,
    // The robots that ran both versions do not show the difference, so it may
    // only be one between robots.
    kNotConfirmed,
    kDifferent,
  };

  Finding finding = Finding::kTooFewRobots;
  // The second version's return less the first's, if both have an episode.
  std::optional<Estimate> difference;
};

Comparison CompareReturns(const ReturnsByRobot& first,
                          const ReturnsByRobot& second);

// All of one version's returns, with the earlier ones shifted by as much as the
// version's return has changed since. That takes a new floor or task out of its
// history.
ReturnsByRobot AtLaterLevel(const ReturnsByRobot& earlier,
                            ReturnsByRobot later);

}  // namespace reflexd
