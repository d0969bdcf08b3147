#pragma once

#include <grpcpp/client_context.h>
#include <grpcpp/completion_queue.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <optional>

#include "reflexd/session.h"

namespace reflexd::client {

// The longest wait, which keeps sums of times from overflowing.
inline constexpr std::chrono::nanoseconds kLongestWait =
    std::chrono::hours(24 * 365);

inline Deadline After(std::chrono::nanoseconds timeout) {
  return Deadline::clock::now() +
         std::clamp(timeout, std::chrono::nanoseconds(0), kLongestWait);
}

// All that a gRPC call's pending operations refer to.
struct CallState {
  struct Operation {
    // Returns its tag.
    void* Begin(CallState& of) {
      call = &of;
      pending = true;
      ++of.pending;
      return this;
    }

    CallState* call = nullptr;
    bool pending = false;
    bool failed = false;
  };

  virtual ~CallState() = default;

  grpc::ClientContext context;
  void* owner = nullptr;  // For whoever drives many calls from one queue.
  int pending = 0;
  bool abandoned = false;
};

// The completion queue of some calls, which it must outlive. Nothing here waits
// beyond a deadline, not even the destructor. It is for one thread at a time,
// except that Next may overlap the rest.
class CallQueue {
 public:
  struct Event {
    CallState::Operation* operation;
    bool ok;
  };

  CallQueue();
  ~CallQueue();

  grpc::CompletionQueue* get() { return &state_->queue; }

  // gRPC's timers may make it return up to 2 ms after `limit`.
  std::optional<Event> Next(Deadline limit);
  // Ends the event's operation. Returns its call's owner, unless abandoned.
  void* Apply(const Event& event) { return state_->Apply(event); }

  // Applies one event. Returns false at `deadline`, to within microseconds, or
  // soon after `rough_limit`.
  bool Await(Deadline deadline, Deadline rough_limit = Deadline::max());
  // Applies the events that are ready.
  void Drain();

  // Cancels the call, and frees it once its operations have ended.
  void Abandon(std::unique_ptr<CallState> call);

 private:
  struct State {
    std::optional<Event> Next(gpr_timespec limit);
    void* Apply(const Event& event);

    grpc::CompletionQueue queue;
    int abandoned_calls = 0;
  };

  std::unique_ptr<State> state_;
};

}  // namespace reflexd::client
