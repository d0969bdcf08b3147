#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "server/observe/clock.h"
#include "server/transport/server_socket.h"

namespace reflexd {

class Acceptor;
class CallBudgets;
class Router;
class Tokens;
struct Certificates;
template <typename T>
class Reloaded;

struct RpcOptions {
  // Either may be null. The Unix socket has no TLS.
  std::unique_ptr<ServerSocket> tcp;
  std::unique_ptr<ServerSocket> unix_socket;
  int loops = 1;
  int background_threads = 1;  // For large messages.
  int max_request_bytes = 0;
  Duration spin{};  // How long to poll for a step.
  const Reloaded<Certificates>* certificates = nullptr;
  const Reloaded<Tokens>* tokens = nullptr;
};

// Serves a router's methods over gRPC. Destroying it ends the open calls, which
// their clients see as UNAVAILABLE, and waits for their handlers.
class RpcServer {
 public:
  // All that it is given by reference or pointer must outlive the server.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(RpcOptions options,
                                                          Router& router,
                                                          Acceptor& acceptor,
                                                          CallBudgets& budgets);

  virtual ~RpcServer() = default;
};

}  // namespace reflexd
