#include "client/cpp/resend_policy.h"

#include "tests/support/testing.h"

namespace reflexd::client {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

// Resends as often as it may for one step, and returns how often that was.
int ResendAll(ResendPolicy& policy) {
  int resends = 0;
  for (; policy.CanResend(resends); ++resends) policy.NoteResend();
  return resends;
}

TEST(ResendPolicy, TheDelayFollowsRoundTripsButNotLostPackets) {
  ResendPolicy policy;
  EXPECT_FALSE(policy.delay());
  for (int i = 0; i < 50; ++i) policy.NoteRoundTrip(milliseconds(2));
  EXPECT_EQ(policy.delay(), microseconds(3500));
  policy.NoteRoundTrip(milliseconds(200));
  EXPECT_LT(policy.delay(), milliseconds(4));
  for (int i = 0; i < 50; ++i) policy.NoteRoundTrip(milliseconds(40));
  EXPECT_GT(policy.delay(), milliseconds(40));
}

TEST(ResendPolicy, ASlowServerGetsFewResendsAndALossyLinkMore) {
  for (const auto& [helps, most] : {std::pair{false, 40}, {true, 250}}) {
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
