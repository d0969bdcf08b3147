#pragma once

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "client/cpp/call_queue.h"
#include "client/cpp/transport.h"
#include "reflex/v1/inference.pb.h"

namespace reflexd::client {

// One call that carries steps and, in their order, their replies. Nothing here
// blocks, except Wait.
class Pipe {
 public:
  enum class News {
    kNone,
    kReply,
    kEnded,     // See status().
    kDeclined,  // Shared memory is not to be had. Nothing has run.
    kTooSmall,  // See needed_capacity(). Sending it again runs it once.
  };

  virtual ~Pipe() = default;

  virtual bool CanSend() const = 0;
  virtual bool has_failed() const = 0;
  virtual void Send(const reflex::v1::EvaluateStepRequest& request) = 0;
  // How many more replies it will bring.
  int unanswered() const { return unanswered_; }

  // Takes up what has arrived. On gRPC, that is its queue's applied events.
  virtual News Poll(reflex::v1::EvaluateStepResponse& reply, Deadline now) = 0;
  // Returns when there may be news, at `deadline`, or soon after `rough_limit`.
  virtual void Wait(Deadline deadline, Deadline rough_limit) = 0;

  virtual absl::Status status() const = 0;
  virtual size_t needed_capacity() const { return 0; }

 protected:
  int unanswered_ = 0;
};

struct PipeTarget {
  CallQueue& queue;
  const Link& link;
  const std::string& routing_key;
  void* owner;  // As in CallState.
};

// A call of StreamSteps.
std::unique_ptr<Pipe> NewGrpcPipe(const PipeTarget& target);
// The same through shared memory, for an address that starts with "unix".
std::unique_ptr<Pipe> NewSharedPipe(const ClientOptions& options,
                                    const Link& link, size_t capacity);

}  // namespace reflexd::client
