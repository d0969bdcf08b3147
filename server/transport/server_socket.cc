#include "server/transport/server_socket.h"

#include <linux/tcp.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstring>
#include <set>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {
namespace {

constexpr int kSocketType = SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK;

absl::Status CannotListen(absl::string_view name, absl::string_view cause) {
  return absl::UnavailableError(
      absl::StrFormat("cannot listen on %s: %s", Printable(name), cause));
}

absl::Status CannotListen(absl::string_view name, int error) {
  return CannotListen(name, error == EADDRINUSE
                                ? "it is already in use; stop what holds it, "
                                  "or choose another"
                                : std::generic_category().message(error));
}

// Accepted connections inherit these.
void SetTcpOptions(int descriptor) {
  const auto set = [descriptor](int level, int option, int value) {
    setsockopt(descriptor, level, option, &value, sizeof(value));
  };
  set(SOL_SOCKET, SO_REUSEADDR, 1);
  set(IPPROTO_IPV6, IPV6_V6ONLY, 0);
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  // Ends a connection whose client takes no data for this many milliseconds.
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, 20'000);
}

// Adds a bound socket to `descriptors`. Returns 0, or the errno.
int BindSocket(const sockaddr* name, socklen_t size,
               std::vector<int>& descriptors) {
  const int descriptor = socket(name->sa_family, kSocketType, 0);
  if (descriptor < 0) return errno;
  if (name->sa_family != AF_UNIX) SetTcpOptions(descriptor);
  if (bind(descriptor, name, size) != 0) {
    const int error = errno;
    close(descriptor);
    return error;
  }
  descriptors.push_back(descriptor);
  return 0;
}

// The port lies at the same offset in IPv4 and IPv6 addresses.
in_port_t& PortOf(sockaddr* name) {
  return reinterpret_cast<sockaddr_in*>(name)->sin_port;
}

bool IsAbandoned(const sockaddr* name, socklen_t size) {
  const int probe = socket(AF_UNIX, kSocketType, 0);
  const bool refused = connect(probe, name, size) != 0 && errno == ECONNREFUSED;
  close(probe);
  return refused;
}

}  // namespace

absl::StatusOr<std::unique_ptr<ServerSocket>> ServerSocket::BindTcp(
    const Address& address, Wildcard wildcard) {
  const bool is_wildcard =
      address.host == "::" ||
      (address.host == "0.0.0.0" && wildcard == Wildcard::kIpv4AndIpv6);
  const addrinfo hints{.ai_flags = AI_PASSIVE, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error =
          getaddrinfo(is_wildcard ? "::" : address.host.c_str(),
                      std::to_string(address.port).c_str(), &hints, &found)) {
    return CannotListen(address.Text(), gai_strerror(error));
  }
  const absl::Cleanup free_found = [found] { freeaddrinfo(found); };

  std::unique_ptr<ServerSocket> bound(new ServerSocket);
  Address actual = address;
  std::set<std::string> seen;  // A hosts file may repeat an address.
  int error = 0;
  for (const addrinfo* info = found; info != nullptr; info = info->ai_next) {
    if (!seen.emplace(reinterpret_cast<char*>(info->ai_addr), info->ai_addrlen)
             .second) {
      continue;
    }
    PortOf(info->ai_addr) = htons(actual.port);
    error = BindSocket(info->ai_addr, info->ai_addrlen, bound->descriptors_);
    // Clients could otherwise reach another program under the same name.
    if (error == EADDRINUSE) return CannotListen(address.Text(), error);
    if (error != 0) continue;
    socklen_t size = info->ai_addrlen;
    getsockname(bound->descriptors_.back(), info->ai_addr, &size);
    actual.port = ntohs(PortOf(info->ai_addr));
  }
  if (bound->descriptors_.empty()) {
    // This machine may have no IPv6.
    if (is_wildcard) return BindTcp({"0.0.0.0", address.port}, Wildcard::kIpv4);
    return CannotListen(address.Text(), error);
  }
  bound->name_ = actual.Text();
  return bound;
}

absl::StatusOr<std::unique_ptr<ServerSocket>> ServerSocket::BindUnix(
    const std::string& path) {
  sockaddr_un local{.sun_family = AF_UNIX};
  // Clients read it as part of a URI.
  if (path.size() >= sizeof(local.sun_path) || absl::StartsWith(path, "//") ||
      path.find_first_of("%?#") != std::string::npos) {
    return Invalid("%s must be a path of under %d bytes, without %%, ? or #",
                   Quote(path), sizeof(local.sun_path));
  }
  path.copy(local.sun_path, path.size());
  const auto* name = reinterpret_cast<const sockaddr*>(&local);
  if (struct stat file{}; lstat(path.c_str(), &file) == 0) {
    if (!S_ISSOCK(file.st_mode)) {
      return Invalid("%s exists and is no socket; choose another path",
                     Quote(path));
    }
    if (IsAbandoned(name, sizeof(local))) unlink(path.c_str());
  }
  std::unique_ptr<ServerSocket> bound(new ServerSocket);
  if (const int error = BindSocket(name, sizeof(local), bound->descriptors_))
    return CannotListen(Quote(path), error);
  bound->name_ = "unix:" + path;
  bound->path_ = path;
  return bound;
}

ServerSocket::~ServerSocket() {
  if (!path_.empty()) unlink(path_.c_str());
  for (const int descriptor : descriptors_) close(descriptor);
}

absl::Status ServerSocket::Listen() const {
  for (const int descriptor : descriptors_) {
    // The kernel lowers the backlog to its own limit.
    if (listen(descriptor, INT_MAX) != 0) return CannotListen(name_, errno);
  }
  return absl::OkStatus();
}

}  // namespace reflexd
