#pragma once

#include <string>

#include "server/transport/router.h"

namespace reflexd {

// Reports a route's counts under these names. The route need not be gRPC's.
void CollectRoute(const Route& route, const std::string& service,
                  const std::string& method, bool is_stream, MetricSink& sink);

}  // namespace reflexd
