#pragma once

#include <algorithm>
#include <chrono>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "client/cpp/transport.h"
#include "reflexd/session.h"

namespace reflexd::client {

inline Deadline After(std::chrono::nanoseconds timeout) {
  return Deadline::clock::now() +
         std::clamp(timeout, std::chrono::nanoseconds(0), kLongestWait);
}

// One gRPC call on which nothing waits beyond a deadline, not even the
// destructor. One write and one read may be pending; the call starts with its
// first write. For one thread.
class Wire {
 public:
  Wire(const Link& link, const std::string& method,
       const std::string& routing_key);
  ~Wire();  // Cancels the call.

  // Neither may be called while writing().
  void StartWrite(const google::protobuf::Message& request);
  void StartClose();
  void StartRead();

  // Waits until one pending operation has ended. False at the deadline.
  bool Await(Deadline deadline);

  bool writing() const;
  bool reading() const;
  bool write_failed() const;
  bool read_failed() const;  // Also after the last reply.

  // Parses what the last read brought.
  bool Take(google::protobuf::Message& reply);
  // The call's status, or DEADLINE_EXCEEDED. Call it once.
  absl::Status Finish(Deadline deadline);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace reflexd::client
