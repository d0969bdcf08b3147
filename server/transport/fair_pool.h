#pragma once

#include <functional>
#include <string>

#include "core/base/mutex.h"
#include "core/base/thread_pool.h"
#include "server/transport/turn_queue.h"

namespace reflexd {

// Background threads on which clients take turns, so that a task waits for at
// most one of each other client's. Thread-safe.
class FairPool {
 public:
  FairPool(const std::string& name, int threads)
      : threads_(name, threads, ThreadPool::Priority::kBackground) {}

  void Post(const std::string& client, std::function<void()> task);
  // As TurnQueue::crowded.
  bool crowded() const;

 private:
  std::function<void()> TakeNext();

  mutable Mutex mutex_;
  TurnQueue waiting_ ABSL_GUARDED_BY(mutex_);
  ThreadPool threads_;  // Last, since its destructor runs the waiting tasks.
};

}  // namespace reflexd
