#pragma once

#include <optional>
#include <string>

#include "server/access/certificates.h"
#include "server/access/reloaded.h"
#include "server/access/tokens.h"

namespace reflexd {

// Files, each empty if it is not given.
struct SecurityFlags {
  std::string tls_cert;
  std::string tls_key;
  std::string tls_client_ca;
  std::string tokens;
  bool allow_anonymous = false;
};

// The server's certificates and tokens.
class Security {
 public:
  // `exposed` is the flag of a listener beyond loopback, or empty.
  absl::Status Load(const SecurityFlags& flags, absl::string_view exposed);
  // Takes up the files that have changed.
  void Reload();

  // Null where there are none.
  const Reloaded<Certificates>* certificates() const {
    return certificates_ ? &*certificates_ : nullptr;
  }
  const Reloaded<Tokens>* tokens() const {
    return tokens_ ? &*tokens_ : nullptr;
  }

 private:
  std::optional<Reloaded<Certificates>> certificates_;
  std::optional<Reloaded<Tokens>> tokens_;
};

}  // namespace reflexd
