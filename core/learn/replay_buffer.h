#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "core/base/random.h"
#include "core/layers/statistics.h"
#include "core/learn/algorithm.h"
#include "core/learn/numbers.h"

namespace reflexd::learn {

// Rows that an update learns from. Each spans one step or several.
struct ReplayBatch {
  Tensor observations;  // [1, rows, features], like the next.
  Tensor successors;
  std::vector<float> actions;
  std::vector<float> rewards;    // The discounted sum over the row's steps.
  std::vector<float> discounts;  // Of the successor's value; 0 at a true end.
  int64_t shown = 0;             // This many rows, the first, are a person's.
};

struct ReplaySpec {
  int64_t features = 0;
  int64_t actions = 0;
  int64_t own_rows = 0;
  int64_t shown_rows = 0;  // For demonstrations and interventions.
  int64_t episodes = 0;    // That may be under way at once.
  int64_t horizon = 1;     // The most steps in a row.
  double gamma = 0;

  int64_t RowBytes() const;
  int64_t EpisodeBytes() const;
  int64_t Bytes() const;
};

// Joins each robot's transitions into rows, and keeps the latest of them. As in
// RLPD and HIL-SERL, what a person has shown is kept apart, and gives half of
// each batch.
class ReplayBuffer {
 public:
  explicit ReplayBuffer(const ReplaySpec& spec);

  // Its sizes must be the spec's, and its values finite. One from before a
  // restart is not new, since the statistics have counted it.
  void Add(const Transition& step, bool is_new = true);
  // Stands for a transition that is of no use, and cuts its episode off.
  void Skip(const Transition& step);

  bool empty() const { return own_.size() + shown_.size() == 0; }
  // With replacement. It must not be empty.
  void Draw(int64_t rows, Random& random, ReplayBatch& batch) const;

  // Transitions that became no row, mostly for want of a successor.
  int64_t masked() const { return masked_; }
  // How much the discounted sums of the rewards so far vary; 0 if all were 0.
  double ReturnScale() const;

  // All but the rows.
  void Save(NumberWriter& writer) const;
  void Restore(NumberReader& reader);

 private:
  // A row is its observation, action, reward, discount and successor. Memory
  // is taken as rows arrive.
  class Ring {
   public:
    Ring(int64_t capacity, int64_t width)
        : capacity_(capacity), width_(width) {}

    int64_t size() const { return std::min(added_, capacity_); }
    const float* row(int64_t index) const;
    float* Append();

   private:
    static constexpr int64_t kBlockRows = 256;

    int64_t capacity_;
    int64_t width_;
    int64_t added_ = 0;
    std::vector<std::vector<float>> blocks_;
  };

  struct Step {
    std::vector<float> values;  // The observation, and then the action.
    float reward = 0;
    bool overridden = false;
    bool demonstrated = false;
  };

  struct Episode {
    std::vector<Step> waiting;     // For their rows, the oldest first.
    std::vector<float> successor;  // Of the last step, if it was told.
    double discounted_rewards = 0;
    int64_t last_seen = 0;
  };

  // The steps that a new row spans.
  int64_t Horizon() const;
  // Makes a row of all waiting steps, and stops the oldest from waiting.
  void Emit(Episode& episode, absl::Span<const float> successor, bool terminal);
  void EmitAll(Episode& episode, absl::Span<const float> successor,
               bool terminal);
  void CutOff(Episode& episode);
  void ForgetSilentEpisodes();

  ReplaySpec spec_;
  Ring own_;
  Ring shown_;
  // A file's robots are numbered apart from the sessions.
  std::map<std::pair<uint64_t, bool>, Episode> episodes_;
  int64_t seen_ = 0;
  int64_t masked_ = 0;
  Moments returns_{1};
  double largest_return_ = 0;
  // Of pairs of neighbouring rewards: their values, and their squared change.
  Moments rewards_{1};
  Moments changes_{1};
};

}  // namespace reflexd::learn
