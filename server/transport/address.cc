#include "server/transport/address.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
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

bool IsLoopbackAddress(const addrinfo& info) {
  if (info.ai_family == AF_INET6) {
    return IN6_IS_ADDR_LOOPBACK(
        &reinterpret_cast<const sockaddr_in6*>(info.ai_addr)->sin6_addr);
  }
  const in_addr ip =
      reinterpret_cast<const sockaddr_in*>(info.ai_addr)->sin_addr;
  return ntohl(ip.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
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

bool IsLoopback(const Address& address) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(address.host.c_str(), nullptr, &hints, &found) != 0)
    return false;
  bool all = true;
  for (const addrinfo* info = found; info != nullptr; info = info->ai_next)
    all = all && IsLoopbackAddress(*info);
  freeaddrinfo(found);
  return all;
}

absl::Status CheckCanListenOnSocket(const std::string& path) {
  sockaddr_un name{.sun_family = AF_UNIX};
  // gRPC reads it as part of a URI.
  if (path.size() >= sizeof(name.sun_path) || absl::StartsWith(path, "//") ||
      path.find_first_of("%?#") != std::string::npos) {
    return Invalid("%s must be a path of under %d bytes, without %%, ? or #",
                   Quote(path), sizeof(name.sun_path));
  }
  path.copy(name.sun_path, path.size());
  addrinfo info{.ai_family = AF_UNIX,
                .ai_addrlen = sizeof(name),
                .ai_addr = reinterpret_cast<sockaddr*>(&name)};
  const int error = TryBind(info);
  if (error == 0) unlink(path.c_str());
  if (error != EADDRINUSE)
    return absl::ErrnoToStatus(error, "cannot listen on " + Quote(path));

  struct stat file {};
  if (lstat(path.c_str(), &file) != 0 || !S_ISSOCK(file.st_mode))
    return Invalid("%s exists and is no socket; choose another path",
                   Quote(path));
  const int probe =
      socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  const bool abandoned = connect(probe, info.ai_addr, info.ai_addrlen) != 0 &&
                         errno == ECONNREFUSED;
  close(probe);
  if (abandoned) return absl::OkStatus();
  return absl::UnavailableError(absl::StrFormat(
      "%s is in use; stop what listens there, or choose another path",
      Quote(path)));
}

}  // namespace reflexd
