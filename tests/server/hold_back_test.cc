#include "server/sessions/hold_back.h"

#include <queue>
#include <vector>

#include "server/sessions/backlog.h"
#include "server/transport/turn_queue.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

using namespace std::chrono_literals;

// Robots at 50 Hz, and a transport that takes 100 us to answer or to refuse a
// request. So it can serve 200 of them.
struct SimulatedFleet {
  static constexpr Duration kPeriod = 20ms;
  static constexpr Duration kCost = 100us;

  explicit SimulatedFleet(int robots) {
    for (int i = 0; i < robots; ++i) sent.push(now + kPeriod * i / robots);
  }

  // Returns the steps that were on time, as a share of the most there can be.
  double Run(Duration time) {
    on_time = 0;
    for (const TimePoint end = now + time; now < end;) {
      if (turns.empty()) now = std::max(now, sent.top());
      for (; !sent.empty() && sent.top() <= now; sent.pop()) {
        turns.Push(one_client ? "" : std::to_string(++requests),
                   [this, tick = sent.top()] { Answer(tick); });
      }
      turns.Pop()();
    }
    return on_time * Seconds(kCost) / Seconds(time);
  }

  void Answer(TimePoint tick) {
    hold_back.NoteRequest(now);
    const absl::Status verdict =
        backlog.Judge({.now = now,
                       .deadline = tick + kPeriod,
                       .threads = 1,
                       .waited = turns.crowded() ? now - tick : Duration(),
                       .lasting = hold_back.IsHolding(now)});
    Duration hold{};
    if (!verdict.ok()) {
      turns.FavourNewest();
      hold = hold_back.Refuse("", now);
    }
    longest_hold = std::max(longest_hold, hold);
    now += kCost;
    if (verdict.ok() && now <= tick + kPeriod) ++on_time;
    const TimePoint free = obedient ? now + hold : now;
    sent.push(tick + ((free - tick) / kPeriod + 1) * kPeriod);
  }

  TimePoint now = TimePoint() + 1h;
  std::priority_queue<TimePoint, std::vector<TimePoint>, std::greater<>> sent;
  TurnQueue turns;
  Backlog backlog{1s};
  HoldBack hold_back;
  bool obedient = true;
  bool one_client = true;
  int requests = 0;
  int on_time = 0;
  Duration longest_hold{};
};

TEST(HoldBack, KeepsMostOfAFullTransportsRateOnTime) {
  for (const bool one_client : {true, false}) {
    for (const int robots : {300, 1000, 4000}) {
      SimulatedFleet fleet(robots);
      fleet.one_client = one_client;
      fleet.Run(4s);
      EXPECT_GT(fleet.Run(1s), 0.8) << robots << " " << one_client;
    }
  }
}

TEST(HoldBack, RobotsThatIgnoreItAreServedNewestFirst) {
  for (const bool one_client : {true, false}) {
    SimulatedFleet fleet(1000);
    fleet.one_client = one_client;
    fleet.obedient = false;
    fleet.Run(2s);
    EXPECT_GT(fleet.Run(1s), 0.8) << one_client;
    EXPECT_GT(fleet.longest_hold, Duration::zero());
  }
}

TEST(HoldBack, AStallOfAServerWithRoomHoldsNobodyBack) {
  SimulatedFleet fleet(140);
  EXPECT_NEAR(fleet.Run(1s), 0.7, 0.001);
  fleet.now += 300ms;
  fleet.Run(100ms);
  EXPECT_EQ(fleet.longest_hold, Duration::zero());
  EXPECT_NEAR(fleet.Run(1s), 0.7, 0.001);
}

TEST(HoldBack, OneNamesFloodDoesNotHoldAnotherBackAndIsForgotten) {
  HoldBack hold_back;
  TimePoint now = TimePoint() + 1h;
  for (int i = 0; i < 10'000; ++i) {
    hold_back.NoteRequest(now += 100us);
    hold_back.Refuse("greedy", now);
  }
  EXPECT_EQ(hold_back.Refuse("greedy", now), HoldBack::kLongest);
  EXPECT_EQ(hold_back.Refuse("other", now), Duration::zero());
  EXPECT_TRUE(hold_back.IsHolding(now));
  now += 500ms;
  EXPECT_LT(hold_back.Refuse("greedy", now), 2ms);
  now += HoldBack::kLongest;
  EXPECT_FALSE(hold_back.IsHolding(now));
  EXPECT_EQ(hold_back.Refuse("greedy", now), Duration::zero());
}

}  // namespace
}  // namespace reflexd
