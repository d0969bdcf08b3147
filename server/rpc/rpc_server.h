#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace reflexd {

class Router;

inline constexpr int kMaxRequestBytes = 64 << 20;

// Serves a router's methods over gRPC. Destroying it cancels the open calls and
// waits for their handlers.
class RpcServer {
 public:
  // `address` is HOST:PORT. The router must outlive the server.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(
      const std::string& address, int threads, Router& router);

  virtual ~RpcServer() = default;
  virtual int port() const = 0;
};

}  // namespace reflexd
