#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "client/cpp/call_queue.h"
#include "client/cpp/transport.h"

namespace reflexd::client {

// One gRPC call, whose operations end as its queue's events are applied. One
// write and one read may be pending; the call starts with its first write.
class Wire {
 public:
  Wire(CallQueue& queue, const Link& link, const std::string& method,
       const std::string& routing_key, void* owner = nullptr);
  ~Wire();  // Cancels the call.

  // Neither may be called while writing().
  void StartWrite(const google::protobuf::Message& request);
  void StartClose();
  void StartRead();

  bool writing() const;
  bool reading() const;
  bool write_failed() const;
  bool read_failed() const;  // Also after the last reply.

  // Parses what the last read brought.
  bool Take(google::protobuf::Message& reply);
  // Asks for the call's status, and returns it once it has come.
  std::optional<absl::Status> PollStatus();
  // Waits for the status. It is DEADLINE_EXCEEDED if none comes.
  absl::Status Finish(Deadline deadline);

 private:
  struct State;
  CallQueue& queue_;
  std::unique_ptr<State> state_;
};

}  // namespace reflexd::client
