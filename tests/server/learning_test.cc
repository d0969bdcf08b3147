#include <atomic>
#include <future>
#include <random>

#include "server/learning/return_verdict.h"
#include "server/learning/transition_builder.h"
#include "server/sessions/pacer.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

using std::chrono::hours;
using testing::ElementsAre;
using testing::HasSubstr;

// Plays one input and one action through the blocks of a log.
class TransitionBuilderTest : public testing::Test {
 protected:
  // A step's mark is 100 more than its number, and its action its input's half.
  void Step(uint64_t number, float input, uint32_t earlier_mark,
            const std::string& session = "a") {
    LoggedRun run{.head = {.session = session,
                           .first_step = number,
                           .earlier_mark = earlier_mark},
                  .ports = ports_,
                  .values = {input, input / 2}};
    run.steps.push_back({++time_, run.values.data(),
                         static_cast<uint32_t>(100 + number),
                         /*started=*/earlier_mark == 0});
    Must(builder_.Add({&run, 1}));
  }

  void Report(RunEvent event, const std::string& session = "a") {
    event.time = ++time_;
    event.mark = 100 + event.step;
    const LoggedRun run{
        .head = {.session = session}, .ports = ports_, .events = {event}};
    Must(builder_.Add({&run, 1}));
  }

  absl::Status Note(const ReportedStep& step) {
    if (step.episode) returns_.push_back(step.episode->total_reward);
    const learn::Transition* const t = step.transition;
    if (t == nullptr) {
      seen_.emplace_back("unusable");
      return absl::OkStatus();
    }
    seen_.push_back(absl::StrFormat(
        "%s%g do %g get %g%s%s%s", t->follows ? "then " : "", t->observation[0],
        t->action[0], t->reward,
        t->next_observation.empty()
            ? ""
            : absl::StrFormat(" see %g", t->next_observation[0]),
        t->truncated ? " cut" : "", t->overridden ? " overridden" : ""));
    return absl::OkStatus();
  }

  const std::shared_ptr<const RecordedPorts> ports_ =
      std::make_shared<RecordedPorts>(
          RecordedPorts{.inputs = {{"x", {1}}}, .outputs = {{"y", {1}}}});
  TransitionBuilder builder_{
      {.observation_size = 1, .action_size = 1, .max_robots = 4},
      [this](const ReportedStep& step) { return Note(step); }};
  int64_t time_ = 0;
  std::vector<std::string> seen_;
  std::vector<double> returns_;
};

TEST_F(TransitionBuilderTest, JoinsAStepWithItsReportAndTheNextObservation) {
  const float final = 9;
  const float executed = -1;
  Step(0, 2, 0);
  Report({.step = 0, .reward = 1});
  Step(1, 4, 100);
  Report({.step = 1,
          .reward = 5,
          .truncated = true,
          .executed = {&executed, 1},
          .final_observation = {&final, 1}});
  EXPECT_THAT(seen_, ElementsAre("2 do 1 get 1 see 4",
                                 "then 4 do -1 get 5 see 9 cut overridden"));
  EXPECT_THAT(returns_, ElementsAre(6));
}

TEST_F(TransitionBuilderTest, LeavesOutStepsThatTheRobotGaveUpOn) {
  Step(0, 2, 0);
  Report({.step = 0});
  Step(1, 4, 100);
  Step(2, 4, 100);  // A simulator has waited.
  Report({.step = 2});
  Step(3, 6, 102);
  Step(4, 8, 102);  // A real robot has moved on.
  Report({.step = 4, .terminated = true});
  EXPECT_THAT(seen_, ElementsAre("2 do 1 get 0 see 4",
                                 "then 4 do 2 get 0 see 6", "8 do 4 get 0"));
}

TEST_F(TransitionBuilderTest, ACloseOrAResetCutsAnEpisodeOff) {
  Step(0, 2, 0);
  Report({.step = 0});
  Step(1, 4, 0);
  Report({.step = 1});
  Report({.closes = true});
  EXPECT_THAT(seen_, ElementsAre("2 do 1 get 0 cut", "4 do 2 get 0 cut"));
  EXPECT_TRUE(returns_.empty());
}

TEST_F(TransitionBuilderTest, CannotUseAReportWithoutItsStep) {
  Step(0, 2, 0);
  Report({.step = 7});
  Step(8, 4, 107);
  Report({.step = 8, .terminated = true});
  EXPECT_THAT(seen_, ElementsAre("unusable", "4 do 2 get 0"));
  EXPECT_TRUE(returns_.empty());
}

TEST_F(TransitionBuilderTest, ForgetsTheRobotsThatAreSilentLongest) {
  for (const char* session : {"a", "b", "c", "d", "e"}) Step(0, 2, 0, session);
  Report({.step = 0, .terminated = true}, "a");
  Report({.step = 0, .terminated = true}, "e");
  EXPECT_THAT(seen_, ElementsAre("unusable", "2 do 1 get 0"));
}

// Episodes one after another, of which `unchanged` ran on the first weights.
EpisodeHistory HistoryOf(const std::vector<double>& returns, size_t unchanged) {
  EpisodeHistory history;
  for (size_t i = 0; i < returns.size(); ++i) {
    history.Add({returns[i], 1, i, i < unchanged ? 0U : 1U,
                 i + 1 < unchanged ? 0U : 1U});
  }
  return history;
}

std::vector<double> Returns(std::vector<double> first, size_t count,
                            double rest) {
  first.resize(count, rest);
  return first;
}

Spread Served(double each) { return {.count = 50, .mean = each}; }

TEST(ReturnVerdictTest, SeldomHoldsAnUnchangedPolicyAndHoldsAWorseOne) {
  std::mt19937 random(1);
  std::normal_distribution<double> noise(-150, 80);
  const auto share_held = [&](double loss) {
    constexpr int kTrials = 400;
    int held = 0;
    for (int trial = 0; trial < kTrials; ++trial) {
      std::vector<double> returns(100);
      for (size_t i = 0; i < returns.size(); ++i)
        returns[i] = noise(random) - (i < 50 ? 0 : loss);
      held += !ReasonToHoldByReturns(HistoryOf(returns, 5), {1, true}).empty();
    }
    return static_cast<double>(held) / kTrials;
  };
  EXPECT_LT(share_held(0), 0.05);
  EXPECT_GT(share_held(100), 0.85);
}

TEST(ReturnVerdictTest, FewEpisodesAreEnoughOnlyIfTheyAreClearlyBetter) {
  EXPECT_EQ(
      ReasonToHoldByReturns(HistoryOf({1, 2, 1, 90, 91, 92}, 3), {1, true}),
      "");
  EXPECT_THAT(ReasonToHoldByReturns(HistoryOf(Returns({}, 6, 5), 3), {1, true}),
              HasSubstr("too few episodes"));
  EXPECT_THAT(
      ReasonToHoldByReturns(HistoryOf(Returns({}, 99, 5), 99), {1, true}),
      HasSubstr("too few episodes"));
  EXPECT_THAT(ReasonToHoldByReturns({}, {1, true}),
              HasSubstr("too few episodes"));
}

TEST(ReturnVerdictTest, SeesAPolicyThatWasRuinedInTheFirstRound) {
  EXPECT_THAT(
      ReasonToHoldByReturns(HistoryOf(Returns({300}, 200, 10), 1), {1, true}),
      HasSubstr("did worse"));
  // Here even the first episode is ruined, so only the served ones can tell.
  EXPECT_THAT(ReasonToHoldByReturns(HistoryOf(Returns({}, 200, 10), 1),
                                    {1, true, Served(500)}),
              HasSubstr("the 50 of version 1"));
}

TEST(ReturnVerdictTest, ReturnsFromBeforeAChangeOfDynamicsDoNotHoldARecovery) {
  const std::vector<double> returns = Returns(Returns({}, 40, 100), 200, 300);
  EXPECT_EQ(
      ReasonToHoldByReturns(HistoryOf(returns, 1), {1, true, Served(500)}), "");
  EXPECT_THAT(
      ReasonToHoldByReturns(HistoryOf(returns, 1), {1, false, Served(500)}),
      HasSubstr("did worse"));
}

TEST(ReturnVerdictTest, ReturnsThatTakeoversEarnDoNotCount) {
  const auto reason = [](uint64_t at_first, uint64_t at_last) {
    EpisodeHistory history;
    for (uint64_t i = 0; i < 100; ++i)
      history.Add({5, 100, i, i, i, i < 50 ? at_first : at_last});
    return ReasonToHoldByReturns(history, {1, true});
  };
  EXPECT_EQ(reason(20, 10), "");
  EXPECT_THAT(reason(10, 20), HasSubstr("other actions than its own in 20%"));
  EXPECT_THAT(reason(100, 100), HasSubstr("in 100%"));
}

TEST(PacerTest, HoldsForLessThanHalfOfTheTimeLeft) {
  EXPECT_LT(Pacer::LimitFor(std::chrono::milliseconds(20)),
            std::chrono::milliseconds(10));
  EXPECT_EQ(Pacer::LimitFor(kNever - Clock().Now()), Pacer::kLongestHold);
}

TEST(PacerTest, LetsAStepGoOnWhenFreeOrLateOrStopping) {
  std::atomic<bool> freed = true;
  const std::atomic<bool> busy = true;
  std::promise<void> after_wake;
  std::promise<void> after_limit;
  std::atomic<bool> after_stop = false;
  Pacer pacer;
  ASSERT_TRUE(pacer.Hold(busy, hours(1), [&] { after_stop = true; }));
  ASSERT_TRUE(pacer.Hold(freed, hours(1), [&] { after_wake.set_value(); }));
  ASSERT_TRUE(pacer.Hold(busy, Duration(1), [&] { after_limit.set_value(); }));
  after_limit.get_future().wait();
  freed = false;
  pacer.Wake();
  after_wake.get_future().wait();
  EXPECT_FALSE(pacer.Hold(freed, hours(1), nullptr));
  EXPECT_FALSE(after_stop);
  pacer.Stop();
  EXPECT_TRUE(after_stop);
  EXPECT_FALSE(pacer.Hold(busy, hours(1), nullptr));
}

}  // namespace
}  // namespace reflexd
