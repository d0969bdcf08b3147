#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace reflexd {

class Router;
class Tokens;
struct Certificates;
template <typename T>
class Reloaded;

struct Listener {
  std::string address;      // HOST:PORT
  std::string unix_socket;  // If not empty, it listens there too, without TLS.
  int threads = 1;
  int max_request_bytes = 64 << 20;
  const Reloaded<Certificates>* certificates = nullptr;
  const Reloaded<Tokens>* tokens = nullptr;
};

// Serves a router's methods over gRPC. Destroying it cancels the open calls and
// waits for their handlers.
class RpcServer {
 public:
  // The router, certificates and tokens must outlive the server.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(
      const Listener& listener, Router& router);

  virtual ~RpcServer() = default;
  virtual int port() const = 0;
};

}  // namespace reflexd
