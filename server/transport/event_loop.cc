#include "server/transport/event_loop.h"

#include <pthread.h>

#include <utility>

namespace reflexd {
namespace {

// The requests that one client may start before others get their turn.
constexpr int kLongestClientRun = 32;
// The requests that may start before the loop looks at how many more there are.
constexpr int kLongestRun = 128;
// While no more than these clients are waiting, a further one goes first.
constexpr size_t kFewClients = 8;

thread_local const EventLoop* current_loop = nullptr;

}  // namespace

EventLoop::EventLoop(std::unique_ptr<grpc::ServerCompletionQueue> queue,
                     Duration spin)
    : queue_(std::move(queue)), spin_(spin), thread_([this] { Run(); }) {}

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
    RunWaitingTasks();
    if (poll_until_) PollForLoneStream();
  }
}

void EventLoop::RunWaitingTasks() {
  if (!postponed_.empty()) RunPostponed();
  while (!yielded_.empty()) RunYielded();
}

void EventLoop::PollForLoneStream() {
  while (poll_until_) {
    if (FireReadyEvent()) {
      RunWaitingTasks();
    } else if (Clock().Now() >= *poll_until_) {
      // The client may be waiting for this very core.
      requests_not_to_poll_for_ = 16;
      poll_until_.reset();
    }
  }
}

void EventLoop::NoteLoneRequest() {
  if (spin_ == Duration::zero()) return;
  if (requests_not_to_poll_for_ > 0 && --requests_not_to_poll_for_ > 0) return;
  const TimePoint now = Clock().Now();
  if (now - std::exchange(last_lone_request_, now) < spin_ || poll_until_)
    poll_until_ = now + spin_;
}

bool EventLoop::FireReadyEvent() {
  void* tag = nullptr;
  bool ok = false;
  if (queue_->AsyncNext(&tag, &ok, gpr_inf_past(GPR_CLOCK_MONOTONIC)) !=
      grpc::CompletionQueue::GOT_EVENT) {
    return false;
  }
  static_cast<Event*>(tag)->Fire(ok);
  return true;
}

void EventLoop::RunPostponed() {
  // A message makes two. More would add to the first one's wait, and little to
  // a batch's efficiency.
  constexpr int kMostEvents = 32;
  for (int i = 0; i < kMostEvents; ++i) {
    if (!FireReadyEvent()) break;
  }
  for (const auto& task : postponed_) task();
  postponed_.clear();
}

bool EventLoop::MustYield(const std::string& client, const void* call) {
  if (yielded_.clients() > kFewClients || yielded_.Has(client)) return true;
  // A lone stream has one request at a time, so it makes no queue.
  if (std::exchange(last_call_, call) == call) {
    NoteLoneRequest();
    return false;
  }
  poll_until_.reset();
  if (client != last_client_) {
    last_client_ = client;
    client_run_ = 0;
  }
  return ++client_run_ > kLongestClientRun || ++run_ > kLongestRun;
}

void EventLoop::RunYielded() {
  // gRPC reads the sockets only when it has no event ready, so many are taken.
  constexpr int kMostEvents = 1024;
  // It also reports no event after a wake-up, and after reading a socket that
  // held no whole request, though other sockets may be ready.
  constexpr int kMostMisses = 4;
  for (int i = 0, misses = 0; i < kMostEvents && misses < kMostMisses; ++i) {
    misses = FireReadyEvent() ? 0 : misses + 1;
    if (!postponed_.empty()) RunPostponed();
  }
  running_yielded_ = true;
  for (int i = 0; i < kLongestClientRun && !yielded_.empty(); ++i) {
    yielded_.Pop()();
  }
  running_yielded_ = false;
  run_ = 0;
  client_run_ = 0;
  if (!postponed_.empty()) RunPostponed();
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
