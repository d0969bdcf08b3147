#pragma once

#include <grpcpp/generic/async_generic_service.h>

#include <atomic>
#include <list>

#include "server/access/reloaded.h"
#include "server/access/tokens.h"
#include "server/transport/call_memory.h"
#include "server/transport/connection_table.h"
#include "server/transport/event_loop.h"
#include "server/transport/fair_pool.h"
#include "server/transport/router.h"

namespace reflexd {

class ServerCall;

// What the calls of one server share.
struct CallContext {
  grpc::AsyncGenericService& service;
  Router& router;
  const Reloaded<Tokens>* tokens;  // Without any, everyone is an operator.
  size_t max_request_bytes;
  ConnectionTable& connections;
  const void* server;  // The origin of its connections.
  CallBudgets& budgets;
  FairPool& background;  // For large messages.
};

// Accepts calls of any method on one event loop, and serves them there. It must
// outlive the loop's thread. Thread-safe.
class LoopCalls {
 public:
  LoopCalls(const CallContext& shared, EventLoop& loop);

  // Ends each call with UNAVAILABLE as soon as it has no request in progress,
  // and so every new call at once. It waits for the loop to take this up.
  void Refuse();
  bool empty() const { return open_count_ == 0; }

 private:
  friend class ServerCall;

  const CallContext& shared_;
  EventLoop& loop_;
  std::atomic<int64_t> open_count_ = 0;

  // Only the loop's thread uses these.
  bool refusing_ = false;
  std::list<ServerCall*> open_;
  // Calls that need no token and have not sent their request, oldest first.
  std::list<ServerCall*> unheard_;
};

}  // namespace reflexd
