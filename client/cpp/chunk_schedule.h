#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "reflex/v1/inference.pb.h"

namespace reflexd::client {

struct Chunk {
  std::vector<float> actions;  // Row i is for i ticks after the observation.
  int64_t action_size = 1;
  uint64_t version = 0;
  reflex::v1::ChunkTerms
      terms;  // Each bound has `action_size` values, or none.

  int64_t ticks() const { return std::ssize(actions) / action_size; }
};

// Which action of which chunk a tick of one episode gets, and when to ask for
// the next chunk. It reads no clock: times are seconds on any steady one.
// tests/data/chunk_rules.json states the rules, for every client.
//
// Each step calls Advance, then Ask if it wants a chunk, and then Action. Each
// Ask is followed, then or between later steps, by Accept or Fail.
//
// The clock says which tick it is: the nearest one, counted from the
// observation of the newest chunk. So a late loop skips actions, and one that
// catches up does not run ahead. The first chunk counts from its arrival, since
// the robot has waited. Without a rate, each action that is given makes a tick.
class ChunkSchedule {
 public:
  ChunkSchedule(std::optional<double> rate, bool blends, int64_t history);

  // Gives how many ticks of the history this step's observation stands for.
  absl::StatusOr<int64_t> Advance(double now);
  bool WantsChunk() const;
  void Ask(double now) { asked_ = {now, tick_}; }
  void Accept(Chunk chunk, double arrived);
  // After a refusal, what is left of the plan is not played.
  void Fail(absl::Status error);
  absl::StatusOr<absl::Span<const float>> Action();

  bool started() const { return !delays_.empty(); }
  // Whether a step that asks must wait for the reply.
  bool waits() const { return !rate_ || !started(); }
  // The seconds after which a reply would have no action left to play.
  double patience() const;
  double delay() const;
  int64_t tick() const { return tick_; }
  int64_t actions_left() const;  // After this tick's.
  uint64_t version() const { return plan_.version; }
  bool clamped() const { return clamped_; }

 private:
  struct Moment {
    double time = 0;
    int64_t tick = 0;
  };

  void FadeIn(Chunk& chunk, int64_t first_tick) const;
  absl::Status Give(absl::Span<const float> planned);

  std::optional<double> rate_;
  bool blends_;
  int64_t history_;

  int64_t tick_ = 0;
  double began_ = 0;
  int64_t steps_ = 0;
  int64_t unbroken_ticks_ = 0;  // The latest in a row that had a step.
  std::optional<Moment> asked_;
  std::deque<double> delays_;

  Chunk plan_;  // The newest chunk, blended. It starts at the origin's tick.
  Moment origin_;
  int64_t end_ = 0;  // The first tick without an action.
  absl::Status failure_;

  std::vector<float> given_;
  int64_t given_tick_ = -1;
  uint64_t given_ports_ = 0;
  bool clamped_ = false;
};

}  // namespace reflexd::client
