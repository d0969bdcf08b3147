#pragma once

#include "absl/status/statusor.h"
#include "server/websocket/door.h"

namespace reflexd {

// Loads ../lib/libreflexd_websocket.so, beside the program's folder, for good.
absl::StatusOr<const WebSocketModule*> LoadWebSocketModule();

}  // namespace reflexd
