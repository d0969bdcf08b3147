#pragma once

namespace reflexd {

// Sends what gRPC and Protobuf log to our own log, which stays JSON. Call it
// once, before gRPC starts.
void CaptureLibraryLogs();

}  // namespace reflexd
