#pragma once

#include <functional>
#include <thread>
#include <utility>

#include "core/base/mutex.h"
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

}  // namespace reflexd
