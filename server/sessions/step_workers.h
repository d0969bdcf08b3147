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

// The threads that run batches of steps. A slow model has its own, at a lower
// priority, so that no control loop waits for it. Thread-safe.
class StepWorkers {
 public:
  static constexpr double kSlowRowSeconds = 1e-3;

  explicit StepWorkers(int threads)
      : quick_("reflexd-step", threads),
        slow_("reflexd-slow", threads, ThreadPool::Priority::kBackground) {}

  // A batch may post the next to either pool, so neither can go first.
  ~StepWorkers() {
    while (unfinished_ > 0) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

  // `row_seconds` is what the model takes for one row. `batch` must end by
  // calling Finished.
  void Post(double row_seconds, std::function<void()> batch) {
    ++unfinished_;
    (row_seconds > kSlowRowSeconds ? slow_ : quick_).Post(std::move(batch));
  }
  void Finished() { --unfinished_; }

 private:
  std::atomic<int64_t> unfinished_ = 0;
  ThreadPool quick_;
  ThreadPool slow_;
};

}  // namespace reflexd
