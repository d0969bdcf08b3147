#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

namespace reflexd {

// The times of one load run.
struct LoadSchedule {
  using Clock = std::chrono::steady_clock;
  using Time = Clock::time_point;

  Time start;
  Time measured_from;  // The end of the warm-up.
  Time end;
  Time give_up;
  // Both zero unless the rate is fixed.
  std::chrono::nanoseconds period{0};
  std::chrono::nanoseconds deadline{0};

  bool paced() const { return period.count() > 0; }
  bool Measures(Time time) const { return time >= measured_from && time < end; }

  // How many of first_tick, first_tick + period, ... are measured.
  int64_t MeasuredTicks(Time first_tick) const {
    const auto ticks_before = [&](Time time) {
      return std::max<int64_t>(
          0, (time - first_tick + period - Clock::duration(1)) / period);
    };
    return ticks_before(end) - ticks_before(measured_from);
  }
};

}  // namespace reflexd
