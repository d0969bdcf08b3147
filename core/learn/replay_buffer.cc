#include "core/learn/replay_buffer.h"

#include <algorithm>
#include <cmath>

namespace reflexd::learn {

int64_t ReplaySpec::RowBytes() const {
  return int64_t{sizeof(float)} * (2 * features + actions + 2);
}

int64_t ReplaySpec::EpisodeBytes() const {
  constexpr int64_t kBookkeeping = 96;
  return (horizon + 1) *
         (int64_t{sizeof(float)} * (features + actions) + kBookkeeping);
}

int64_t ReplaySpec::Bytes() const {
  return (own_rows + shown_rows) * RowBytes() + episodes * EpisodeBytes();
}

const float* ReplayBuffer::Ring::row(int64_t index) const {
  return &blocks_[index / kBlockRows][index % kBlockRows * width_];
}

float* ReplayBuffer::Ring::Append() {
  const int64_t index = added_++ % capacity_;
  if (index / kBlockRows == std::ssize(blocks_))
    blocks_.emplace_back(std::min(kBlockRows, capacity_ - index) * width_);
  return &blocks_[index / kBlockRows][index % kBlockRows * width_];
}

ReplayBuffer::ReplayBuffer(const ReplaySpec& spec)
    : spec_(spec),
      own_(spec.own_rows, spec.RowBytes() / int64_t{sizeof(float)}),
      shown_(spec.shown_rows, spec.RowBytes() / int64_t{sizeof(float)}) {}

// A row of several steps carries value back faster, but adds the noise of later
// actions to its first one's reward. Where that noise matters, as under a high
// cost of control, the rewards jump from step to step.
int64_t ReplayBuffer::Horizon() const {
  constexpr double kLeastCorrelation = 0.9;
  return changes_.mean[0] <= 2 * (1 - kLeastCorrelation) * rewards_.Variance(0)
             ? spec_.horizon
             : 1;
}

void ReplayBuffer::Emit(Episode& episode, absl::Span<const float> successor,
                        bool terminal) {
  double reward = 0;
  double discount = 1;
  for (const Step& step : episode.waiting) {
    reward += discount * step.reward;
    discount *= spec_.gamma;
  }
  const Step& first = episode.waiting.front();
  const auto write = [&](float* row) {
    row = std::ranges::copy(first.values, row).out;
    *row++ = static_cast<float>(reward);
    *row++ = terminal ? 0 : static_cast<float>(discount);
    std::ranges::copy(successor, row);
  };
  if (!first.demonstrated) write(own_.Append());
  if (first.demonstrated || first.overridden) write(shown_.Append());
  episode.waiting.erase(episode.waiting.begin());
}

void ReplayBuffer::EmitAll(Episode& episode, absl::Span<const float> successor,
                           bool terminal) {
  while (!episode.waiting.empty()) Emit(episode, successor, terminal);
}

void ReplayBuffer::CutOff(Episode& episode) {
  if (episode.waiting.empty()) return;
  if (episode.successor.empty()) {
    // Nobody knows what came of the last step, but the others led to it.
    episode.successor = std::move(episode.waiting.back().values);
    episode.successor.resize(spec_.features);
    episode.waiting.pop_back();
    ++masked_;
  }
  EmitAll(episode, episode.successor, /*terminal=*/false);
}

void ReplayBuffer::ForgetSilentEpisodes() {
  // At most half of them can have been seen since.
  const int64_t recently = seen_ - spec_.episodes / 2;
  for (auto entry = episodes_.begin(); entry != episodes_.end();) {
    if (entry->second.last_seen > recently) {
      ++entry;
      continue;
    }
    CutOff(entry->second);
    entry = episodes_.erase(entry);
  }
}

void ReplayBuffer::Add(const Transition& step, bool is_new) {
  const std::pair key(step.robot, step.demonstrated);
  if (std::ssize(episodes_) >= spec_.episodes && !episodes_.contains(key))
    ForgetSilentEpisodes();
  Episode& episode = episodes_[key];
  episode.last_seen = ++seen_;
  if (!step.follows || episode.waiting.empty()) {
    CutOff(episode);
    episode.discounted_rewards = 0;
  } else {
    const Step& last = episode.waiting.back();
    if (is_new && !step.terminated) {
      rewards_.Add({last.reward, step.reward});
      changes_.Add({(step.reward - last.reward) * (step.reward - last.reward)});
    }
    // The policy gets no credit for what a person makes of its mistakes.
    const int64_t horizon = step.overridden && !last.overridden ? 1 : Horizon();
    while (std::ssize(episode.waiting) >= horizon)
      Emit(episode, step.observation, /*terminal=*/false);
  }

  Step& waiting = episode.waiting.emplace_back(
      Step{{}, step.reward, step.overridden, step.demonstrated});
  waiting.values.resize(spec_.features + spec_.actions);
  std::ranges::copy(
      step.action,
      std::ranges::copy(step.observation, waiting.values.data()).out);
  episode.successor.assign(step.next_observation.begin(),
                           step.next_observation.end());

  double& sum = episode.discounted_rewards;
  sum = spec_.gamma * sum + step.reward;
  if (is_new) returns_.Add({static_cast<float>(sum)});
  largest_return_ = std::max(largest_return_, std::abs(sum));

  if (!step.terminated && !step.truncated) return;
  if (step.terminated) EmitAll(episode, step.observation, /*terminal=*/true);
  CutOff(episode);
  episodes_.erase(key);
}

void ReplayBuffer::Skip(const Transition& step) {
  ++masked_;
  const auto entry = episodes_.find({step.robot, step.demonstrated});
  if (entry == episodes_.end()) return;
  CutOff(entry->second);
  episodes_.erase(entry);
}

void ReplayBuffer::Draw(int64_t rows, Random& random,
                        ReplayBatch& batch) const {
  const int64_t features = spec_.features;
  for (Tensor* tensor : {&batch.observations, &batch.successors}) {
    tensor->shape = {1, rows, features};
    tensor->values.resize(rows * features);
  }
  batch.actions.resize(rows * spec_.actions);
  batch.rewards.resize(rows);
  batch.discounts.resize(rows);
  // A few rows are not worth half of each batch.
  batch.shown = own_.size() == 0 ? rows : std::min(rows / 2, shown_.size());
  for (int64_t i = 0; i < rows; ++i) {
    const Ring& ring = i < batch.shown ? shown_ : own_;
    const float* row = ring.row(random.Below(ring.size()));
    std::copy_n(row, features, &batch.observations.values[i * features]);
    row += features;
    std::copy_n(row, spec_.actions, &batch.actions[i * spec_.actions]);
    row += spec_.actions;
    batch.rewards[i] = *row++;
    batch.discounts[i] = *row++;
    std::copy_n(row, features, &batch.successors.values[i * features]);
  }
}

double ReplayBuffer::ReturnScale() const {
  // A rare reward adds little to the deviation, and would be blown up by it.
  constexpr double kMostDeviations = 5;
  return std::max(std::sqrt(returns_.Variance(0)),
                  largest_return_ / kMostDeviations);
}

void ReplayBuffer::Save(NumberWriter& writer) const {
  writer.Whole(masked_);
  writer.Real(largest_return_);
  for (const Moments* moments : {&returns_, &rewards_, &changes_})
    writer.Sums(*moments);
}

void ReplayBuffer::Restore(NumberReader& reader) {
  masked_ = reader.Count();
  largest_return_ = reader.Real();
  for (Moments* moments : {&returns_, &rewards_, &changes_})
    reader.Sums(*moments);
}

}  // namespace reflexd::learn
