#pragma once

#include "absl/status/status.h"
#include "server/websocket/websocket.h"

namespace reflexd {

// Refuses what a web page may have asked for. A browser lets any page open a
// WebSocket to any address, loopback too, and only says so in the header
// Origin. Some libraries for robots send the server's own address there.
// `needs_token` says that a token is checked too, which no page can send.
absl::Status CheckOrigin(const HttpRequest& request, bool needs_token);

}  // namespace reflexd
