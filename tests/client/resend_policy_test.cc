#include "client/cpp/resend_policy.h"

#include "tests/support/testing.h"

namespace reflexd::client {
namespace {

using std::chrono::milliseconds;

// Resends as often as it may for one step, and returns how often that was.
int ResendAll(ResendPolicy& policy) {
  int resends = 0;
  for (; policy.CanResend(resends); ++resends) policy.NoteResend();
  return resends;
}

// In milliseconds, or -1 for never.
double Delay(const ResendPolicy& policy, milliseconds timeout) {
  const ResendPolicy::Time now;
  const ResendPolicy::Time next = policy.NextTime(now, now, now + timeout);
  return next == ResendPolicy::Time::max()
             ? -1
             : std::chrono::duration<double, std::milli>(next - now).count();
}

TEST(ResendPolicy, TheDelayFollowsRoundTripsAndDeadlinesButNotLostPackets) {
  constexpr milliseconds kLong(5000);
  ResendPolicy policy;
  EXPECT_EQ(Delay(policy, kLong), -1);
  for (int i = 0; i < 50; ++i) policy.NoteRoundTrip(milliseconds(2));
  EXPECT_EQ(Delay(policy, kLong), 7);
  EXPECT_EQ(Delay(policy, milliseconds(10)), 3.5);
  EXPECT_EQ(Delay(policy, milliseconds(5)), -1);
  policy.NoteRoundTrip(milliseconds(200));
  EXPECT_LT(Delay(policy, milliseconds(10)), 4);
  for (int i = 0; i < 50; ++i)
    policy.NoteRoundTrip(milliseconds(1 + i % 2 * 4));
  EXPECT_GT(Delay(policy, kLong), 9);
  EXPECT_LT(Delay(policy, milliseconds(20)), 6);
  for (int i = 0; i < 50; ++i) policy.NoteRoundTrip(milliseconds(40));
  EXPECT_GT(Delay(policy, kLong), 40);
}

TEST(ResendPolicy, ASlowServerGetsFewResendsAndALossyLinkMore) {
  for (const auto& [helps, most] : {std::pair{false, 100}, {true, 333}}) {
    ResendPolicy policy;
    int resends = 0;
    for (int step = 0; step < 1000; ++step) {
      const int count = ResendAll(policy);
      EXPECT_LE(count, 4);
      policy.NoteAnswer(helps ? count : 0);
      resends += count;
    }
    EXPECT_NEAR(resends, most + 15, 2);
  }
}

TEST(ResendPolicy, AnOverloadedServerGetsNone) {
  ResendPolicy policy;
  policy.NoteOverload();
  EXPECT_EQ(ResendAll(policy), 0);
}

}  // namespace
}  // namespace reflexd::client
