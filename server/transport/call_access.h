#pragma once

#include <cstdint>
#include <utility>

#include "absl/strings/str_format.h"
#include "core/base/text.h"
#include "server/access/reloaded.h"
#include "server/access/tokens.h"
#include "server/transport/router.h"

namespace reflexd {

// What a call ends with once the server takes no more requests.
inline absl::Status StoppingError() {
  return absl::UnavailableError("the server is stopping; connect again");
}

// Who makes a call, and whether they still may. Check it for each message, so
// that withdrawing a token ends its streams.
class CallAccess {
 public:
  // Without `tokens`, everyone is an operator. `authorization` gives that
  // header, and is called only when the tokens have changed.
  template <typename Header>
  absl::Status Check(const Reloaded<Tokens>* tokens, const Route& route,
                     Header authorization) {
    if (tokens == nullptr) caller_.role = Role::kOperator;
    if (tokens == nullptr || route.role == Role::kAnyone)
      return absl::OkStatus();
    const uint64_t generation = tokens->generation();
    if (std::exchange(tokens_seen_, generation) == generation)
      return absl::OkStatus();
    ASSIGN_OR_RETURN(caller_, tokens->value()->Identify(authorization()));
    if (caller_.role >= route.role) return absl::OkStatus();
    return absl::PermissionDeniedError(
        absl::StrFormat("the token of %s is a robot's, which may only infer; "
                        "%s needs an operator's",
                        Quote(caller_.name), route.method->name()));
  }

  const Caller& caller() const { return caller_; }

 private:
  Caller caller_;
  uint64_t tokens_seen_ = 0;  // The generation that admitted the caller.
};

}  // namespace reflexd
