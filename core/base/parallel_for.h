#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/base/mutex.h"
#include "core/base/thread_pool.h"

namespace reflexd {

// Threads that help a caller through one loop at a time. Thread-safe: a second
// caller runs its loop alone and so waits for nobody. A loop allocates nothing.
class ParallelFor {
 public:
  // `threads` counts the caller.
  explicit ParallelFor(int threads, ThreadPool::Priority priority = {});
  ~ParallelFor();

  int threads() const { return static_cast<int>(helpers_.size()) + 1; }

  // Returns when task(i) has run for each i below `count`, in any order.
  void Run(int64_t count, absl::FunctionRef<void(int64_t)> task);

 private:
  struct Loop {
    absl::FunctionRef<void(int64_t)> task;
    int64_t count;
    std::atomic<int64_t> next = 0;

    void Drain();
  };

  void Help();

  std::atomic<bool> busy_ = false;
  Mutex mutex_;
  CondVar begun_;
  CondVar left_;
  Loop* loop_ ABSL_GUARDED_BY(mutex_) = nullptr;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  // These two change under the mutex, and are polled without it.
  std::atomic<uint64_t> loops_ = 0;
  std::atomic<int> helping_ = 0;
  std::vector<std::thread> helpers_;
};

}  // namespace reflexd
