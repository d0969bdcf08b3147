#include "server/rpc/event_loop.h"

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

void EventLoop::Release() {
  if (--holds_ == 0) queue_->Shutdown();
}

void EventLoop::Run() {
  current_loop = this;
  pthread_setname_np(pthread_self(), "reflexd-rpc");
  void* tag = nullptr;
  bool ok = false;
  while (queue_->Next(&tag, &ok)) static_cast<Event*>(tag)->Fire(ok);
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
