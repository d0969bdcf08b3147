#pragma once

#include <grpcpp/alarm.h>
#include <grpcpp/completion_queue.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "core/base/mutex.h"
#include "server/observe/clock.h"
#include "server/transport/turn_queue.h"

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
  // While one stream alone sends requests less than `spin` apart, the loop
  // polls for the next one, since waking takes longer than most steps.
  explicit EventLoop(std::unique_ptr<grpc::ServerCompletionQueue> queue,
                     Duration spin = {});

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
  // unless the loop has just had a long run of requests. Then the task waits
  // while the loop reads all that has arrived. So a backlog forms here, where
  // clients take turns and its age is known, and not unseen inside gRPC. Only
  // on the loop's thread.
  template <typename Task>
  void TakeTurn(const std::string& client, const void* call, Task task) {
    if (!MustYield(client, call)) return task();
    yielded_.Push(client, std::move(task));
  }
  // Whether the task that is running had to wait among many. Only on the
  // loop's thread.
  bool IsBehind() const { return running_yielded_ && yielded_.crowded(); }
  // Call it when such a task is refused. Only on the loop's thread.
  void NoteOverload() { yielded_.FavourNewest(); }

  // Keep the loop running while a call is alive. Only on the loop's thread.
  void Hold() { ++holds_; }
  void Release();

 private:
  void Run();
  // Returns whether an event was ready.
  bool FireReadyEvent();
  void RunWaitingTasks();
  void PollForLoneStream();
  void NoteLoneRequest();
  void RunPostponed();
  bool MustYield(const std::string& client, const void* call);
  void RunYielded();
  void RunPosted(bool ok);

  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  const Duration spin_;
  int holds_ = 1;  // Stop releases the first.

  const void* last_asker_ = nullptr;
  std::vector<std::function<void()>> postponed_;

  TimePoint last_lone_request_;
  std::optional<TimePoint> poll_until_;
  int requests_not_to_poll_for_ = 0;

  const void* last_call_ = nullptr;
  std::string last_client_;
  int client_run_ = 0;  // Of that client's requests.
  int run_ = 0;         // Of anyone's, since the loop last read all there was.
  TurnQueue yielded_;
  bool running_yielded_ = false;

  Mutex mutex_;
  std::vector<std::function<void()>> posted_ ABSL_GUARDED_BY(mutex_);
  grpc::Alarm wake_ ABSL_GUARDED_BY(mutex_);  // Set while tasks are posted.
  MemberEvent<EventLoop, &EventLoop::RunPosted> woken_{this};
  std::vector<std::function<void()>> running_;

  std::thread thread_;
};

}  // namespace reflexd
