#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "core/base/mutex.h"
#include "server/models/version.h"

namespace reflexd {

// What sessions take of a server, or the change in that.
struct SessionLoad {
  int64_t sessions = 0;
  int64_t bytes = 0;  // Of the host's memory, roughly.

  // One session on `version`, or none for null.
  static SessionLoad Of(const Version* version);

  SessionLoad operator+(const SessionLoad& other) const {
    return {sessions + other.sessions, bytes + other.bytes};
  }
  SessionLoad operator-(const SessionLoad& other) const {
    return {sessions - other.sessions, bytes - other.bytes};
  }
};

// The server's limits on open sessions, shared by its models. Thread-safe.
class SessionQuota {
 public:
  explicit SessionQuota(SessionLoad limit) : limit_(limit) {}

  // Refuses only what would grow beyond a limit.
  absl::Status Take(SessionLoad load);
  // For sessions that were open before a limit was lowered.
  void TakeRegardless(SessionLoad load);
  void Return(SessionLoad load) { TakeRegardless(SessionLoad() - load); }

 private:
  const SessionLoad limit_;
  Mutex mutex_;
  SessionLoad taken_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reflexd
