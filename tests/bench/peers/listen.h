#pragma once

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_builder.h>

#include "absl/synchronization/mutex.h"

namespace reflexd {

// On a free port of loopback, which is in `port` once the server is built. A
// peer gets the same two savings that reflexd makes.
inline void ListenAsPeer(grpc::ServerBuilder& builder, int& port) {
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(),
                           &port);
}

}  // namespace reflexd
