#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "core/plan/port_buffers.h"
#include "reflex/stored/records.pb.h"
#include "server/sessions/shadow_feed.h"

namespace reflexd {

// Runs one shadow on copies of live steps, and sums up how its actions differ
// from those that the robots got. It owns a state for each session, in the
// shadow version's slab. Not thread-safe.
class ShadowRunner {
 public:
  explicit ShadowRunner(ShadowTarget target);
  ~ShadowRunner();
  ShadowRunner(const ShadowRunner&) = delete;

  const ShadowTarget& target() const { return target_; }
  const reflex::stored::ShadowTally& tally() const { return tally_; }

  // `guards`, which may be null, bound its actions as they bound the robots'.
  void Run(const ShadowSteps& steps, const Guards* guards, TimePoint now);
  void ForgetIdleSince(TimePoint time);

 private:
  // A state, with the mark and the action of the live step that led to it.
  struct Point {
    Slot slot = kInitialSlot;
    uint32_t mark = 0;
    std::vector<float> action;  // Only while its change is bounded.
  };

  // A robot that gives up on a step goes on from the one before, so the shadow
  // keeps both.
  struct Follower {
    Point before;
    Point after;
    uint64_t number = 0;  // Of the last step.
    bool lost = true;     // The shadow has missed a step of this episode.
    uint64_t batch = 0;   // The last that it was in.
    TimePoint last_used;
  };

  struct Row {
    const ShadowSteps::Step* step;
    const float* action;  // That the robot got.
    Follower* follower;
  };

  // Null if there is no room for another.
  Follower* FollowerOf(const ShadowSteps::Step& step);
  // Makes `before` the point that the step goes on from, if the shadow has it.
  static bool Rewind(const ShadowSteps::Step& step, Follower& follower);
  void RunBatch(const ShadowSteps& steps, const Guards* guards);
  absl::Status Compute(const ShadowSteps& steps);
  void Guard(size_t index, const Guards& guards, float* action);
  void Compare(const ShadowSteps& steps, const Row& row, const float* action);

  const ShadowTarget target_;
  const Plan& plan_;
  const int64_t action_size_;
  const size_t max_followers_;
  absl::node_hash_map<uint64_t, Follower> followers_;
  reflex::stored::ShadowTally tally_;
  double largest_ = 0;

  uint64_t batch_ = 1;
  std::vector<Row> rows_;
  InputRows gathered_;
  BoundInputs inputs_;  // It points into `gathered_`.
  PortBuffers outputs_;
  std::vector<uint8_t> finite_;
  std::vector<float> pose_;
};

}  // namespace reflexd
