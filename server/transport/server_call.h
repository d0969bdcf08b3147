#pragma once

#include <grpcpp/generic/async_generic_service.h>

#include "server/access/reloaded.h"
#include "server/access/tokens.h"
#include "server/transport/event_loop.h"
#include "server/transport/router.h"

namespace reflexd {

// What the calls of one server share.
struct CallContext {
  grpc::AsyncGenericService& service;
  Router& router;
  const Reloaded<Tokens>* tokens;  // Without any, everyone is an operator.
};

// Waits for one call of any method on `loop`, and serves it there. When it
// arrives another wait begins, until the server shuts down. Call this on the
// loop's thread.
void AcceptCalls(const CallContext& shared, EventLoop& loop);

}  // namespace reflexd
