#pragma once

#include <chrono>
#include <cstdint>

namespace reflexd {

using Duration = std::chrono::steady_clock::duration;
using TimePoint = std::chrono::steady_clock::time_point;

inline constexpr TimePoint kNever = TimePoint::max();

inline double Seconds(Duration duration) {
  return std::chrono::duration<double>(duration).count();
}

inline Duration DurationOf(double seconds) {
  return std::chrono::ceil<Duration>(std::chrono::duration<double>(seconds));
}

// The time of day, for what is stored or compared between machines.
inline int64_t UnixNanos() {
  return std::chrono::nanoseconds(
             std::chrono::system_clock::now().time_since_epoch())
      .count();
}

// Monotonic time, which tests replace.
class Clock {
 public:
  virtual ~Clock() = default;
  virtual TimePoint Now() const { return std::chrono::steady_clock::now(); }
};

}  // namespace reflexd
