#pragma once

#include <chrono>
#include <optional>

namespace reflexd {

// The longest that a thread of low priority should keep a processor that
// another thread wants.
inline constexpr std::chrono::microseconds kLowPrioritySlice(100);

// Tells when a slice of running time is over.
class SliceTimer {
 public:
  // If it is, the next one begins.
  bool IsOver(std::chrono::steady_clock::time_point now) {
    if (now < end_) return false;
    end_ = now + kLowPrioritySlice;
    return true;
  }

 private:
  std::chrono::steady_clock::time_point end_;
};

// Only threads of low priority have one.
inline constinit thread_local std::optional<SliceTimer> this_threads_slice;

void YieldIfSliceIsOver();

// Long computations call this every few tens of microseconds, with no lock held
// that a step needs. On a thread of normal priority it does nothing.
//
// A low priority only makes a thread's turns rare. Once it has the processor,
// Linux may leave it there until the next timer tick, up to 4 ms or even 10 ms
// later, while a robot's step waits.
inline void GiveWay() {
  if (this_threads_slice) YieldIfSliceIsOver();
}

}  // namespace reflexd
