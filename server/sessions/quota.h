#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "core/base/mutex.h"
#include "server/models/version.h"
#include "server/sessions/share_ledger.h"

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

// The server's limits on open sessions, shared by its models and divided fairly
// among their owners. Thread-safe.
class SessionQuota {
 public:
  explicit SessionQuota(SessionLoad limit)
      : sessions_(limit.sessions), bytes_(limit.bytes) {}

  // Refuses only what would grow beyond a limit, or beyond the owner's share.
  absl::Status Take(absl::string_view owner, SessionLoad load);
  // Whether `load` fits the limits, whoever owns it.
  absl::Status CheckRoom(SessionLoad load) const;
  // For sessions that come from elsewhere.
  void TakeRegardless(absl::string_view owner, SessionLoad load);
  void Return(absl::string_view owner, SessionLoad load) {
    TakeRegardless(owner, SessionLoad() - load);
  }

 private:
  absl::Status CheckLimits(SessionLoad load) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable Mutex mutex_;
  ShareLedger sessions_ ABSL_GUARDED_BY(mutex_);
  ShareLedger bytes_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reflexd
