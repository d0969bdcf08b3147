#pragma once

#include <pthread.h>

#include <functional>
#include <thread>
#include <utility>

#include "core/base/mutex.h"
#include "core/base/thread_pool.h"
#include "server/observe/clock.h"

namespace reflexd {

// Runs `task` after each `period`, until the thread is destroyed.
inline std::jthread Repeat(Duration period, std::function<void()> task) {
  return std::jthread(
      [period, task = std::move(task)](const std::stop_token& stop) {
        Mutex mutex;
        CondVar stopped;
        const MutexLock lock(mutex);
        while (!stopped.wait_for(mutex, stop, period,
                                 [&] { return stop.stop_requested(); })) {
          task();
        }
      });
}

// The same, on a thread of low priority that shows as `name`.
inline std::jthread RepeatInBackground(const char* name, Duration period,
                                       std::function<void()> task) {
  return Repeat(period, [name, task = std::move(task), first = true]() mutable {
    if (std::exchange(first, false)) {
      pthread_setname_np(pthread_self(), name);
      ThreadPool::SetPriority(ThreadPool::Priority::kBackground);
    }
    task();
  });
}

}  // namespace reflexd
