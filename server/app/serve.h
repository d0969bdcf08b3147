#pragma once

#include "absl/status/status.h"
#include "server/app/flags.h"

namespace reflexd {

// Loads the models and serves until SIGTERM or SIGINT. Call it before any other
// thread starts, since it blocks those signals.
absl::Status Serve(const ServerOptions& options);

}  // namespace reflexd
