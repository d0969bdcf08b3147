#include "server/transport/acceptor.h"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/types/span.h"
#include "core/base/status.h"

namespace reflexd {
namespace {

Connection::Origin OriginOf(int descriptor, const sockaddr_storage& name,
                            const void* server) {
  if (name.ss_family == AF_UNIX) {
    ucred process{};
    socklen_t size = sizeof(process);
    getsockopt(descriptor, SOL_SOCKET, SO_PEERCRED, &process, &size);
    return {server, absl::StrCat("process ", process.pid),
            absl::StrCat("fd:", descriptor)};
  }
  const auto& v4 = reinterpret_cast<const sockaddr_in&>(name);
  const auto& v6 = reinterpret_cast<const sockaddr_in6&>(name);
  std::array<char, INET6_ADDRSTRLEN> host{};
  if (name.ss_family == AF_INET) {
    inet_ntop(AF_INET, &v4.sin_addr, host.data(), host.size());
  } else if (IN6_IS_ADDR_V4MAPPED(&v6.sin6_addr)) {
    inet_ntop(AF_INET, &v6.sin6_addr.s6_addr[12], host.data(), host.size());
  } else {
    inet_ntop(AF_INET6, &v6.sin6_addr, host.data(), host.size());
  }
  const int port =
      ntohs(name.ss_family == AF_INET ? v4.sin_port : v6.sin6_port);
  return {server, host.data(), absl::StrCat(host.data(), ":", port)};
}

// A connection that has been reset may still have bytes to read. gRPC logs an
// error for one, and its later releases leak the descriptor.
bool IsConnected(int descriptor) {
  sockaddr_storage name{};
  socklen_t size = sizeof(name);
  return getpeername(descriptor, reinterpret_cast<sockaddr*>(&name), &size) ==
         0;
}

}  // namespace

std::string PeerFromUri(std::string uri) {
  absl::string_view rest = uri;
  if (absl::ConsumePrefix(&rest, "ipv4:")) return std::string(rest);
  if (!absl::ConsumePrefix(&rest, "ipv6:")) return uri;
  // The brackets may be escaped, and the address may end in a %zone.
  if (!absl::ConsumePrefix(&rest, "%5B")) absl::ConsumePrefix(&rest, "[");
  return absl::StrCat(rest.substr(0, rest.find_first_of("%]")),
                      rest.substr(std::min(rest.rfind(':'), rest.size())));
}

std::string PeerOfSocket(int socket) {
  sockaddr_storage name{};
  socklen_t size = sizeof(name);
  getpeername(socket, reinterpret_cast<sockaddr*>(&name), &size);
  return OriginOf(socket, name, nullptr).peer;
}

absl::StatusOr<std::unique_ptr<Acceptor>> Acceptor::Start(
    ConnectionLimits limits) {
  const int epoll = epoll_create1(EPOLL_CLOEXEC);
  const int wake = epoll < 0 ? -1 : eventfd(0, EFD_CLOEXEC);
  if (wake >= 0)
    return std::unique_ptr<Acceptor>(new Acceptor(epoll, wake, limits));
  const int error = errno;
  if (epoll >= 0) close(epoll);
  return absl::ErrnoToStatus(error, "cannot wait for connections");
}

Acceptor::Acceptor(int epoll, int wake, ConnectionLimits limits)
    : epoll_(epoll), wake_(wake), connections_(limits) {
  Watch(wake_);
  thread_ = std::thread([this] { Run(); });
}

Acceptor::~Acceptor() {
  stopping_ = true;
  eventfd_write(wake_, 1);
  thread_.join();
  close(wake_);
  close(epoll_);
}

absl::StatusOr<std::unique_ptr<Acceptor::Listening>> Acceptor::Listen(
    std::unique_ptr<ServerSocket> socket, const void* server, Serve serve) {
  RETURN_IF_ERROR(socket->Listen());
  const ServerSocket& added = *socket;
  auto listening = std::make_unique<Listening>(*this, std::move(socket));
  const MutexLock lock(mutex_);
  for (const int descriptor : added.descriptors()) {
    listeners_[descriptor] = {server, serve};
    if (!Watch(descriptor))
      return absl::ErrnoToStatus(errno, "cannot listen on " + added.name());
  }
  return listening;
}

void Acceptor::Remove(const ServerSocket& socket) {
  const MutexLock lock(mutex_);
  for (const int listener : socket.descriptors()) {
    Unwatch(listener);
    listeners_.erase(listener);
    std::erase_if(silent_, [&](const auto& entry) {
      if (entry.second.listener != listener) return false;
      Unwatch(entry.first);
      close(entry.first);
      return true;
    });
  }
}

void Acceptor::Run() {
  constexpr int kSweepMilliseconds = 100;
  pthread_setname_np(pthread_self(), "reflexd-accept");
  std::array<epoll_event, 256> events;
  while (!stopping_) {
    const int count =
        epoll_wait(epoll_, events.data(), events.size(), kSweepMilliseconds);
    const absl::Span ready = absl::MakeSpan(events).first(std::max(count, 0));
    connections_.Sweep();
    bool has_room = true;
    {
      const MutexLock lock(mutex_);
      // These go first, so that none that has spoken is displaced as silent.
      for (const epoll_event& event : ready) OnReadable(event.data.fd);
      // One each, so that a flood on one listener does not hold up another.
      for (const epoll_event& event : ready) {
        const int descriptor = event.data.fd;
        if (listeners_.contains(descriptor)) has_room &= Accept(descriptor);
      }
    }
    if (!has_room) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

bool Acceptor::Accept(int listener) {
  if (connections_.IsBackedUp()) return false;
  sockaddr_storage name{};
  socklen_t size = sizeof(name);
  const int descriptor = accept4(listener, reinterpret_cast<sockaddr*>(&name),
                                 &size, SOCK_CLOEXEC | SOCK_NONBLOCK);
  if (descriptor < 0) {
    if (errno == EAGAIN || errno == ECONNABORTED) return true;
    connections_.MakeRoom();
    return false;
  }
  if (!Watch(descriptor)) {
    close(descriptor);
    return false;
  }
  silent_[descriptor] = {
      listener,
      connections_.Add(descriptor, OriginOf(descriptor, name,
                                            listeners_.at(listener).server))};
  return true;
}

void Acceptor::OnReadable(int descriptor) {
  const auto found = silent_.find(descriptor);
  if (found == silent_.end()) return;
  char byte = 0;
  const ssize_t count = recv(descriptor, &byte, 1, MSG_PEEK);
  if (count < 0 && errno == EAGAIN) return;
  const Silent silent = std::move(found->second);
  silent_.erase(found);
  Unwatch(descriptor);
  if (count > 0 && IsConnected(descriptor) &&
      connections_.NoteFirstByte(*silent.connection)) {
    listeners_.at(silent.listener).serve(silent.listener, descriptor);
  } else {
    close(descriptor);
  }
}

bool Acceptor::Watch(int descriptor) const {
  epoll_event event{.events = EPOLLIN, .data = {.fd = descriptor}};
  return epoll_ctl(epoll_, EPOLL_CTL_ADD, descriptor, &event) == 0;
}

void Acceptor::Unwatch(int descriptor) const {
  epoll_ctl(epoll_, EPOLL_CTL_DEL, descriptor, nullptr);
}

}  // namespace reflexd
