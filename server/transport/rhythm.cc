#include "server/transport/rhythm.h"

#include <algorithm>

namespace reflexd {
namespace {

constexpr int kSteadyBeats = 3;
// A thread that a timer wakes runs about this much later.
constexpr std::chrono::microseconds kWakingTime(60);

}  // namespace

void Rhythm::NoteRequest(TimePoint now) {
  if (request_) {
    long_pauses_ = now - reply_ > spin_ ? std::min(long_pauses_ + 1, 2) : 0;
    const Duration interval = now - *request_;
    const Duration error = std::chrono::abs(interval - period_);
    if (error <= spin_) {
      period_ += (interval - period_) / 8;
      jitter_ += (error - jitter_) / 8;
      beats_ = std::min(beats_ + 1, 2 * kSteadyBeats);
    } else if (beats_ > kSteadyBeats) {
      --beats_;  // One late request makes two odd intervals, but no new rate.
    } else {
      period_ = interval;
      jitter_ = spin_ / 4;
      beats_ = 0;
    }
  }
  request_ = now;
}

std::optional<Rhythm::Window> Rhythm::NoteReply(TimePoint now) {
  reply_ = now;
  if (spin_ == Duration::zero()) return std::nullopt;
  if (long_pauses_ < 2) return Window{now, now + spin_};
  if (beats_ < kSteadyBeats) return std::nullopt;
  const TimePoint expected = *request_ + period_;
  const Duration lead = std::min<Duration>(kWakingTime + 3 * jitter_, spin_);
  return Window{std::max(now, expected - lead), expected + spin_};
}

}  // namespace reflexd
