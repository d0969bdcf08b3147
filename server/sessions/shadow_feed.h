#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

#include "core/base/mutex.h"
#include "core/plan/input_rows.h"
#include "server/sessions/step_observer.h"

namespace reflexd {

// What a model's shadow is. Its report starts again when any of this changes.
struct ShadowTarget {
  VersionPtr version;  // Null for no shadow.
  uint64_t serial = 0;
  size_t action_port = 0;

  bool operator==(const ShadowTarget&) const = default;
};

// Copies of live steps, with each session's in order.
struct ShadowSteps {
  struct Step {
    uint64_t session = 0;  // Its Session::key_hash.
    uint64_t number = 0;
    uint64_t key = 0;           // For a shadow that draws noise.
    uint32_t earlier_mark = 0;  // Of the step that it follows; 0 if not said.
    uint32_t mark = 0;
    uint32_t id_start = 0;  // In `ids`.
    uint16_t id_size = 0;
    bool started = false;
    bool follows_action = false;
    // Unset if a uint8 port of the shadow cannot hold its values.
    bool fits = true;
  };

  ShadowTarget target;
  std::vector<Step> steps;
  size_t capacity = 0;         // In steps.
  InputRows inputs;            // A row for each step.
  std::vector<float> actions;  // That each step got.
  std::string ids;
  double seconds = 0;    // That running them should take.
  uint64_t skipped = 0;  // Steps that found no room.
};

// Keeps a model's steps until its shadow runs them. What would be too much, it
// skips, so a step never waits for the shadow. Thread-safe.
class ShadowFeed final : public StepObserver {
 public:
  // Before the snapshot is published.
  void Configure(const ModelSnapshot& snapshot);

  void Observe(const StepJob& job) override;

  // Fills `steps` with those that are waiting, and keeps its old memory for the
  // next ones.
  void Take(ShadowSteps& steps);
  ShadowTarget target() const;

 private:
  bool HasRoom() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::atomic<bool> on_ = false;
  mutable Mutex mutex_;
  ShadowSteps waiting_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reflexd
