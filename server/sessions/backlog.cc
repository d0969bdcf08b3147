#include "server/sessions/backlog.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace reflexd {
namespace {

// A queue that has been crowded for this long is no burst.
constexpr std::chrono::milliseconds kLongestBurst(100);

absl::Status Overloaded(double wait, const char* limit) {
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the server is overloaded: the request would wait about %d ms, too long "
      "for %s, so it did not run; slow down, or add a replica",
      static_cast<int64_t>(wait * 1e3) + 1, limit));
}

}  // namespace

absl::Status Backlog::Judge(const Arrival& arrival) {
  if (!arrival.crowded) {
    last_uncrowded_ = arrival.now;
    return absl::OkStatus();
  }
  const double wait = Seconds(arrival.ahead) * slowdown_ / arrival.threads;
  if (longest_wait_ != Duration::zero() && wait > Seconds(longest_wait_)) {
    return Overloaded(wait, "--max-queue-time");
  }
  // Lasting overload holds the queue at its limit. Were that the deadline
  // itself, half of what runs would be late.
  const double share = arrival.now - last_uncrowded_ > kLongestBurst ? 0.5 : 1;
  if (wait + Seconds(arrival.cost) * slowdown_ >
      share * Seconds(arrival.deadline - arrival.now)) {
    return Overloaded(wait, "its deadline");
  }
  return absl::OkStatus();
}

void Backlog::Learn(Duration cost, Duration took) {
  // One stall, such as a lost time slice, must not close the door.
  const double seen = std::min(Seconds(took) / Seconds(cost), 3 * slowdown_);
  slowdown_ = std::max(slowdown_ + (seen - slowdown_) / 8, 0.01);
}

}  // namespace reflexd
