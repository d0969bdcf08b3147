#pragma once

#include <grpcpp/security/server_credentials.h>

#include <memory>

#include "server/access/certificates.h"
#include "server/access/reloaded.h"

namespace reflexd {

// Each handshake uses the latest `certificates`, which must outlive the result.
// gRPC's own file watcher takes up a key and a certificate that do not match,
// and then refuses every connection.
std::shared_ptr<grpc::ServerCredentials> TlsCredentials(
    const Reloaded<Certificates>& certificates);

}  // namespace reflexd
