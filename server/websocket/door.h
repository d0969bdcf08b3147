#pragma once

// The listener of openpi's protocol. It is a module, loaded on demand, so that
// the program builds without Boost and msgpack-cxx.

#include <cstddef>
#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "server/transport/server_socket.h"

namespace reflexd {

class Acceptor;
class CallBudgets;
class Dispatcher;
class Tokens;
struct Certificates;
struct Route;
template <typename T>
class Reloaded;

// All that it refers to must outlive the door.
struct WebSocketOptions {
  Dispatcher& dispatcher;
  Route& route;  // Has the role that callers need, and counts their requests.
  Acceptor& acceptor;
  CallBudgets& budgets;
  const Reloaded<Certificates>* certificates = nullptr;
  const Reloaded<Tokens>* tokens = nullptr;
  std::function<bool()> is_ready;  // For /healthz.
  size_t max_request_bytes = 0;
  int loops = 1;
  int background_threads = 1;  // For large messages.
};

// Destroying it answers the requests in progress, tells each client that the
// server is stopping, and closes their sessions.
class WebSocketDoor {
 public:
  virtual ~WebSocketDoor() = default;
};

// What the module exports as `reflexd_websocket_module`.
struct WebSocketModule {
  const char* version;
  absl::StatusOr<std::unique_ptr<WebSocketDoor>> (*start)(
      std::unique_ptr<ServerSocket> socket, const WebSocketOptions& options);
};

}  // namespace reflexd
