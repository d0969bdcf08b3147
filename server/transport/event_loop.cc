#include "server/transport/event_loop.h"

#include <pthread.h>

#include <utility>

namespace reflexd {
namespace {

thread_local const EventLoop* current_loop = nullptr;

}  // namespace

EventLoop::EventLoop(std::unique_ptr<grpc::ServerCompletionQueue> queue)
    : queue_(std::move(queue)), thread_([this] { Run(); }) {}

void EventLoop::Stop() {
  Post([this] { Release(); });
  thread_.join();
}

bool EventLoop::IsCurrentThread() const { return current_loop == this; }

void EventLoop::Post(std::function<void()> task) {
  const MutexLock lock(mutex_);
  posted_.push_back(std::move(task));
  if (posted_.size() == 1) {
    wake_.Set(queue_.get(), gpr_inf_past(GPR_CLOCK_MONOTONIC), woken_.tag());
  }
}

void EventLoop::AfterReadyEvents(const void* asker,
                                 std::function<void()> task) {
  if (std::exchange(last_asker_, asker) == asker) return task();
  postponed_.push_back(std::move(task));
}

void EventLoop::Release() {
  if (--holds_ == 0) queue_->Shutdown();
}

void EventLoop::Run() {
  current_loop = this;
  pthread_setname_np(pthread_self(), "reflexd-rpc");
  void* tag = nullptr;
  bool ok = false;
  while (queue_->Next(&tag, &ok)) {
    static_cast<Event*>(tag)->Fire(ok);
    if (!postponed_.empty()) RunPostponed();
  }
}

void EventLoop::RunPostponed() {
  // A message makes two. More would add to the first one's wait, and little to
  // a batch's efficiency.
  constexpr int kMostEvents = 32;
  void* tag = nullptr;
  bool ok = false;
  for (int i = 0;
       i < kMostEvents &&
       queue_->AsyncNext(&tag, &ok, gpr_inf_past(GPR_CLOCK_MONOTONIC)) ==
           grpc::CompletionQueue::GOT_EVENT;
       ++i) {
    static_cast<Event*>(tag)->Fire(ok);
  }
  for (const auto& task : postponed_) task();
  postponed_.clear();
}

void EventLoop::RunPosted(bool /*ok*/) {
  {
    const MutexLock lock(mutex_);
    running_.swap(posted_);
  }
  for (const auto& task : running_) task();
  running_.clear();
}

}  // namespace reflexd
