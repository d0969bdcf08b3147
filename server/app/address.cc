#include "server/app/address.h"

#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <optional>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {
namespace {

// Returns 0, or the errno.
int TryBind(const addrinfo& info) {
  const int probe = socket(info.ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (probe < 0) return errno;
  const int on = 1;
  setsockopt(probe, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  const int error = bind(probe, info.ai_addr, info.ai_addrlen) == 0 ? 0 : errno;
  close(probe);
  return error;
}

}  // namespace

absl::StatusOr<Address> Address::Parse(absl::string_view text) {
  const size_t colon = text.rfind(':');
  Address address;
  if (colon == absl::string_view::npos ||
      !absl::SimpleAtoi(text.substr(colon + 1), &address.port) ||
      address.port < 0 || address.port > 65535) {
    return Invalid("%s is not HOST:PORT, such as 127.0.0.1:50051", Quote(text));
  }
  absl::string_view host = text.substr(0, colon);
  if (absl::StartsWith(host, "[") && absl::EndsWith(host, "]")) {
    host = host.substr(1, host.size() - 2);
  }
  address.host = host.empty() ? "0.0.0.0" : std::string(host);
  return address;
}

std::string Address::Text() const {
  return absl::StrContains(host, ':') ? absl::StrFormat("[%s]:%d", host, port)
                                      : absl::StrFormat("%s:%d", host, port);
}

absl::StatusOr<Address> CheckCanListen(const Address& address) {
  const auto failure = [&](absl::string_view cause) {
    return absl::UnavailableError(absl::StrFormat(
        "cannot listen on %s: %s", Printable(address.Text()), cause));
  };
  const addrinfo hints{.ai_flags = AI_PASSIVE, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error =
          getaddrinfo(address.host.c_str(),
                      std::to_string(address.port).c_str(), &hints, &found)) {
    return failure(gai_strerror(error));
  }
  const absl::Cleanup free_found = [found] { freeaddrinfo(found); };

  std::optional<Address> numeric;
  int error = 0;
  for (const addrinfo* info = found; info != nullptr; info = info->ai_next) {
    error = TryBind(*info);
    if (error == EADDRINUSE) {
      return failure(
          "the port is already in use; stop what holds it, or choose another");
    }
    std::array<char, NI_MAXHOST> host{};
    if (error == 0 && (!numeric || info->ai_family == AF_INET) &&
        getnameinfo(info->ai_addr, info->ai_addrlen, host.data(), host.size(),
                    nullptr, 0, NI_NUMERICHOST) == 0) {
      numeric = {host.data(), address.port};
    }
  }
  if (!numeric) return failure(std::generic_category().message(error));
  return *numeric;
}

}  // namespace reflexd
