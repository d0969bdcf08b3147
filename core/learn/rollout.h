#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "core/learn/algorithm.h"

namespace reflexd::learn {

// A table of floats with a line for each row of a Rollout.
class Lines {
 public:
  explicit Lines(int64_t width = 0) : width_(width) {}

  int64_t width() const { return width_; }
  absl::Span<float> operator[](int64_t row) {
    return {values_.data() + row * width_, static_cast<size_t>(width_)};
  }
  absl::Span<const float> operator[](int64_t row) const {
    return {values_.data() + row * width_, static_cast<size_t>(width_)};
  }
  absl::Span<float> all() { return absl::MakeSpan(values_); }

  void Reserve(int64_t rows) { values_.reserve(rows * width_); }
  void Resize(int64_t rows) { values_.resize(rows * width_); }
  void Append(absl::Span<const float> line) {
    values_.insert(values_.end(), line.begin(), line.end());
  }

 private:
  int64_t width_;
  std::vector<float> values_;
};

// The transitions of one round of PPO, in the order of their arrival. Each
// robot's rows form a chain, so robots may step at any rates.
class Rollout {
 public:
  static constexpr int32_t kNone = -1;

  struct Layout {
    int64_t observation_size = 0;
    std::vector<float> initial_state;
    bool keeps_changes = false;
    int64_t capacity = 0;  // In rows.
  };

  struct Row {
    uint64_t robot = 0;
    uint64_t revision = 0;
    uint64_t step_key = 0;
    int32_t next = kNone;  // The row of the next observation. It lies later.
    float reward = 0;
    // If not, the row only shows where the row before it led.
    bool is_step = true;
    bool learns = true;
    bool has_state = false;
    bool terminated = false;
    bool waits = false;  // For the robot's next transition.

    // These are filled in when the round begins.
    float acting_log_probability = 0;  // By the weights that acted.
    float first_log_probability = 0;   // By those that the round begins with.
    float value = 0;
    float advantage = 0;
  };

  explicit Rollout(Layout layout);
  static int64_t BytesPerRow(const Layout& layout);

  // `is_known` says whether the weights that acted are still at hand. Returns
  // whether the transition can be learned from. Its sizes must be right.
  bool Add(const Transition& transition, bool is_known);
  // Empties `next`, and hands it the rows that wait. Those that acted before
  // `oldest_revision` stay, and their episodes count as cut off.
  void PassOn(uint64_t oldest_revision, Rollout& next);

  int64_t size() const { return std::ssize(rows); }
  bool is_full() const { return size() + 2 > layout_.capacity; }
  // The transitions that were added and can be learned from.
  int64_t learnable() const { return learnable_; }
  // The most robots that were in an episode at once.
  int64_t robots() const { return robots_; }

  std::vector<Row> rows;
  Lines observations;
  Lines states;   // Before the step.
  Lines changes;  // Of the observation, since the step before.

 private:
  int32_t Append(Row row, int32_t previous, absl::Span<const float> observation,
                 absl::Span<const float> state);

  Layout layout_;
  absl::flat_hash_map<uint64_t, int32_t> waiting_;  // By robot.
  int64_t learnable_ = 0;
  int64_t robots_ = 0;
};

// Generalized advantage estimation, from the rows' values. A chain that breaks
// off is continued by its last value.
void EstimateAdvantages(double gamma, double lambda,
                        absl::Span<Rollout::Row> rows);

// Gives the advantages of the rows that learn a mean of 0 and a stddev of 1.
void StandardizeAdvantages(absl::Span<Rollout::Row> rows);

// Some steps of one robot, along Row::next. They run from the first one's
// state.
struct Stretch {
  int32_t first = 0;
  int32_t steps = 1;
};

// Covers the rows that learn, and no others.
std::vector<Stretch> CutIntoStretches(absl::Span<const Rollout::Row> rows,
                                      int64_t most_steps);

}  // namespace reflexd::learn
