#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/support/status.h>

#include <chrono>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace reflexd::client {

// Opens a TCP connection of its own to `address`, which is HOST:PORT or any
// other gRPC target. Returns UNAVAILABLE at once if the connection is refused,
// and after `timeout` if nothing answers. Replies may have any size, and a
// loopback address never goes through a proxy.
absl::StatusOr<std::shared_ptr<grpc::Channel>> Connect(
    const std::string& address, std::chrono::nanoseconds timeout);

absl::Status FromGrpc(const grpc::Status& status);

// `timeout` from now, on the clock that gRPC takes.
inline std::chrono::system_clock::time_point DeadlineIn(
    std::chrono::nanoseconds timeout) {
  return std::chrono::system_clock::now() + timeout;
}

}  // namespace reflexd::client
