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

// Whether the host stands for this machine's loopback addresses alone.
bool IsLoopback(const Address& address);

}  // namespace reflexd
