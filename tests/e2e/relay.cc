#include "tests/e2e/relay.h"

#include <arpa/inet.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <stdexcept>

namespace reflexd {
namespace {

sockaddr_in Loopback(int port) {
  return {.sin_family = AF_INET,
          .sin_port = htons(port),
          .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

void Pass(int client, int server, const Relay::Fault& fault) {
  pollfd ends[] = {{client, POLLIN}, {server, POLLIN}};
  while (poll(ends, 2, -1) > 0) {
    const bool asking = ends[0].revents != 0;
    std::string piece(1 << 16, '\0');
    const ssize_t size =
        read(asking ? client : server, piece.data(), piece.size());
    if (size <= 0) return;
    piece.resize(size);
    if (!asking && !fault(piece)) return;
    if (send(asking ? server : client, piece.data(), piece.size(),
             MSG_NOSIGNAL) < 0)
      return;
  }
}

}  // namespace

Relay::Relay(const std::string& server, Fault fault)
    : listener_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in own = Loopback(0);
  socklen_t size = sizeof own;
  if (bind(listener_, reinterpret_cast<sockaddr*>(&own), size) != 0 ||
      listen(listener_, 8) != 0 ||
      getsockname(listener_, reinterpret_cast<sockaddr*>(&own), &size) != 0) {
    throw std::runtime_error("the relay cannot listen");
  }
  address_ = "127.0.0.1:" + std::to_string(ntohs(own.sin_port));
  const sockaddr_in peer =
      Loopback(std::stoi(server.substr(server.rfind(':') + 1)));
  thread_ = std::thread([this, peer, fault = std::move(fault)] {
    for (int client = 0;
         (client = accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC)) >= 0;) {
      const int onward = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
      if (connect(onward, reinterpret_cast<const sockaddr*>(&peer),
                  sizeof peer) == 0)
        Pass(client, onward, fault);
      close(onward);
      close(client);
    }
  });
}

Relay::~Relay() {
  shutdown(listener_, SHUT_RDWR);
  thread_.join();
  close(listener_);
}

}  // namespace reflexd
