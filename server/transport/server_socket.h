#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/transport/address.h"

namespace reflexd {

// Owns the bound sockets of one address. Until Listen, clients are refused.
class ServerSocket {
 public:
  // What the host 0.0.0.0 stands for.
  enum class Wildcard { kIpv4, kIpv4AndIpv6 };

  // Binds every address that the host stands for, all to one port.
  static absl::StatusOr<std::unique_ptr<ServerSocket>> BindTcp(
      const Address& address, Wildcard wildcard);
  // Replaces a socket file that no server listens on, and removes its own file
  // when it is destroyed.
  static absl::StatusOr<std::unique_ptr<ServerSocket>> BindUnix(
      const std::string& path);

  ~ServerSocket();
  ServerSocket(const ServerSocket&) = delete;

  absl::Status Listen() const;

  // Non-blocking.
  const std::vector<int>& descriptors() const { return descriptors_; }
  // HOST:PORT with the port that was bound, or unix:PATH.
  const std::string& name() const { return name_; }

 private:
  ServerSocket() = default;

  std::vector<int> descriptors_;
  std::string name_;
  std::string path_;
};

}  // namespace reflexd
