#pragma once

#include <grpcpp/alarm.h>
#include <grpcpp/completion_queue.h>

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "core/base/mutex.h"

namespace reflexd {

// The tag of a gRPC operation: what to do when it completes.
class Event {
 public:
  virtual void Fire(bool ok) = 0;

 protected:
  ~Event() = default;
};

// An Event that calls a member function.
template <typename Owner, void (Owner::*kMember)(bool)>
class MemberEvent final : public Event {
 public:
  explicit MemberEvent(Owner* owner) : owner_(owner) {}
  void Fire(bool ok) override { (owner_->*kMember)(ok); }
  void* tag() { return static_cast<Event*>(this); }

 private:
  Owner* owner_;
};

// A thread and its completion queue. A call lives on one loop, and only that
// loop's thread starts its operations.
class EventLoop {
 public:
  explicit EventLoop(std::unique_ptr<grpc::ServerCompletionQueue> queue);

  // Waits for every hold to be released, and ends the thread. Call it once,
  // after shutting the gRPC server down.
  void Stop();

  grpc::ServerCompletionQueue* queue() { return queue_.get(); }
  bool IsCurrentThread() const;

  // Runs `task` on the loop's thread. Thread-safe.
  void Post(std::function<void()> task);

  // Runs `task` once no event is ready, or after a few of them. An `asker` that
  // also asked last seems to be alone, so its task runs at once. Only on the
  // loop's thread.
  void AfterReadyEvents(const void* asker, std::function<void()> task);

  // Runs `task`, which starts on a request of `client`'s `call`: at once,
  // unless that client has just had a long run of them. Then the task waits
  // while the loop looks for other clients' requests. Only on the loop's
  // thread.
  template <typename Task>
  void TakeTurn(const std::string& client, const void* call, Task task) {
    if (!MustYield(client, call)) return task();
    yielded_[client].emplace_back(std::move(task));
  }

  // Keep the loop running while a call is alive. Only on the loop's thread.
  void Hold() { ++holds_; }
  void Release();

 private:
  void Run();
  // Returns whether an event was ready.
  bool FireReadyEvent();
  void RunPostponed();
  bool MustYield(const std::string& client, const void* call);
  void RunYielded();
  void RunPosted(bool ok);

  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  int holds_ = 1;  // Stop releases the first.

  const void* last_asker_ = nullptr;
  std::vector<std::function<void()>> postponed_;

  const void* last_call_ = nullptr;
  std::string last_client_;
  int run_length_ = 0;  // Of that client's requests.
  std::map<std::string, std::deque<std::function<void()>>> yielded_;

  Mutex mutex_;
  std::vector<std::function<void()>> posted_ ABSL_GUARDED_BY(mutex_);
  grpc::Alarm wake_ ABSL_GUARDED_BY(mutex_);  // Set while tasks are posted.
  MemberEvent<EventLoop, &EventLoop::RunPosted> woken_{this};
  std::vector<std::function<void()>> running_;

  std::thread thread_;
};

}  // namespace reflexd
