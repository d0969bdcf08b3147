#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "client/cpp/call_queue.h"
#include "client/cpp/credentials.h"

namespace reflexd::client {

// A TCP connection of its own, opened by its first use, and the token that goes
// with it. Replies may have any size. Thread-safe.
class Link {
 public:
  Link(const ClientOptions& options, Credentials credentials);

  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }
  const Credentials& credentials() const { return credentials_; }
  // That header's value, or empty without a token.
  std::string authorization() const;
  // Adds the token and, unless it is empty, the routing key.
  void AddHeaders(const std::string& routing_key,
                  grpc::ClientContext& context) const;

 private:
  const Credentials credentials_;
  std::shared_ptr<grpc::Channel> channel_;
};

// The links that a client's calls share: the first, and the spares on which
// overdue steps are sent again. Thread-safe.
class Transport {
 public:
  static constexpr size_t kLinks = 6;

  static absl::StatusOr<std::shared_ptr<Transport>> Open(
      const ClientOptions& options);

  ~Transport();

  const ClientOptions& options() const { return options_; }
  std::shared_ptr<const Link> link(size_t index = 0);

  // Replaces `failed` if it is still one of the links. A new link has no
  // back-off to sit out, resolves the name again, may reach another replica,
  // and has what the credentials' files hold now. Does not wait.
  void Renew(const Link& failed);

  // Connects the first link, unless `connect_timeout` is zero.
  absl::Status AwaitConnection();

  // The link if it has connected or failed to. Otherwise it returns null, and
  // another thread connects it, since setting up TLS can take 100 ms.
  std::shared_ptr<const Link> SettledLink(size_t index);

 private:
  explicit Transport(ClientOptions options) : options_(std::move(options)) {}
  void ConnectWhenWanted();

  const ClientOptions options_;
  std::mutex mutex_;  // Guards all that follows.
  std::condition_variable changed_;
  std::array<std::shared_ptr<const Link>, kLinks> links_;  // Made when needed.
  std::array<bool, kLinks> wanted_ = {};
  bool stopping_ = false;
  std::thread connector_;  // Started when it is first wanted.
};

absl::Status FromGrpc(const grpc::Status& status);

// `timeout` from now, on the clock that gRPC takes.
inline std::chrono::system_clock::time_point DeadlineIn(
    std::chrono::nanoseconds timeout) {
  return std::chrono::system_clock::now() + std::min(timeout, kLongestWait);
}

}  // namespace reflexd::client
