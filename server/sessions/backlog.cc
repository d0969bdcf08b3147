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
    if (arrival.waited == Duration::zero()) return absl::OkStatus();
  }
  const double slowdown = arrival.crowded ? slowdown_ : 0;
  const double waited = Seconds(arrival.waited);
  const double wait =
      waited + Seconds(arrival.ahead) * slowdown / arrival.threads;
  if (longest_wait_ != Duration::zero() && wait > Seconds(longest_wait_)) {
    return Overloaded(wait, "--max-queue-time");
  }
  // Lasting overload holds the queue at its limit. Were that the deadline
  // itself, half of what runs would be late.
  const bool lasting =
      arrival.lasting || arrival.now - last_uncrowded_ > kLongestBurst;
  const double timeout = waited + Seconds(arrival.deadline - arrival.now);
  if (wait + Seconds(arrival.cost) * slowdown > (lasting ? 0.5 : 1) * timeout) {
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
