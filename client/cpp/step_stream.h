#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>

#include "client/cpp/pipe.h"
#include "client/cpp/resend_policy.h"

namespace reflexd::client {

// OK for a message that is not set.
inline absl::Status FromRefusal(const reflex::v1::StepError& error) {
  return {static_cast<absl::StatusCode>(error.code()), error.message()};
}

// Gets one request at a time answered: through shared memory where it can, by a
// new call when one breaks or stalls, and on a spare connection when a reply is
// overdue. It knows nothing of sessions. Nothing here blocks, except Wait. For
// one thread.
class StepStream {
 public:
  struct Options {
    std::string routing_key;
    size_t rows = 1;
    void* owner = nullptr;  // As in CallState.
    std::unique_ptr<Pipe> (*new_grpc_pipe)(const PipeTarget&) = NewGrpcPipe;
    bool may_be_held = false;  // Then a late reply is no reason to resend.
  };

  StepStream(std::shared_ptr<Transport> transport, CallQueue& queue,
             Options options);

  // Starts an exchange, and gives up any before it. `request` must last until
  // its end. It is sent with the time that is left until `due`.
  void Begin(reflex::v1::EvaluateStepRequest& request, Deadline deadline,
             Deadline due, Deadline now);
  // Does what can be done now. Returns the exchange's end, once it has one:
  //   OK                 `reply` is the answer.
  //   UNAVAILABLE        The call broke. The next goes to any replica.
  //   DEADLINE_EXCEEDED  If a reply comes later, it is dropped.
  // After those two, the request may or may not have run. Other errors are
  // refusals of the call or of the whole request.
  std::optional<absl::Status> Advance(reflex::v1::EvaluateStepResponse& reply,
                                      Deadline now);
  // When Advance has something to do, even if nothing arrives.
  Deadline next_time() const { return std::min(deadline_, next_time_); }
  // Waits for news, or until next_time(), but not beyond `limit`.
  void Wait(Deadline limit = Deadline::max());

  // Ends the calls.
  void Drop();

  bool uses_shared_memory() const { return is_local_ && !declined_; }
  // An overloaded server has asked to be sent nothing until then.
  Deadline held_until() const { return held_until_; }
  // Whether an earlier exchange's events are still to come.
  bool has_leftovers();

 private:
  // The way to the server by one of the Transport's links.
  struct Path {
    int unanswered() const { return pipe == nullptr ? 0 : pipe->unanswered(); }

    std::shared_ptr<const Link> link;  // Of `pipe`, or the first waited for.
    std::unique_ptr<Pipe> pipe;
    bool has_answered = false;  // Whether this call has ever brought a reply.
    int attempts = 0;           // Sendings of this exchange's request.
    Deadline sent_at;
    Deadline silent_since;  // While it owes a reply.
    // No reply is owed before the last, so its round trip can be timed.
    bool is_timed = false;
    // When a call that owes replies to earlier exchanges is given up.
    Deadline stalled_at = Deadline::max();
    int failures = 0;  // Since the last reply.
    Deadline reopen_at;
  };

  std::optional<absl::Status> Listen(Path& path,
                                     reflex::v1::EvaluateStepResponse& reply,
                                     Deadline now);
  std::optional<absl::Status> OnReply(
      Path& path, const reflex::v1::EvaluateStepResponse& reply, Deadline now);
  std::optional<absl::Status> OnEnd(Path& path, const absl::Status& status,
                                    Deadline now);
  // Opens the path's call if it can. Returns whether that can take a request.
  bool Ready(Path& path, int most_unanswered, Deadline now);
  void SendFirst(Deadline now);
  void Resend(Deadline now);
  void Send(Path& path, Deadline now);
  absl::Status Conclude(absl::Status status, Deadline now);
  static void Drop(Path& path);
  bool has_attempts();
  absl::Span<Path> used() { return {paths_.data(), paths_in_use_}; }

  const std::shared_ptr<Transport> transport_;
  CallQueue& queue_;
  const Options options_;
  const bool is_local_;  // Whether to ask for shared memory.
  const bool may_resend_;
  const absl::Status no_reply_;

  bool declined_ = false;
  size_t capacity_;
  std::array<Path, Transport::kLinks> paths_;
  Path* current_ = paths_.data();  // The last to answer.
  size_t paths_in_use_ = 1;
  ResendPolicy policy_;
  absl::Status last_failure_;  // Since the last reply.
  absl::Status overload_;      // Every exchange's end until `held_until_`.
  Deadline held_until_;

  // Of the exchange.
  reflex::v1::EvaluateStepRequest* request_ = nullptr;
  Deadline deadline_ = Deadline::max();
  Deadline began_;
  Deadline due_;
  Deadline resend_at_ = Deadline::max();
  Deadline next_time_ = Deadline::max();
  const Path* first_ = nullptr;  // Where it went first.
  int resends_ = 0;
};

}  // namespace reflexd::client
