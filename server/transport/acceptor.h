#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "core/base/mutex.h"
#include "server/transport/connection_table.h"
#include "server/transport/server_socket.h"

namespace reflexd {

// Accepts the connections of every listener on one thread, within the limits of
// a ConnectionTable, and hands each to its server once the client has spoken.
// gRPC's own listener has no such limits, and in 1.51 it stops for good when
// the process runs out of descriptors. Thread-safe.
class Acceptor {
 public:
  // Takes ownership of the non-blocking socket `connection`. It must not wait.
  using Serve = std::function<void(int listener, int connection)>;

  // Listens until it is destroyed. Connections that were handed over stay open.
  class Listening {
   public:
    Listening(Acceptor& acceptor, std::unique_ptr<ServerSocket> socket)
        : acceptor_(acceptor), socket_(std::move(socket)) {}
    ~Listening() { acceptor_.Remove(*socket_); }
    Listening(const Listening&) = delete;

   private:
    Acceptor& acceptor_;
    const std::unique_ptr<ServerSocket> socket_;
  };

  static absl::StatusOr<std::unique_ptr<Acceptor>> Start(
      ConnectionLimits limits);
  ~Acceptor();

  // `server` becomes the origin of the connections in the table.
  absl::StatusOr<std::unique_ptr<Listening>> Listen(
      std::unique_ptr<ServerSocket> socket, const void* server, Serve serve);

  ConnectionTable& connections() { return connections_; }

 private:
  struct Listener {
    const void* server;
    Serve serve;
  };
  struct Silent {
    int listener;
    ConnectionPtr connection;
  };

  Acceptor(int epoll, int wake, ConnectionLimits limits);

  void Run();
  // Returns false if the process has no descriptor or memory to spare.
  bool Accept(int listener) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OnReadable(int descriptor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Remove(const ServerSocket& socket);
  bool Watch(int descriptor) const;
  void Unwatch(int descriptor) const;

  const int epoll_;
  const int wake_;
  ConnectionTable connections_;
  Mutex mutex_;
  // Both are by descriptor.
  std::map<int, Listener> listeners_ ABSL_GUARDED_BY(mutex_);
  std::map<int, Silent> silent_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

// The Connection::Origin::peer of a connection that gRPC calls `uri`.
std::string PeerFromUri(std::string uri);
// The same, of a connected socket.
std::string PeerOfSocket(int socket);

}  // namespace reflexd
