#pragma once

// Calls of any kind, for code that would rather not compile gRPC's headers.

#include <chrono>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace google::protobuf {
class Descriptor;
class Message;
}  // namespace google::protobuf

namespace reflexd::client {

// One call, on which requests are written and then replies are read. If any of
// these waits too long, the call ends with DEADLINE_EXCEEDED. For one thread.
class Call {
 public:
  virtual ~Call() = default;  // Cancels the call if it has not finished.

  // False once the call has ended. Finish then says why.
  virtual bool Write(const google::protobuf::Message& request) = 0;
  // The first Read closes the requests. False after the last reply.
  virtual bool Read(google::protobuf::Message& reply) = 0;
  // Call it once, after Read has returned false.
  virtual absl::Status Finish() = 0;
};

// A connection to a server. Thread-safe.
class Link {
 public:
  // See Connect in channel.h.
  static absl::StatusOr<std::unique_ptr<Link>> Open(
      const std::string& address, std::chrono::nanoseconds timeout);
  virtual ~Link() = default;

  // Starts the first method of our services that takes `request` and
  // gives `reply`. `patience` holds for each message, not for the whole call.
  virtual absl::StatusOr<std::unique_ptr<Call>> Start(
      const google::protobuf::Descriptor& request,
      const google::protobuf::Descriptor& reply,
      std::chrono::nanoseconds patience) const = 0;
};

}  // namespace reflexd::client
