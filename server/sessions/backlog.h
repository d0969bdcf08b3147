#pragma once

#include "absl/status/status.h"
#include "server/observe/clock.h"

namespace reflexd {

// Tells which work would wait too long in a queue, so that it is refused at
// once and the rest stays on time. Costs are estimates, in the time of one
// thread, which it corrects by what work has really taken. Not thread-safe.
class Backlog {
 public:
  // With a `longest_wait` of zero, only deadlines count.
  explicit Backlog(Duration longest_wait) : longest_wait_(longest_wait) {}

  struct Arrival {
    Duration cost;
    Duration ahead;  // The cost of what would run before it.
    TimePoint now;
    TimePoint deadline;
    int threads;  // That work on the queue.
    // Whether enough is waiting to keep them busy. If not, no estimate refuses
    // anything: that keeps the correction fresh, and a wrong one harmless.
    bool crowded;
    Duration waited{};  // In a transport that is behind, before `now`.
    // Whether the overload is known to last, even if this queue is short.
    bool lasting = false;
  };

  // OK, or RESOURCE_EXHAUSTED.
  absl::Status Judge(const Arrival& arrival);
  // Only for work that ran as it would under load.
  void Learn(Duration cost, Duration took);

 private:
  const Duration longest_wait_;
  double slowdown_ = 0.5;  // Hopeful, so that a mere guess refuses little.
  TimePoint last_uncrowded_;
};

}  // namespace reflexd
