#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>

#include "core/base/mutex.h"
#include "core/base/thread_pool.h"

namespace reflexd {

// Background threads on which clients take turns, so that a task waits for at
// most one of each other client's. Thread-safe.
class FairPool {
 public:
  FairPool(const std::string& name, int threads)
      : threads_(name, threads, ThreadPool::Priority::kBackground) {}

  void Post(const std::string& client, std::function<void()> task);

 private:
  using Queues = std::map<std::string, std::deque<std::function<void()>>>;

  std::function<void()> TakeNext();

  Mutex mutex_;
  Queues queues_ ABSL_GUARDED_BY(mutex_);  // None is empty.
  std::deque<Queues::iterator> turns_ ABSL_GUARDED_BY(mutex_);
  ThreadPool threads_;  // Last, since its destructor runs the waiting tasks.
};

}  // namespace reflexd
