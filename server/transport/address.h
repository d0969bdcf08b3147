#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace reflexd {

// Where to listen.
struct Address {
  std::string host;  // Without brackets.
  int port = 0;      // 0 lets the system choose.

  // HOST:PORT or [IPV6]:PORT. With no host, every IPv4 interface.
  static absl::StatusOr<Address> Parse(absl::string_view text);
  std::string Text() const;
};

// Tries to bind every address that the host stands for, and returns one of
// them in numbers. gRPC and the metrics server say only that they failed; this
// says why, and also notices a port that is taken on just one of them.
absl::StatusOr<Address> CheckCanListen(const Address& address);

// Whether the host stands for this machine's loopback addresses alone.
bool IsLoopback(const Address& address);

// gRPC would take the path from a server that is listening there.
absl::Status CheckCanListenOnSocket(const std::string& path);

}  // namespace reflexd
