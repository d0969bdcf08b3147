#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace reflexd {

// What a TLS listener needs, in PEM.
struct Certificates {
  std::string chain;
  std::string key;
  std::string client_authorities;  // Empty unless clients need certificates.

  // gRPC says little of what is wrong with them, and only at a handshake.
  absl::Status Check() const;
};

}  // namespace reflexd
