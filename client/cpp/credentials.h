#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "reflexd/client.h"

namespace reflexd::client {

bool IsUnixAddress(absl::string_view address);

// Fills in `options` from the environment and the defaults, and checks them.
absl::StatusOr<ClientOptions> Complete(ClientOptions options);

// What completed options and their files hold at the moment.
struct Credentials {
  static absl::StatusOr<Credentials> Read(const ClientOptions& options);

  std::string token;
  std::string ca;  // These are PEM.
  std::string cert;
  std::string key;
};

// Adds cause and remedy to gRPC's account of a failed connection, and to a
// refused token. Other errors pass through. Options are named in `backquotes`.
absl::Status Explain(const ClientOptions& options, const absl::Status& error);

}  // namespace reflexd::client
