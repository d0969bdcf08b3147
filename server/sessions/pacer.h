#pragma once

#include <atomic>
#include <functional>
#include <vector>

#include "core/base/thread_pool.h"
#include "server/observe/clock.h"

namespace reflexd {

// Keeps simulators' steps waiting while a learner is busy, with no thread for
// each. Thread-safe. Destroying it lets them all go on.
class Pacer {
 public:
  // For a step without a deadline, or with a far one.
  static constexpr std::chrono::seconds kLongestHold{60};

  // How long a step that has `time_left` may be held.
  static Duration LimitFor(Duration time_left);

  Pacer();
  ~Pacer() { Stop(); }

  // Calls `go_on` once, on the pacer's thread, when `busy` is false or `limit`
  // has passed. `busy` must last until then. Returns false, and calls nothing,
  // if there is no need to wait.
  bool Hold(const std::atomic<bool>& busy, Duration limit,
            std::function<void()> go_on);
  // Call it after clearing a `busy`.
  void Wake();
  // Returns once all held steps have gone on. It holds none after that.
  void Stop();

 private:
  struct Held {
    const std::atomic<bool>* busy;
    TimePoint until;
    std::function<void()> go_on;
  };

  void Run();

  Mutex mutex_;
  CondVar changed_;
  std::vector<Held> held_ ABSL_GUARDED_BY(mutex_);  // Oldest first.
  TimePoint wakes_at_ ABSL_GUARDED_BY(mutex_) = kNever;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  ThreadPool thread_{"reflexd-pacer", 1};  // Last, since it uses the rest.
};

}  // namespace reflexd
