#include "server/transport/rhythm.h"

#include "tests/support/testing.h"

namespace reflexd {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

constexpr microseconds kSpin(250);

class RhythmTest : public testing::Test {
 protected:
  // A request comes `interval` after the last, and is answered in 10 us.
  // Returns whether the server was polling for it.
  bool Arrive(Duration interval) {
    now_ += interval;
    const bool polled =
        window_ && window_->from <= now_ && now_ < window_->until;
    if (window_) polled_for_ += std::min(now_, window_->until) - window_->from;
    rhythm_.NoteRequest(now_);
    window_ = rhythm_.NoteReply(now_ + microseconds(10));
    return polled;
  }

  Rhythm rhythm_{kSpin};
  TimePoint now_;
  std::optional<Rhythm::Window> window_;
  Duration polled_for_{};
};

TEST_F(RhythmTest, StepsBackToBackAreAllPolledForDespiteOnePause) {
  Arrive({});
  for (int i = 0; i < 20; ++i) EXPECT_TRUE(Arrive(microseconds(20 + i * 10)));
  EXPECT_FALSE(Arrive(milliseconds(5)));
  EXPECT_TRUE(Arrive(microseconds(20)));
}

TEST_F(RhythmTest, ASteadyRobotIsPolledForJustAheadOfItsSteps) {
  for (int i = 0; i < 20; ++i) Arrive(milliseconds(20));
  polled_for_ = {};
  for (int i = 0; i < 100; ++i)
    EXPECT_TRUE(Arrive(milliseconds(20) + microseconds(i % 2 == 0 ? 20 : -20)));
  EXPECT_LT(polled_for_ / 100, microseconds(150));

  Arrive(milliseconds(23));
  Arrive(milliseconds(17));
  EXPECT_TRUE(Arrive(milliseconds(20))) << "one late step is no new rate";
  for (int i = 0; i < 10; ++i) Arrive(milliseconds(1));
  EXPECT_TRUE(Arrive(milliseconds(1)));
}

TEST_F(RhythmTest, AnIrregularRobotIsNotPolledFor) {
  for (int i = 0; i < 20; ++i) Arrive(milliseconds(2 + i * 7 % 11));
  EXPECT_FALSE(window_);
}

TEST(Rhythm, NeverPollsWithoutSpin) {
  Rhythm rhythm({});
  for (int i = 0; i < 20; ++i) {
    rhythm.NoteRequest(TimePoint() + milliseconds(i));
    EXPECT_FALSE(rhythm.NoteReply(TimePoint() + milliseconds(i)));
  }
}

}  // namespace
}  // namespace reflexd
