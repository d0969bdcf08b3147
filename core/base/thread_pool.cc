#include "core/base/thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>
#include <utility>

#include "core/base/give_way.h"

namespace reflexd {
namespace {

// The kernel's sched_attr, which older C libraries lack.
struct SchedulingAttributes {
  uint32_t size = sizeof(SchedulingAttributes);
  uint32_t policy = 0;
  uint64_t flags = 0;
  int32_t nice = 0;
  uint32_t priority = 0;
  uint64_t runtime = 0;
  uint64_t deadline = 0;
  uint64_t period = 0;
};

void LowerThisThread(ThreadPool::Priority priority) {
  // On Linux a thread has a niceness of its own, and 0 names the caller.
  setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, getpid()) + 10);
  // A batch thread that wakes up interrupts nobody, not even the event loop
  // that woke it. A thread that yields may forfeit the rest of its slice, so
  // the slice is short. Linux ignores its length before 6.12.
  const SchedulingAttributes batch{
      .policy = SCHED_BATCH,
      .nice = getpriority(PRIO_PROCESS, 0),
      .runtime = std::chrono::nanoseconds(kLowPrioritySlice).count()};
  syscall(SYS_sched_setattr, 0, &batch, 0);
  if (const sched_param none{}; priority == ThreadPool::Priority::kIdle) {
    sched_setscheduler(0, SCHED_IDLE, &none);
  }
}

}  // namespace

ThreadPool::ThreadPool(const std::string& name, int threads,
                       Priority priority) {
  for (int i = 0; i < threads; ++i) {
    threads_.emplace_back([this, priority] {
      SetPriority(priority);
      Work();
    });
    pthread_setname_np(threads_.back().native_handle(),
                       name.substr(0, 15).c_str());
  }
}

void ThreadPool::SetPriority(Priority priority) {
  if (priority != Priority::kNormal) LowerThisThread(priority);
  // A thread may also have inherited a low priority from the one that made it.
  if (priority != Priority::kNormal ||
      sched_getscheduler(0) != sched_getscheduler(getpid())) {
    this_threads_slice.emplace();
  }
}

ThreadPool::~ThreadPool() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::Post(std::function<void()> task) {
  {
    const MutexLock lock(mutex_);
    tasks_.push_back(std::move(task));
  }
  wake_.notify_one();
}

void ThreadPool::Work() {
  while (true) {
    std::function<void()> task;
    {
      const MutexLock lock(mutex_);
      while (tasks_.empty() && !stopping_) wake_.wait(mutex_);
      if (tasks_.empty()) return;
      task = std::move(tasks_.front());
      tasks_.pop_front();
    }
    task();
  }
}

}  // namespace reflexd
