#pragma once

#include <cstddef>
#include <deque>
#include <vector>

#include "server/learning/transition_builder.h"
#include "server/lifecycle/catalog.h"

namespace reflexd {

// A job's first and latest exploring episodes.
struct EpisodeHistory {
  static constexpr size_t kKept = 100;  // Of each.

  static EpisodeHistory From(const stored::Learning& saved);
  void SaveTo(stored::Learning& saved) const;

  void Add(const ExploredEpisode& episode);
  // Sets the count, and the means of the latest.
  void Describe(api::Progress& progress) const;

  uint64_t count = 0;
  // By their starts, since short episodes end first.
  std::vector<ExploredEpisode> first;
  std::deque<ExploredEpisode> latest;  // By their ends, oldest first.
};

}  // namespace reflexd
