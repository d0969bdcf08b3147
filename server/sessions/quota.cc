#include "server/sessions/quota.h"

#include "absl/strings/str_format.h"
#include "core/base/text.h"

namespace reflexd {

SessionLoad SessionLoad::Of(const Version* version) {
  if (version == nullptr) return {};
  constexpr int64_t kRecordBytes = 256;
  const bool on_host = version->placement().device == DeviceChoice::kCpu;
  const int64_t floats = version->plan().output_size() +
                         (on_host ? 2 * version->plan().state_size() : 0);
  return {1, kRecordBytes + floats * int64_t{sizeof(float)}};
}

absl::Status SessionQuota::Take(SessionLoad load) {
  const MutexLock lock(mutex_);
  const SessionLoad after = taken_ + load;
  if (load.sessions > 0 && after.sessions > limit_.sessions) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the server would pass its limit of %d sessions; close some, or raise "
        "--max-sessions",
        limit_.sessions));
  }
  if (load.bytes > 0 && after.bytes > limit_.bytes) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the server's sessions would pass their limit of %s; close some, or "
        "raise --max-session-bytes",
        FormatBytes(limit_.bytes)));
  }
  taken_ = after;
  return absl::OkStatus();
}

void SessionQuota::TakeRegardless(SessionLoad load) {
  const MutexLock lock(mutex_);
  taken_ = taken_ + load;
}

}  // namespace reflexd
