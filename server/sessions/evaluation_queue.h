#pragma once

#include <cstdint>
#include <functional>

#include "core/base/mutex.h"
#include "core/base/thread_pool.h"
#include "server/models/evaluation.h"
#include "server/sessions/backlog.h"

namespace reflexd {

// Runs evaluations on threads that steps do not need. Thread-safe. Destroying
// it waits for those that it has accepted.
class EvaluationQueue {
 public:
  EvaluationQueue(int threads, Duration max_queue_time, const Clock& clock)
      : threads_(threads),
        clock_(clock),
        backlog_(max_queue_time),
        workers_("reflexd-eval", threads, ThreadPool::Priority::kBackground) {}

  // Calls `run`, which runs `evaluation` and tells whether it got to the end:
  // at once, if that is cheap. Refuses it instead when too much is waiting.
  absl::Status Submit(const Evaluation& evaluation, TimePoint deadline,
                      std::function<bool()> run);

 private:
  const int threads_;
  const Clock& clock_;

  Mutex mutex_;
  Backlog backlog_ ABSL_GUARDED_BY(mutex_);
  int64_t count_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;

  ThreadPool workers_;
};

}  // namespace reflexd
