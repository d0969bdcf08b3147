#include "core/learn/rollout.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/layers/statistics.h"

namespace reflexd::learn {

Rollout::Rollout(Layout layout)
    : observations(layout.observation_size),
      states(std::ssize(layout.initial_state)),
      changes(layout.keeps_changes ? layout.observation_size : 0),
      layout_(std::move(layout)) {
  rows.reserve(layout_.capacity);
  for (Lines* lines : {&observations, &states, &changes})
    lines->Reserve(layout_.capacity);
}

int64_t Rollout::BytesPerRow(const Layout& layout) {
  constexpr int64_t kBytesOfWaiting = 40;
  return int64_t{sizeof(Row)} + kBytesOfWaiting +
         int64_t{sizeof(float)} *
             (layout.observation_size * (layout.keeps_changes ? 2 : 1) +
              std::ssize(layout.initial_state));
}

int32_t Rollout::Append(Row row, int32_t previous,
                        absl::Span<const float> observation,
                        absl::Span<const float> state) {
  const auto index = static_cast<int32_t>(size());
  row.has_state |= !state.empty() || states.width() == 0;
  rows.push_back(row);
  observations.Append(observation);
  states.Append(state.empty() ? absl::MakeConstSpan(layout_.initial_state)
                              : state);
  changes.Resize(size());
  if (previous == kNone) return index;
  rows[previous].next = index;
  for (int64_t i = 0; i < changes.width(); ++i)
    changes[index][i] = observation[i] - observations[previous][i];
  return index;
}

bool Rollout::Add(const Transition& step, bool is_known) {
  int32_t previous = kNone;
  if (const auto found = waiting_.find(step.robot); found != waiting_.end()) {
    rows[found->second].waits = false;
    if (step.follows && !step.starts_episode) previous = found->second;
    waiting_.erase(found);
  }
  if (is_full() || FindNonFinite(step.observation) || FindNonFinite(step.state))
    return false;

  const bool is_stateless = states.width() == 0;
  const bool finds_state =
      is_stateless || step.starts_episode || !step.state.empty() ||
      (previous != kNone && rows[previous].revision == step.revision);
  // An overridden step teaches nothing, but the state that it leaves is needed.
  if (!is_known || !finds_state || step.demonstrated ||
      (step.overridden && is_stateless)) {
    if (previous != kNone) {
      Append({.is_step = false, .learns = false}, previous, step.observation,
             step.state);
    }
    return false;
  }
  const bool ends = step.terminated || step.truncated;
  const int32_t index = Append({.robot = step.robot,
                                .revision = step.revision,
                                .step_key = step.step_key,
                                .reward = step.reward,
                                .learns = !step.overridden,
                                .has_state = step.starts_episode,
                                .terminated = step.terminated,
                                .waits = !ends},
                               previous, step.observation, step.state);
  if (!ends) {
    waiting_[step.robot] = index;
    robots_ = std::max<int64_t>(robots_, std::ssize(waiting_));
  } else if (!step.terminated && !step.overridden &&
             !step.next_observation.empty() &&
             !FindNonFinite(step.next_observation)) {
    Append({.is_step = false, .learns = false}, index, step.next_observation,
           {});
  }
  learnable_ += step.overridden ? 0 : 1;
  return !step.overridden;
}

void Rollout::PassOn(uint64_t oldest_revision, Rollout& next) {
  next.rows.clear();
  for (Lines* lines : {&next.observations, &next.states, &next.changes})
    lines->Resize(0);
  next.waiting_.clear();
  next.learnable_ = next.robots_ = 0;
  for (int64_t i = 0; i < size(); ++i) {
    Row& row = rows[i];
    if (!row.waits || !row.has_state || row.revision < oldest_revision ||
        next.size() >= layout_.capacity / 2)
      continue;
    const int32_t index = next.Append(row, kNone, observations[i], states[i]);
    std::ranges::copy(changes[i], next.changes[index].begin());
    next.waiting_[row.robot] = index;
    row.learns = false;
  }
}

void EstimateAdvantages(double gamma, double lambda,
                        absl::Span<Rollout::Row> rows) {
  for (auto row = rows.rbegin(); row != rows.rend(); ++row) {
    row->advantage = 0;
    if (!row->learns) continue;
    double future = row->terminated ? 0 : row->value;
    if (row->next != Rollout::kNone)
      future = rows[row->next].value + lambda * rows[row->next].advantage;
    row->advantage =
        static_cast<float>(row->reward + gamma * future - row->value);
  }
}

void StandardizeAdvantages(absl::Span<Rollout::Row> rows) {
  Moments moments(1);
  for (const Rollout::Row& row : rows) {
    if (row.learns) moments.Add({row.advantage});
  }
  // Differences as small as the rounding of a value are no advantage.
  double rounding = 1e-18;
  for (const Rollout::Row& row : rows)
    rounding = std::max(rounding, 1e-7 * std::abs(row.value));
  const double gain = 1 / (std::sqrt(moments.Variance(0)) + rounding);
  for (Rollout::Row& row : rows)
    row.advantage =
        static_cast<float>(gain * (row.advantage - moments.mean[0]));
}

std::vector<Stretch> CutIntoStretches(absl::Span<const Rollout::Row> rows,
                                      int64_t most_steps) {
  std::vector<Stretch> stretches;
  std::vector<bool> taken(rows.size());
  for (int32_t first = 0; first < std::ssize(rows); ++first) {
    if (taken[first] || !rows[first].learns) continue;
    Stretch& stretch = stretches.emplace_back(Stretch{first, 0});
    for (int32_t row = first; row != Rollout::kNone && rows[row].learns &&
                              stretch.steps < most_steps;
         row = rows[row].next) {
      taken[row] = true;
      ++stretch.steps;
    }
  }
  return stretches;
}

}  // namespace reflexd::learn
