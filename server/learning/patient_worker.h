#pragma once

#include <functional>

#include "absl/status/status.h"
#include "core/base/thread_pool.h"
#include "server/observe/clock.h"

namespace reflexd {

// Runs a learner's arithmetic on a thread of idle priority. Where other work
// leaves that thread next to nothing, robots' experience would go stale, so
// the caller then does the work itself for a while. Not thread-safe.
class PatientWorker {
 public:
  // Returns when `work` has.
  absl::Status Run(const std::function<absl::Status()>& work);

 private:
  // Work that the idle thread has begun cannot be taken back, and under load a
  // few milliseconds of it can last for many seconds.
  bool PassesTrial();

  ThreadPool idle_{"reflexd-train", 1, ThreadPool::Priority::kIdle};
  // Of the idle thread, since it was last judged.
  Duration waited_for_{};
  Duration worked_{};
  bool is_trusted_ = false;
  TimePoint next_trial_;  // Unless it is trusted.
};

}  // namespace reflexd
