#include "server/websocket/origin.h"

#include <arpa/inet.h>

#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "core/base/text.h"

namespace reflexd {
namespace {

// Whether no one's DNS decides what the HOST[:PORT] stands for. A page can
// point a name of its own at this server, and then has its origin.
bool IsFixedHost(absl::string_view authority) {
  if (absl::StartsWith(authority, "[")) return true;
  const std::string host(authority.substr(0, authority.find(':')));
  in_addr unused{};
  return host == "localhost" || inet_pton(AF_INET, host.c_str(), &unused) == 1;
}

}  // namespace

absl::Status CheckOrigin(const HttpRequest& request, bool needs_token) {
  if (!request.origin) return absl::OkStatus();
  absl::string_view authority = *request.origin;
  if ((absl::ConsumePrefix(&authority, "http://") ||
       absl::ConsumePrefix(&authority, "https://")) &&
      absl::EqualsIgnoreCase(authority, request.host) &&
      (needs_token || IsFixedHost(authority))) {
    return absl::OkStatus();
  }
  return absl::PermissionDeniedError(absl::StrFormat(
      "web pages may not connect, and this request has the origin %s; send no "
      "Origin header",
      Quote(*request.origin)));
}

}  // namespace reflexd
