#include "server/sessions/backlog.h"

#include <deque>

#include "tests/support/testing.h"

namespace reflexd {
namespace {

using std::chrono::milliseconds;

// One thread whose jobs take 1 ms, and are estimated at `cost`.
struct SimulatedQueue {
  void Arrive(Duration timeout) {
    for (; !ends.empty() && ends.front() <= now; ends.pop_front()) {
      backlog.Learn(cost, milliseconds(1));
    }
    if (!backlog
             .Judge({cost, std::ssize(ends) * cost, now, now + timeout, 1,
                     ends.size() > 2})
             .ok()) {
      ++refused;
      return;
    }
    ends.push_back((ends.empty() ? now : ends.back()) + milliseconds(1));
    longest = std::max(longest, ends.back() - now);
    if (ends.back() <= now + timeout) ++on_time;
  }

  void Offer(int a_millisecond, int for_milliseconds, Duration timeout) {
    for (int i = 0; i < a_millisecond * for_milliseconds; ++i) {
      now += Duration(milliseconds(1)) / a_millisecond;
      Arrive(timeout);
    }
  }

  Duration cost = milliseconds(1);
  Backlog backlog{milliseconds(200)};
  TimePoint now;
  std::deque<TimePoint> ends;
  Duration longest{};
  int on_time = 0;
  int refused = 0;
};

TEST(Backlog, KeepsTheUsefulRateAtFiveTimesCapacityHoweverWrongTheEstimate) {
  for (const int microseconds : {50, 1000, 20'000}) {
    SimulatedQueue queue{.cost = std::chrono::microseconds(microseconds)};
    queue.Offer(5, 1000, milliseconds(20));
    queue.on_time = 0;
    queue.Offer(5, 1000, milliseconds(20));
    EXPECT_NEAR(queue.on_time, 1000, 10) << microseconds;
  }
}

TEST(Backlog, BoundsTheWaitOfWorkWithoutADeadline) {
  SimulatedQueue queue;
  queue.Offer(5, 2000, std::chrono::hours(1));
  EXPECT_GT(queue.longest, milliseconds(150));
  EXPECT_LT(queue.longest, milliseconds(210));
}

TEST(Backlog, TakesABurstThatCanStillBeOnTime) {
  SimulatedQueue queue;
  for (int tick = 0; tick < 50; ++tick) {
    queue.now += milliseconds(20);
    for (int robot = 0; robot < 19; ++robot) queue.Arrive(milliseconds(20));
  }
  EXPECT_EQ(queue.refused, 0);
}

}  // namespace
}  // namespace reflexd
