#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <thread>
#include <utility>

#include "core/base/thread_pool.h"

namespace reflexd {

// Work expected to take less than this runs on the thread that received it,
// because handing it over would cost about as much.
inline constexpr double kInlineSeconds = 100e-6;
// The same, on a thread that has nobody else to serve. A newcomer waits for it.
inline constexpr double kAloneSeconds = 2e-3;
// No control loop should wait behind work that takes longer than this.
inline constexpr double kLongWorkSeconds = 10e-3;

// The threads that run batches of steps. Slow models and large jobs have their
// own, at a lower priority, so that no control loop waits for them.
// Thread-safe.
class StepWorkers {
 public:
  enum class Pace { kQuick, kSlow };

  explicit StepWorkers(int threads)
      : quick_("reflexd-step", threads),
        slow_("reflexd-slow", threads, ThreadPool::Priority::kBackground) {}

  // A batch may post the next to either pool, so neither can go first.
  ~StepWorkers() {
    while (unfinished_ > 0) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

  // `task` must end by calling Finished.
  void Post(Pace pace, std::function<void()> task) {
    ++unfinished_;
    (pace == Pace::kSlow ? slow_ : quick_).Post(std::move(task));
  }
  void Finished() { --unfinished_; }

 private:
  std::atomic<int64_t> unfinished_ = 0;
  ThreadPool quick_;
  ThreadPool slow_;
};

}  // namespace reflexd
