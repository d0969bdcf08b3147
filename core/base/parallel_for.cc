#include "core/base/parallel_for.h"

#include <pthread.h>

#include "core/base/give_way.h"

namespace reflexd {
namespace {

// Loops tend to follow each other within microseconds, and waking from a sleep
// takes tens of them. So a thread polls briefly first, giving way to any other.
template <typename Condition>
void PollBriefly(Condition done) {
  for (int i = 0; i < 200 && !done(); ++i) std::this_thread::yield();
}

}  // namespace

ParallelFor::ParallelFor(int threads, ThreadPool::Priority priority) {
  for (int i = 1; i < threads; ++i) {
    helpers_.emplace_back([this, priority] {
      ThreadPool::SetPriority(priority);
      Help();
    });
    pthread_setname_np(helpers_.back().native_handle(), "reflexd-helper");
  }
}

ParallelFor::~ParallelFor() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  begun_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void ParallelFor::Loop::Drain() {
  for (int64_t i = next++; i < count; i = next++) {
    GiveWay();
    task(i);
  }
}

void ParallelFor::Run(int64_t count, absl::FunctionRef<void(int64_t)> task) {
  Loop loop{task, count};
  if (count < 2 || helpers_.empty() || busy_.exchange(true)) {
    return loop.Drain();
  }
  {
    const MutexLock lock(mutex_);
    loop_ = &loop;
    ++loops_;
  }
  begun_.notify_all();
  loop.Drain();
  PollBriefly([&] { return helping_ == 0; });
  {
    const MutexLock lock(mutex_);
    loop_ = nullptr;
    while (helping_ > 0) left_.wait(mutex_);
  }
  busy_ = false;
}

void ParallelFor::Help() {
  uint64_t seen = 0;
  while (true) {
    Loop* loop = nullptr;
    {
      const MutexLock lock(mutex_);
      while (loops_ == seen && !stopping_) begun_.wait(mutex_);
      if (stopping_) return;
      seen = loops_;
      loop = loop_;
      if (loop != nullptr) ++helping_;
    }
    if (loop != nullptr) {
      loop->Drain();
      const MutexLock lock(mutex_);
      if (--helping_ == 0) left_.notify_one();
    }
    PollBriefly([&] { return loops_ != seen; });
  }
}

}  // namespace reflexd
