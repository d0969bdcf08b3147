#include "server/sessions/quota.h"

#include "absl/strings/str_format.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {

SessionLoad SessionLoad::Of(const Version* version) {
  if (version == nullptr) return {};
  constexpr int64_t kRecordBytes = 312;
  const bool on_host = version->placement().device == DeviceChoice::kCpu;
  const int64_t floats = version->plan().output_size() +
                         (on_host ? 2 * version->plan().state_size() : 0);
  return {1, kRecordBytes + floats * int64_t{sizeof(float)}};
}

absl::Status SessionQuota::Take(absl::string_view owner, SessionLoad load) {
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(CheckLimits(load));
  ShareLedger::Account& sessions = sessions_.AccountOf(owner);
  ShareLedger::Account& bytes = bytes_.AccountOf(owner);
  const bool too_many =
      sessions_.Ask(sessions, load.sessions) != ShareLedger::Answer::kGranted;
  if (too_many ||
      bytes_.Ask(bytes, load.bytes) != ShareLedger::Answer::kGranted) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the sessions of %s would pass their share of %s; close some, or "
        "raise that flag",
        Quote(owner), too_many ? "--max-sessions" : "--max-session-bytes"));
  }
  sessions_.Add(sessions, load.sessions);
  bytes_.Add(bytes, load.bytes);
  return absl::OkStatus();
}

absl::Status SessionQuota::CheckRoom(SessionLoad load) const {
  const MutexLock lock(mutex_);
  return CheckLimits(load);
}

absl::Status SessionQuota::CheckLimits(SessionLoad load) const {
  if (load.sessions > 0 && load.sessions > sessions_.free()) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the server would pass its limit of %d sessions; close some, or raise "
        "--max-sessions",
        sessions_.limit()));
  }
  if (load.bytes > 0 && load.bytes > bytes_.free()) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the server's sessions would pass their limit of %s; close some, or "
        "raise --max-session-bytes",
        FormatBytes(bytes_.limit())));
  }
  return absl::OkStatus();
}

void SessionQuota::TakeRegardless(absl::string_view owner, SessionLoad load) {
  const MutexLock lock(mutex_);
  sessions_.Add(sessions_.AccountOf(owner), load.sessions);
  bytes_.Add(bytes_.AccountOf(owner), load.bytes);
}

}  // namespace reflexd
