#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>
#include <utility>

#include "core/base/thread_pool.h"
#include "server/lifecycle/transfer.h"

namespace reflexd {

// Background threads for calls that may wait, with a limit on the memory of the
// calls that wait for them. Thread-safe.
class WorkQueue {
 public:
  WorkQueue(const std::string& name, int threads)
      : threads_(name, threads, ThreadPool::Priority::kBackground) {}

  MemoryBudget& room() { return room_; }

  // Tasks with the same `key` run in order, one at a time, so those that wait
  // their turn take no thread from other keys. An empty key sets no order.
  void Post(const std::string& key, std::function<void()> task) {
    if (key.empty()) return threads_.Post(std::move(task));
    const MutexLock lock(mutex_);
    const auto [line, idle] = waiting_.try_emplace(key);
    line->second.push_back(std::move(task));
    if (idle) threads_.Post([this, key] { RunNext(key); });
  }

 private:
  void RunNext(const std::string& key) {
    std::function<void()> task;
    {
      const MutexLock lock(mutex_);
      auto& line = waiting_.at(key);
      task = std::move(line.front());
      line.pop_front();
    }
    task();
    const MutexLock lock(mutex_);
    if (waiting_.at(key).empty()) {
      waiting_.erase(key);
    } else {
      threads_.Post([this, key] { RunNext(key); });
    }
  }

  MemoryBudget room_{int64_t{256} << 20};
  Mutex mutex_;
  // It has a key for as long as one of that key's tasks runs or waits.
  std::map<std::string, std::deque<std::function<void()>>> waiting_
      ABSL_GUARDED_BY(mutex_);
  ThreadPool threads_;  // Last, since its tasks use the rest until it is gone.
};

}  // namespace reflexd
