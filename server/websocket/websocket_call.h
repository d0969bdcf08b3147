#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <set>

#include "server/transport/fair_pool.h"
#include "server/websocket/door.h"
#include "server/websocket/tls_context.h"
#include "server/websocket/websocket.h"

namespace reflexd {

class WebSocketCall;

// What the connections of one door share.
struct WebSocketContext {
  const WebSocketOptions options;
  const void* server;    // The origin of its connections.
  FairPool& background;  // For large messages.
  TlsContext tls;
};

// An event loop, and the connections that it serves. Destroy it only once it is
// empty. Thread-safe.
class WebSocketCalls {
 public:
  explicit WebSocketCalls(WebSocketContext& context) : context_(context) {}

  // Takes ownership of `socket`.
  void Serve(int socket);
  // Ends each connection as soon as it has no request in progress. It waits for
  // the loop to take this up.
  void Refuse();
  // Whether no request is waiting for its model.
  bool is_idle() const { return answering_ == 0; }
  // Whether every connection has ended, and its session has been closed.
  bool empty() const { return open_count_ == 0; }

 private:
  friend class WebSocketCall;

  WebSocketContext& context_;
  std::atomic<int64_t> answering_ = 0;
  std::atomic<int64_t> open_count_ = 0;

  // Only the loop's thread uses these two.
  bool refusing_ = false;
  std::set<WebSocketCall*> open_;

  const std::unique_ptr<WebSocketLoop> loop_ = WebSocketLoop::Start();
};

}  // namespace reflexd
