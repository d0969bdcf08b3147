#pragma once

#include <chrono>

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

// Monotonic time, which tests replace.
class Clock {
 public:
  virtual ~Clock() = default;
  virtual TimePoint Now() const { return std::chrono::steady_clock::now(); }
};

}  // namespace reflexd
