#pragma once

#include <deque>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "core/base/mutex.h"

namespace reflexd {

// A fixed set of threads that run tasks in the order given. Thread-safe.
class ThreadPool {
 public:
  // A background thread gets a smaller share of the processor. An idle one gets
  // only what is left over, so it must hold no lock that steps need.
  enum class Priority { kNormal, kBackground, kIdle };

  // `name` shows in top and in debuggers; Linux keeps 15 characters.
  ThreadPool(const std::string& name, int threads,
             Priority priority = Priority::kNormal);
  // Runs every task still queued, and those that they queue.
  ~ThreadPool();

  void Post(std::function<void()> task);

  // Of the calling thread, and of those that it starts.
  static void SetPriority(Priority priority);

 private:
  void Work();

  Mutex mutex_;
  CondVar wake_;
  std::deque<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> threads_;
};

}  // namespace reflexd
