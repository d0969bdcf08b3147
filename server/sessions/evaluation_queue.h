#pragma once

#include <cstdint>
#include <functional>

#include "core/base/mutex.h"
#include "core/base/thread_pool.h"
#include "server/models/evaluation.h"
#include "server/sessions/backlog.h"
#include "server/sessions/fair_queue.h"
#include "server/sessions/share_ledger.h"

namespace reflexd {

// Runs evaluations on threads that steps do not need. Tokens' names take turns,
// and short evaluations never wait behind long ones. Thread-safe. Destroying it
// waits for those that it has accepted.
class EvaluationQueue {
 public:
  EvaluationQueue(int threads, Duration max_queue_time, const Clock& clock);

  // Calls `run`, which runs `evaluation` and tells whether it got to the end:
  // at once, if that is cheap. Refuses it instead when too much is waiting.
  absl::Status Submit(absl::string_view owner, const Evaluation& evaluation,
                      TimePoint deadline, std::function<bool()> run);

 private:
  struct Task {
    QueueLink<Task> link;
    ShareLedger::Account* account;
    int64_t bytes;
    std::function<bool()> run;
  };

  struct SizeClass {
    explicit SizeClass(Duration longest_wait) : backlog(longest_wait) {}

    FairQueue<Task> waiting;  // It owns them.
    Backlog backlog;
    int64_t count = 0;  // Waiting or running.
  };

  SizeClass& ClassOf(bool long_work) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return long_work ? long_ : short_;
  }
  void RunNext(bool long_work);

  const int threads_;
  const Clock& clock_;

  Mutex mutex_;
  SizeClass short_ ABSL_GUARDED_BY(mutex_);
  SizeClass long_ ABSL_GUARDED_BY(mutex_);
  ShareLedger bytes_ ABSL_GUARDED_BY(mutex_);

  ThreadPool short_workers_;
  ThreadPool long_workers_;
};

}  // namespace reflexd
