#include "server/learning/episode_history.h"

#include <algorithm>

#include "server/rollouts/comparison.h"

namespace reflexd {
namespace {

ExploredEpisode EpisodeFrom(const stored::Learning::Episode& saved) {
  return {saved.total_reward(),  saved.steps(),
          saved.began_at(),      saved.first_revision(),
          saved.last_revision(), saved.overridden_steps()};
}

void SaveEpisode(const ExploredEpisode& episode,
                 stored::Learning::Episode& saved) {
  saved.set_total_reward(episode.total_reward);
  saved.set_steps(episode.steps);
  saved.set_began_at(episode.began_at);
  saved.set_first_revision(episode.first_revision);
  saved.set_last_revision(episode.last_revision);
  saved.set_overridden_steps(episode.overridden_steps);
}

}  // namespace

EpisodeHistory EpisodeHistory::From(const stored::Learning& saved) {
  EpisodeHistory history{.count = saved.episodes()};
  for (const auto& episode : saved.first_episodes())
    history.first.push_back(EpisodeFrom(episode));
  for (const auto& episode : saved.latest_episodes())
    history.latest.push_back(EpisodeFrom(episode));
  return history;
}

void EpisodeHistory::SaveTo(stored::Learning& saved) const {
  saved.set_episodes(count);
  saved.clear_first_episodes();
  saved.clear_latest_episodes();
  for (const ExploredEpisode& episode : first)
    SaveEpisode(episode, *saved.add_first_episodes());
  for (const ExploredEpisode& episode : latest)
    SaveEpisode(episode, *saved.add_latest_episodes());
}

void EpisodeHistory::Add(const ExploredEpisode& episode) {
  ++count;
  first.insert(std::ranges::upper_bound(first, episode.began_at, {},
                                        &ExploredEpisode::began_at),
               episode);
  if (first.size() > kKept) first.pop_back();
  latest.push_back(episode);
  if (latest.size() > kKept) latest.pop_front();
}

void EpisodeHistory::Describe(api::Progress& progress) const {
  constexpr int64_t kShown = 20;
  progress.set_episodes(count);
  Spread returns;
  Spread lengths;
  for (auto at = latest.rbegin(); at != latest.rend() && returns.count < kShown;
       ++at) {
    returns.Add(at->total_reward);
    lengths.Add(static_cast<double>(at->steps));
  }
  if (returns.count == 0) return;
  progress.set_mean_return(returns.mean);
  progress.set_mean_episode_steps(lengths.mean);
}

}  // namespace reflexd
