#pragma once

#include <grpcpp/generic/async_generic_service.h>

#include "server/rpc/event_loop.h"
#include "server/rpc/router.h"

namespace reflexd {

// Waits for one call of any method on `loop`, and serves it there. When it
// arrives another wait begins, until the server shuts down. Call this on the
// loop's thread.
void AcceptCalls(grpc::AsyncGenericService& service, Router& router,
                 EventLoop& loop);

}  // namespace reflexd
