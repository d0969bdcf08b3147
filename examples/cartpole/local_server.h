#pragma once

#include <sys/types.h>

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace cartpole {

// A reflexd process on a free loopback port, with a temporary data directory.
// Destroying this object stops the one and removes the other.
class LocalServer {
 public:
  // Runs the reflexd that lies beside this program, and waits until it serves.
  // Call it from the main thread: the server ends when that thread does.
  static absl::StatusOr<std::unique_ptr<LocalServer>> Start(
      const std::string& model, const std::string& model_file);
  ~LocalServer();
  LocalServer(const LocalServer&) = delete;
  LocalServer& operator=(const LocalServer&) = delete;

  const std::string& address() const { return address_; }
  // A shell command that starts the same server at the same address.
  std::string ShellCommand() const;

 private:
  LocalServer() = default;
  absl::Status Spawn();
  absl::Status AwaitReady();
  bool HasExited();
  std::string log_path() const { return directory_ + "/log"; }

  std::vector<std::string> command_;  // Without the address and the directory.
  std::string directory_;
  std::string address_;
  pid_t pid_ = -1;
};

}  // namespace cartpole
