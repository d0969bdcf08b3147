#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "client/cpp/credentials.h"

namespace reflexd::client {

// A TCP connection of its own, opened by its first use, and the token that goes
// with it. Replies may have any size. Thread-safe.
class Link {
 public:
  Link(const ClientOptions& options, Credentials credentials);

  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }
  const Credentials& credentials() const { return credentials_; }
  // Adds the token and, unless it is empty, the routing key.
  void AddHeaders(const std::string& routing_key,
                  grpc::ClientContext& context) const;

 private:
  const Credentials credentials_;
  std::shared_ptr<grpc::Channel> channel_;
};

// The link that a client's calls share. Thread-safe.
class Transport {
 public:
  static absl::StatusOr<std::shared_ptr<Transport>> Open(
      const ClientOptions& options);

  ~Transport();

  const ClientOptions& options() const { return options_; }
  std::shared_ptr<const Link> link() const;

  // Replaces `failed` if it is still the current link. A new link has no
  // back-off to sit out, resolves the name again, may reach another replica,
  // and has what the credentials' files hold now. Does not wait.
  void Renew(const Link& failed);

  // Connects the current link, unless `connect_timeout` is zero.
  absl::Status AwaitConnection() const;

  // The current link once it has connected or failed to, or null at `deadline`.
  // Another thread connects it, since setting up TLS can take 100 ms.
  std::shared_ptr<const Link> SettledLink(
      std::chrono::steady_clock::time_point deadline);

 private:
  explicit Transport(ClientOptions options) : options_(std::move(options)) {}
  void ConnectWhenWanted();

  const ClientOptions options_;
  mutable std::mutex mutex_;  // Guards all that follows.
  std::condition_variable changed_;
  std::shared_ptr<const Link> link_;
  bool wanted_ = false;
  bool stopping_ = false;
  std::thread connector_;  // Started when it is first wanted.
};

absl::Status FromGrpc(const grpc::Status& status);

// The longest wait, which keeps sums of times from overflowing.
inline constexpr std::chrono::nanoseconds kLongestWait =
    std::chrono::hours(24 * 365);

// `timeout` from now, on the clock that gRPC takes.
inline std::chrono::system_clock::time_point DeadlineIn(
    std::chrono::nanoseconds timeout) {
  return std::chrono::system_clock::now() + std::min(timeout, kLongestWait);
}

}  // namespace reflexd::client
