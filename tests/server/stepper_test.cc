#include <cmath>
#include <latch>
#include <limits>
#include <map>
#include <thread>

#include "tests/server/serving_rig.h"
#include "tests/support/allocations.h"

namespace reflexd {
namespace {

using absl::StatusCode;
using std::chrono::minutes;
using testing::ElementsAre;

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
const std::vector<float> kX = {0.1F, -0.2F, 0.3F};
const std::vector<float> kY = {0.7F, 0.5F, -0.9F};
const std::vector<float> kOverflow = {3e38F, 0, 0};

class StepperTest : public testing::Test {
 protected:
  // Makes `graph` the next version, and the active one.
  void Activate(const Graph& graph) {
    snapshot_.active = Must(Version::Load(graph, *devices_, {}));
    snapshot_.active->set_number(snapshot_.versions.size() + 1);
    snapshot_.versions[snapshot_.active->number()] = snapshot_.active;
    if (stepper_ != nullptr) stepper_->model().Publish(snapshot_);
  }

  void SetUp() override {
    Activate(policy_);
    Restart();
  }

  // The same model, without its sessions.
  void Restart() {
    stepper_ = std::make_shared<Stepper>(
        snapshot_,
        StepperContext{clock_, minutes(10), quota_, workers_, stopped_});
  }

  std::unique_ptr<PendingStep> Step(std::vector<Row> rows,
                                    const StepOptions& options = {}) {
    return StepOn(*stepper_, std::move(rows), options);
  }

  testing::AssertionResult Refuses(
      std::vector<Row> rows, StatusCode code,
      std::initializer_list<std::string> words = {},
      const StepOptions& options = {}) {
    return IsError(Step(std::move(rows), options)->status(), code, words);
  }

  const Graph policy_ = TinyPolicy();
  FakeClock clock_;
  std::atomic<bool> stopped_ = false;
  SessionQuota quota_{{.sessions = 5, .bytes = 20'000}};
  std::unique_ptr<Devices> devices_ =
      Must(Devices::Open(DeviceChoice::kCpu, 1));
  StepWorkers workers_{1};
  ModelSnapshot snapshot_{.name = "m"};
  std::shared_ptr<Stepper> stepper_;
};

TEST(StepWorkers, AQuickBatchRunsWhileSlowOnesHoldAllTheirThreads) {
  std::promise<void> quick_ran;
  const std::shared_future<void> released = quick_ran.get_future();
  std::atomic<int> released_in_time = 0;
  {
    StepWorkers workers(1);
    for (int i = 0; i < 3; ++i) {
      workers.Post(StepWorkers::Pace::kSlow, [&] {
        if (released.wait_for(minutes(1)) == std::future_status::ready)
          ++released_in_time;
        workers.Finished();
      });
    }
    workers.Post(StepWorkers::Pace::kQuick, [&] {
      quick_ran.set_value();
      workers.Finished();
    });
  }
  EXPECT_EQ(released_in_time, 3);
}

TEST_F(StepperTest, ARetryGetsTheSameReplyAndMovesNothing) {
  const auto first = Step({{"a", kX, 0}});
  const auto again = Step({{"a", kX, 0}});
  EXPECT_EQ(again->result().outputs, first->result().outputs);
  EXPECT_EQ(again->result().states, first->result().states);
  EXPECT_TRUE(again->result().rows[0].started);
  EXPECT_EQ(Step({{"a", kY, 1}})->action(), ActionAfter(policy_, {kX, kY}));
  EXPECT_EQ(stepper_->metrics().retries.value(), 1);
}

TEST_F(StepperTest, NumbersNeverGoBack) {
  Step({{"a", kX, 0}});
  const std::string token = Step({{"a", kX, 1}})->result().states[0];
  for (const Row& row :
       {Row{"a", kX, 0}, Row{"a", kY, 1}, Row{"a", kX, 1, true},
        Row{"a", kX, 0, true}, Row{"a", kX, 1, false, token}}) {
    const auto step = Step({row});
    EXPECT_TRUE(IsError(step->status(), StatusCode::kFailedPrecondition));
    EXPECT_EQ(step->result().refusal.expected_step, 2);
  }
  EXPECT_TRUE(Refuses({{"a", kX, 3}}, StatusCode::kFailedPrecondition,
                      {"expected step 2"}));
}

TEST_F(StepperTest, TheLastNumberIsRefusedSoThatNoneWraps) {
  constexpr uint64_t kLast = std::numeric_limits<uint64_t>::max();
  EXPECT_OK(Step({{"a", kX, kLast - 1, true}})->status());
  EXPECT_TRUE(Refuses({{"a", kX, kLast}}, StatusCode::kInvalidArgument));
  EXPECT_TRUE(Refuses({{"a", kX}}, StatusCode::kInvalidArgument));
  EXPECT_TRUE(Refuses({{"a", kX, 0}}, StatusCode::kFailedPrecondition));
}

TEST_F(StepperTest, ABadRowRefusesTheRequestAndMovesNoSession) {
  const std::string token = Step({{"a", kX, 0}})->result().states[0];
  const struct {
    Row row;
    StatusCode code;
    const char* cause;
  } cases[] = {
      {{"b", {0, kNaN, 0}, 0}, StatusCode::kInvalidArgument, "value 1"},
      {{"b", {0, 0, -INFINITY}, 0}, StatusCode::kInvalidArgument, "-inf"},
      {{"b", {0, 0}, 7}, StatusCode::kInvalidArgument, "3 values a row"},
      {{"b", {0, 0, 0, 0, 0, 0}, 0},
       StatusCode::kInvalidArgument,
       "2 sessions"},
      {{"b", kX}, StatusCode::kInvalidArgument, "'steps' has 1"},
      {{"a", kX, 2}, StatusCode::kInvalidArgument, "named twice"},
      {{"", kX, 0}, StatusCode::kInvalidArgument, "session id"},
      {{std::string(257, 'x'), kX, 0}, StatusCode::kInvalidArgument, "256"},
      {{"b", kX, 1, true, token}, StatusCode::kInvalidArgument, "both"},
      {{"b", kX, 1, false, token},
       StatusCode::kInvalidArgument,
       "another session"},
      {{"b", kX, 1}, StatusCode::kNotFound, "row 1 (session 'b')"},
      {{"b", kOverflow, 0}, StatusCode::kOutOfRange, "not finite"},
  };
  for (const auto& c : cases) {
    EXPECT_TRUE(Refuses({{"a", kX, 1}, c.row}, c.code, {c.cause}));
  }
  EXPECT_TRUE(Refuses({}, StatusCode::kInvalidArgument, {"no session"}));
  EXPECT_TRUE(Refuses({{"a", kX, 1}}, StatusCode::kNotFound, {"version 9"},
                      {.version = 9}));
  EXPECT_TRUE(Refuses({{"a", kX, 1}}, StatusCode::kDeadlineExceeded, {},
                      {.deadline = clock_.Now() - minutes(1)}));
  EXPECT_EQ(stepper_->sessions().open(), 1);
  EXPECT_EQ(Step({{"a", kY, 1}})->action(), ActionAfter(policy_, {kX, kY}));
}

TEST_F(StepperTest, PartialRefusesBothRowsOfASessionNamedTwice) {
  const auto step = Step({{"a", kX, 0}, {"b", kY, 0}, {"a", {kNaN, 0, 0}, 0}},
                         {.partial = true});
  EXPECT_TRUE(IsInvalid(step->status(0), {"twice"}));
  EXPECT_EQ(step->action(1), ActionAfter(policy_, {kY}));
  EXPECT_FALSE(step->status(2).ok());
  EXPECT_THAT(step->result().states, ElementsAre("", testing::Ne(""), ""));
  EXPECT_EQ(stepper_->sessions().open(), 1);
}

TEST_F(StepperTest, SessionsAreNeverEvictedToMakeRoom) {
  Step({{"a", kX, 0}, {"b", kX, 0}, {"c", kX, 0}, {"d", kX, 0}});
  EXPECT_TRUE(
      Refuses({{"e", kX, 0}, {"f", kX, 0}}, StatusCode::kResourceExhausted));
  const auto step =
      Step({{"e", kX, 0}, {"f", kX, 0}, {"a", kY, 1}}, {.partial = true});
  EXPECT_OK(step->status(0));
  EXPECT_TRUE(IsError(step->status(1), StatusCode::kResourceExhausted));
  EXPECT_EQ(step->action(2), ActionAfter(policy_, {kX, kY}));
  EXPECT_EQ(Must(stepper_->sessions().Close("", {"b"})), 1);
  EXPECT_OK(Step({{"f", kX, 0}})->status());
}

TEST_F(StepperTest, SessionsAreLimitedInBytesToo) {
  Step({{"a", kX, 0}, {"b", kX, 0}});
  Activate(Chain({3}, {DenseLayer(2), LstmLayer(600)}));  // 12 KB a session.
  EXPECT_OK(Step({{"a", kX, {}, true}})->status());
  for (const char* id : {"b", "c"}) {
    EXPECT_TRUE(Refuses({{id, kX, {}, true}}, StatusCode::kResourceExhausted,
                        {"--max-session-bytes"}));
  }
  EXPECT_OK(Step({{"a", kX, {}, true}}, {.version = 1})->status());
  EXPECT_OK(Step({{"c", kX, 0}})->status());
}

TEST_F(StepperTest, RestoringIsAllOrNothingAndNeverGoesBack) {
  Step({{"a", kX, 0}, {"b", kX, 0}, {"c", kX, 0}});
  std::vector<SessionImage> images =
      Must(stepper_->sessions().List(0, 10, true)).sessions;
  Restart();
  Step({{"a", kY, 3, true}, {"x", kX, 0}, {"y", kX, 0}, {"z", kX, 0}});
  EXPECT_TRUE(IsError(stepper_->sessions().Restore(images, false).status(),
                      StatusCode::kResourceExhausted));
  EXPECT_EQ(stepper_->sessions().open(), 4);

  images.push_back(images.back());
  EXPECT_EQ(Must(stepper_->sessions().Restore(images, true)), 2);
  EXPECT_EQ(Step({{"a", kY, 4}})->action(), ActionAfter(policy_, {kY, kY}));
  EXPECT_EQ(Step({{"b", kX, 0}})->action(), ActionAfter(policy_, {kX}));
  EXPECT_EQ(Step({{"c", kY, 1}})->action(), ActionAfter(policy_, {kX, kY}));
  EXPECT_EQ(Must(stepper_->sessions().Close("", {"x", "y"})), 2);
  EXPECT_OK(Step({{"new", kX, 0}})->status());
  EXPECT_TRUE(Refuses({{"newer", kX, 0}}, StatusCode::kResourceExhausted));
}

TEST_F(StepperTest, ALargeRestoreOpensThemAllAndTheyExpire) {
  Step({{"a", kX, 0}});
  std::vector<SessionImage> images(
      2000, Must(stepper_->sessions().List(0, 1, true)).sessions.at(0));
  for (size_t i = 0; i < images.size(); ++i) images[i].id = std::to_string(i);
  EXPECT_EQ(Must(stepper_->sessions().Restore(images, true)), 2000);
  EXPECT_EQ(Step({{"1999", kY, 1}})->action(), ActionAfter(policy_, {kX, kY}));
  clock_.Advance(minutes(11));
  stepper_->sessions().Sweep();
  EXPECT_EQ(stepper_->sessions().open(), 0);
}

TEST_F(StepperTest, NoSessionChangesOnceTheyAreBeingSaved) {
  Step({{"a", kX, 0}});
  stopped_ = true;
  EXPECT_TRUE(Refuses({{"a", kX, 1}}, StatusCode::kUnavailable));
  EXPECT_TRUE(IsError(stepper_->sessions().Close("", {"a"}).status(),
                      StatusCode::kUnavailable));
  const SessionPage page = Must(stepper_->sessions().List(0, 10, true));
  EXPECT_TRUE(
      IsError(stepper_->sessions().Restore(page.sessions, true).status(),
              StatusCode::kUnavailable));
  EXPECT_EQ(page.sessions.at(0).last.number, 0);
}

TEST_F(StepperTest, OnlyIdleSessionsExpireSweptOrNot) {
  Step({{"idle", kX, 0}, {"swept", kX, 0}, {"busy", kX, 0}});
  clock_.Advance(minutes(9));
  Step({{"busy", kX, 0}});  // A retry is a sign of life too.
  stepper_->sessions().Sweep();
  EXPECT_EQ(stepper_->sessions().open(), 3);
  clock_.Advance(minutes(2));
  EXPECT_TRUE(Refuses({{"idle", kY, 1}}, StatusCode::kNotFound));
  stepper_->sessions().Sweep();
  EXPECT_EQ(stepper_->sessions().open(), 1);
  clock_.Advance(minutes(9));
  stepper_->sessions().Sweep();
  EXPECT_EQ(stepper_->sessions().expired(), 3);
}

TEST_F(StepperTest, ATokenSurvivesTheLossOfTheSession) {
  const std::string token = Step({{"a", kX, 4, true}})->result().states[0];
  Restart();
  EXPECT_TRUE(Refuses({{"a", kY, 4, false, token}},
                      StatusCode::kFailedPrecondition, {"expected step 5"}));
  // Whether or not step 5 arrived, 6 goes on from step 4.
  for (const uint64_t number : {5, 6}) {
    const auto step = Step({{"a", kY, number, false, token}});
    EXPECT_EQ(step->action(), ActionAfter(policy_, {kX, kY}));
    EXPECT_FALSE(step->result().rows[0].started);
  }
  Restart();
  EXPECT_EQ(Step({{"a", kY, {}, false, token}})->result().rows[0].step, 5);
}

TEST_F(StepperTest, AnyDamageToATokenIsNoticed) {
  const std::string token = Step({{"a", kX, 0}})->result().states[0];
  for (size_t i = 0; i < token.size(); ++i) {
    std::string flipped = token;
    flipped[i] ^= 4;
    for (const std::string& bad : {flipped, token.substr(0, i) + "?"}) {
      if (bad == token) continue;
      EXPECT_TRUE(Refuses({{"a", kY, 1, false, bad}},
                          StatusCode::kInvalidArgument, {"token"}));
    }
  }
  std::string newer = token;
  newer[3] = 4;
  EXPECT_TRUE(Refuses({{"a", kY, 1, false, newer}},
                      StatusCode::kInvalidArgument, {"format version 4"}));
  snapshot_.versions.clear();
  Activate(TinyPolicy(2));
  Restart();
  EXPECT_TRUE(Refuses({{"a", kY, 1, false, token}},
                      StatusCode::kFailedPrecondition, {"another model"}));
}

TEST_F(StepperTest, ARecurrentSessionKeepsItsVersionUntilItResets) {
  const Graph second = TinyPolicy(2);
  Step({{"old", kX, 0}, {"resetting", kX, 0}});
  Activate(second);
  EXPECT_TRUE(Refuses({{"old", kY}}, StatusCode::kFailedPrecondition,
                      {"version 1, not 2"}, {.version = 2}));
  // All or nothing, across versions.
  EXPECT_TRUE(Refuses({{"old", kY}, {"new", kOverflow, {}, true}},
                      StatusCode::kOutOfRange));
  const auto step =
      Step({{"old", kY}, {"new", kY, {}, true}, {"resetting", kY, {}, true}});
  EXPECT_EQ(step->action(0), ActionAfter(policy_, {kX, kY}));
  EXPECT_EQ(step->action(1), ActionAfter(second, {kY}));
  EXPECT_EQ(step->action(2), ActionAfter(second, {kY}));
  EXPECT_EQ(snapshot_.versions[1]->sessions(), 1);
  EXPECT_EQ(snapshot_.versions[2]->sessions(), 2);
}

TEST_F(StepperTest, AStatelessSessionFollowsTheActiveVersion) {
  const Graph graphs[] = {Chain({3}, {DenseLayer(2)}, 1),
                          Chain({3}, {DenseLayer(2)}, 2),
                          Chain({3}, {GruLayer(2)})};
  for (const Graph& graph : graphs) {
    Activate(graph);
    const auto step = Step({{"a", kX}});
    EXPECT_EQ(step->action(), ActionAfter(graph, {kX}));
    EXPECT_EQ(step->result().rows[0].started, &graph != &graphs[1]);
  }
}

TEST_F(StepperTest, ARequestCannotSpanVersionsWithOtherPorts) {
  Step({{"old", kX, 0}});
  Activate(Chain({3}, {DenseLayer(7)}));
  const auto step = Step({{"new", kY}, {"old", kY}}, {.partial = true});
  EXPECT_EQ(step->action(0).size(), 7);
  EXPECT_TRUE(
      IsError(step->status(1), StatusCode::kFailedPrecondition, {"ports"}));
  EXPECT_EQ(Step({{"old", kY}})->action(), ActionAfter(policy_, {kX, kY}));
}

TEST_F(StepperTest, RowsThatArriveMeanwhileFormTheNextBatch) {
  const Graph dear =
      Chain({3}, {DenseLayer(1500), DenseLayer(1500), GruLayer(2)});
  Activate(dear);
  const auto busy = std::make_shared<std::latch>(1);
  for (const auto pace :
       {StepWorkers::Pace::kQuick, StepWorkers::Pace::kSlow}) {
    workers_.Post(pace, [this, busy] {
      busy->wait();
      workers_.Finished();
    });
  }
  std::vector<std::unique_ptr<PendingStep>> steps;
  for (const Row& row : {Row{"a", kX, 0}, Row{"b", kY, 0}, Row{"c", kX, 0},
                         Row{"a", kX, 0}, Row{"a", kY, 1}}) {
    steps.push_back(
        std::make_unique<PendingStep>(std::vector{row}, StepOptions()));
    steps.back()->Submit(*stepper_);
  }
  busy->count_down();
  for (const auto& step : steps) step->Wait();
  EXPECT_EQ(steps[3]->action(), steps[0]->action());
  EXPECT_EQ(steps[4]->action(), ActionAfter(dear, {kX, kY}));
  const Histogram& batches = stepper_->metrics().batch_rows;
  EXPECT_EQ(batches.count(0), 1);  // The last step.
  EXPECT_EQ(batches.count(2), 1);  // The first three.
}

TEST_F(StepperTest, AReusedJobIsNotMisledByWhereItsSessionWas) {
  Step({{"a", kX, 0}});
  PendingStep step({{"a", kY, 1}}, {});
  step.job.done = [] {};  // It is cheap, so it runs at once.
  step.Submit(*stepper_);
  ASSERT_OK(step.status());
  step.job.request.owner = "another";
  step.Submit(*stepper_);
  EXPECT_TRUE(absl::IsNotFound(step.status()));
  step.job.request.owner = "";
  Must(stepper_->sessions().Close("", {"a"}));
  Step({{"b", kX, 0}});
  step.Submit(*stepper_);
  EXPECT_TRUE(absl::IsNotFound(step.status()));
}

TEST_F(StepperTest, JobsThatAreReadTogetherShareABatch) {
  struct Reader final : Receiver {
    void AfterReading(std::function<void()> task) override {
      tasks.push_back(std::move(task));
    }
    absl::Status ReserveReply(size_t /*bytes*/) override { return {}; }
    bool cancelled() const override { return false; }
    void RunOffLoop(std::function<void()> task) override { task(); }
    std::vector<std::function<void()>> tasks;
  } reader;
  PendingStep a({{"a", kX, 0}}, {});
  PendingStep b({{"b", kY, 0}}, {});
  for (PendingStep* step : {&a, &b}) stepper_->Submit(step->job, &reader);
  stepper_ = nullptr;  // As when the model is deleted meanwhile.
  ASSERT_EQ(reader.tasks.size(), 1);
  reader.tasks[0]();
  EXPECT_EQ(a.action(), ActionAfter(policy_, {kX}));
  EXPECT_EQ(b.action(), ActionAfter(policy_, {kY}));
  EXPECT_EQ(b.result().rows[0].batch_rows, 2);
}

TEST_F(StepperTest, AWaitInTheTransportCountsAndALastingOneHoldsRobotsBack) {
  using std::chrono::milliseconds;
  struct Behind final : Receiver {
    void AfterReading(std::function<void()> task) override { task(); }
    absl::Status ReserveReply(size_t /*bytes*/) override { return {}; }
    bool cancelled() const override { return false; }
    void RunOffLoop(std::function<void()> task) override { task(); }
    Duration waited() const override { return wait; }
    Duration wait{};
  } transport;
  uint64_t number = 0;
  const auto step_after = [&](Duration wait) {
    clock_.Advance(milliseconds(1));
    transport.wait = wait;
    PendingStep step({{"a", kX, number}},
                     {.deadline = clock_.Now() - wait + milliseconds(20)});
    stepper_->Submit(step.job, &transport);
    step.Wait();
    if (step.status().ok()) ++number;
    return step.status();
  };
  EXPECT_OK(step_after(milliseconds(15)));
  const absl::Status first = step_after(milliseconds(25));
  EXPECT_TRUE(IsError(first, StatusCode::kResourceExhausted, {"overloaded"}));
  EXPECT_EQ(RetryAfter(first), Duration::zero());
  for (int i = 0; i < 2000; ++i) step_after(milliseconds(25)).IgnoreError();
  EXPECT_EQ(RetryAfter(step_after(milliseconds(15))), HoldBack::kLongest);
  EXPECT_OK(step_after(milliseconds(5)));
  EXPECT_EQ(number, 2);
}

TEST_F(StepperTest, ASourceSlowerThanTheDeadlineCostsARobotOneStep) {
  struct SlowSource final : SessionSource {
    void Fetch(FetchRequest request) override {
      ++asked;
      clock->Advance(std::chrono::milliseconds(30));
      thread.Post([then = std::move(request.then), now = clock->Now()] {
        then({.confirmed = true, .answered = now});
      });
    }
    FakeClock* clock = nullptr;
    int asked = 0;
    ThreadPool thread{"source", 1};
  } source;
  source.clock = &clock_;
  stepper_ = std::make_shared<Stepper>(
      snapshot_,
      StepperContext{clock_, minutes(10), quota_, workers_, stopped_, &source});
  const auto in_time = [&](const Row& row) {
    return Step({row},
                {.deadline = clock_.Now() + std::chrono::milliseconds(20)});
  };
  EXPECT_TRUE(absl::IsDeadlineExceeded(in_time({"a", kX, 0, true})->status()));
  const auto first = in_time({"a", kX, 1, true});
  ASSERT_OK(first->status());
  // A steady robot is not asked about again.
  for (uint64_t step = 2; step < 100; ++step) {
    clock_.Advance(std::chrono::milliseconds(100));
    ASSERT_OK(in_time({"a", kX, step})->status());
  }
  // Nor is one with marks that has missed some steps for another cause.
  clock_.Advance(minutes(1));
  EXPECT_EQ(in_time({"a", kY, 104, false, first->result().states[0],
                     first->result().rows[0].mark})
                ->action(),
            ActionAfter(policy_, {kX, kY}));
  EXPECT_EQ(source.asked, 1);
}

TEST_F(StepperTest, WhatWouldWaitTooLongIsRefusedAndMovesNothing) {
  const Graph dear =
      Chain({3}, {DenseLayer(1500), DenseLayer(1500), GruLayer(2)});
  Activate(dear);
  const auto busy = std::make_shared<std::latch>(1);
  workers_.Post(StepWorkers::Pace::kQuick, [this, busy] {
    busy->wait();
    workers_.Finished();
  });
  std::vector<std::unique_ptr<PendingStep>> steps;
  const StepOptions soon{.deadline =
                             clock_.Now() + std::chrono::milliseconds(10)};
  // Nothing runs yet, so an answered job is a refused one.
  while (steps.empty() || !steps.back()->job.refused()) {
    ASSERT_LT(steps.size(), 1000);
    steps.push_back(std::make_unique<PendingStep>(
        std::vector{Row{"a", kX, steps.size()}}, soon));
    steps.back()->Submit(*stepper_);
  }
  EXPECT_TRUE(IsError(steps.back()->status(), StatusCode::kResourceExhausted,
                      {"overloaded", "deadline"}));
  // The next is refused unscanned. Those with time to wait are not.
  EXPECT_TRUE(absl::IsResourceExhausted(Step({{"", kX}}, soon)->status()));
  EXPECT_TRUE(Refuses({{"", kX}}, StatusCode::kInvalidArgument));
  PendingStep patient({{"b", kX, 0}}, {});
  patient.Submit(*stepper_);
  clock_.Advance(std::chrono::milliseconds(11));
  busy->count_down();
  patient.Wait();
  EXPECT_EQ(patient.action(), ActionAfter(dear, {kX}));
  steps.pop_back();
  for (const auto& step : steps) {
    step->Wait();
    EXPECT_TRUE(absl::IsDeadlineExceeded(step->status()));
  }
  EXPECT_EQ(Step({{"a", kY, 0}})->action(), ActionAfter(dear, {kY}));
}

// Holds the one thread of a pool until it is destroyed.
class BusyWorkers {
 public:
  explicit BusyWorkers(StepWorkers& workers, StepWorkers::Pace pace) {
    workers.Post(pace, [&workers, released = released_] {
      released->wait();
      workers.Finished();
    });
  }
  ~BusyWorkers() { released_->count_down(); }

 private:
  std::shared_ptr<std::latch> released_ = std::make_shared<std::latch>(1);
};

std::vector<Row> ManyRows(const std::string& prefix, int count) {
  std::vector<Row> rows;
  rows.reserve(count);
  for (int i = 0; i < count; ++i)
    rows.push_back({prefix + std::to_string(i), kX, 0});
  return rows;
}

class CrowdedStepperTest : public StepperTest {
 protected:
  void SetUp() override {
    Activate(dear_);
    stepper_ = std::make_shared<Stepper>(
        snapshot_, StepperContext{clock_, {}, roomy_, workers_, stopped_});
  }
  void TearDown() override {
    while (!stepper_->idle()) std::this_thread::yield();
    stepper_ = nullptr;
  }

  const Graph dear_ =
      Chain({3}, {DenseLayer(1500), DenseLayer(1500), GruLayer(2)});
  SessionQuota roomy_{{.sessions = 100'000, .bytes = 1 << 30}};
};

TEST_F(CrowdedStepperTest, ALargeJobRunsInSlicesAndHoldsUpNoSmallOne) {
  // At least 20 ms of work, on any machine.
  const int rows =
      static_cast<int>(20e-3 / snapshot_.active->placement().seconds_per_row +
                       16 * snapshot_.active->placement().seconds_per_batch /
                           snapshot_.active->placement().seconds_per_row +
                       16);
  PendingStep large(ManyRows("large", rows), {});
  {
    const BusyWorkers slow(workers_, StepWorkers::Pace::kSlow);
    large.Submit(*stepper_);
    if (snapshot_.active->EstimateSeconds(1) <
        1e-3) {  // Or it is slow as well.
      EXPECT_EQ(Step({{"small", kY, 0}})->action(), ActionAfter(dear_, {kY}));
    }
  }
  large.Wait();
  EXPECT_LT(large.result().rows[0].batch_rows, rows);
  for (const int row : {0, rows / 2, rows - 1})
    EXPECT_EQ(large.action(row), ActionAfter(dear_, {kX}));
}

TEST_F(CrowdedStepperTest, OneNameCannotFillTheQueueOrDelayAnother) {
  std::vector<std::unique_ptr<PendingStep>> flood;
  PendingStep other({{"a", kY, 0}}, {.owner = "other"});
  std::atomic<int> answered = 0;
  int answered_before_other = 0;
  const StepOptions greedy{.deadline = clock_.Now() + minutes(60),
                           .owner = "greedy"};
  {
    const BusyWorkers quick(workers_, StepWorkers::Pace::kQuick);
    const BusyWorkers slow(workers_, StepWorkers::Pace::kSlow);
    while (answered == 0) {  // Nothing runs, so an answer is a refusal.
      flood.push_back(std::make_unique<PendingStep>(
          std::vector{Row{std::to_string(flood.size()), kX, 0}}, greedy));
      flood.back()->job.done = [&] { ++answered; };
      flood.back()->Submit(*stepper_);
    }
    EXPECT_TRUE(IsError(flood.back()->status(), StatusCode::kResourceExhausted,
                        {"from 'greedy'"}));
    other.job.done = [&, done = other.job.done] {
      answered_before_other = answered;
      done();
    };
    other.Submit(*stepper_);
    clock_.Advance(minutes(61));  // So that the flood need not be computed.
  }
  other.Wait();
  EXPECT_EQ(other.action(), ActionAfter(dear_, {kY}));
  EXPECT_LT(answered_before_other, std::ssize(flood) / 4);
  while (answered < std::ssize(flood)) std::this_thread::yield();
}

TEST_F(StepperTest, AStepThatEndsLateIsRefusedAndMovesNothing) {
  struct RunningClock final : Clock {
    TimePoint Now() const override { return now += minutes(1); }
    mutable TimePoint now;
  } clock;
  stepper_ = std::make_shared<Stepper>(
      snapshot_, StepperContext{clock, {}, quota_, workers_, stopped_});
  Step({{"a", kX, 0}});
  // The clock is read when a step arrives, is admitted, and has run.
  EXPECT_TRUE(Refuses({{"a", kX, 1}}, StatusCode::kDeadlineExceeded,
                      {"while it ran"}, {.deadline = clock.now + minutes(2)}));
  EXPECT_EQ(Step({{"a", kY, 1}})->action(), ActionAfter(policy_, {kX, kY}));
  stepper_ = nullptr;
}

TEST_F(StepperTest, AWarmStepAllocatesNothing) {
  const int64_t before_set_up = AllocationsOnThisThread();
  Activate(Chain({3}, {{"standardize"},
                       DenseLayer(9),
                       ActivationLayer("softmax"),
                       GruLayer(7),
                       LstmLayer(5),
                       DenseLayer(12),
                       {"sample_and_squash"},
                       {"bound"}}));
  if (AllocationsOnThisThread() == before_set_up) {
    GTEST_SKIP() << "a sanitizer has its own operator new";
  }
  Step({{"a", kX, 0}});
  PendingStep step({{"a", kX}, {"b", kY, {}, true}}, {});
  int answers = 0;
  step.job.done = [&] { ++answers; };
  for (int i = 0; i < 3; ++i) step.Submit(*stepper_);
  const int64_t before = AllocationsOnThisThread();
  for (int i = 0; i < 100; ++i) step.Submit(*stepper_);
  EXPECT_EQ(AllocationsOnThisThread(), before);
  EXPECT_EQ(answers, 103);
  EXPECT_EQ(step.result().rows[0].step, 103);
}

TEST_F(StepperTest, BytesAreTheSameStepAsTheirFloatsAndAllocateNothing) {
  const std::vector<float> floats = {0, 7, 255};
  const std::vector<uint8_t> bytes = {0, 7, 255};
  const auto with_bytes = [&](std::optional<uint64_t> number) {
    auto step = std::make_unique<PendingStep>(
        std::vector<Row>{{"a", floats, number}}, StepOptions());
    step->job.request.inputs[0].values = InputValues::OfBytes(bytes.data(), 3);
    step->Submit(*stepper_);
    step->Wait();
    return step;
  };
  Step({{"a", floats, 0}});
  EXPECT_TRUE(with_bytes(0)->result().rows[0].repeated);
  const auto step = with_bytes(std::nullopt);
  EXPECT_EQ(step->action(), ActionAfter(policy_, {floats, floats}));

  step->job.done = [] {};
  for (int i = 0; i < 3; ++i) step->Submit(*stepper_);
  const int64_t before = AllocationsOnThisThread();
  for (int i = 0; i < 10; ++i) step->Submit(*stepper_);
  EXPECT_EQ(AllocationsOnThisThread(), before);
  EXPECT_EQ(step->result().rows[0].step, 14);
}

// The step table again, as plainly as it can be written. A state is the list of
// inputs since the episode began.
class PlainModel {
 public:
  using Episode = std::vector<std::vector<float>>;
  struct Robot {
    Row last;
    Episode episode;
  };
  struct Issued {
    uint64_t step;
    Episode episode;
  };

  absl::StatusOr<Robot> After(Row row) const {
    const auto found = robots.find(row.session);
    const bool known = found != robots.end();
    const uint64_t next = known ? *found->second.last.step + 1 : 0;
    if (known && *row.step == next - 1 &&
        row.input == found->second.last.input &&
        row.reset == found->second.last.reset &&
        row.state == found->second.last.state) {
      return found->second;
    }
    Episode episode;
    if (*row.step < next) return absl::FailedPreconditionError("");
    if (!row.state.empty()) {
      if (*row.step <= tokens.at(row.state).step)
        return absl::FailedPreconditionError("");
      episode = tokens.at(row.state).episode;
    } else if (!row.reset) {
      if (*row.step != next) {
        return known ? absl::FailedPreconditionError("")
                     : absl::NotFoundError("");
      }
      if (known) episode = found->second.episode;
    }
    if (row.input == kOverflow) return absl::OutOfRangeError("");
    episode.push_back(row.input);
    return Robot{std::move(row), episode};
  }

  std::map<std::string, Robot> robots;
  std::map<std::string, Issued> tokens;
};

TEST_F(StepperTest, RandomTrafficFollowsAPlainModelOfTheTable) {
  Random random(1);
  PlainModel model;
  std::map<std::string, std::string> kept_tokens;
  std::map<StatusCode, int> seen;
  for (int round = 0; round < 3000; ++round) {
    std::vector<Row> rows;
    for (const std::string id : {"a", "b", "c", "d"}) {
      if (random.Below(40) == 0) {
        ASSERT_EQ(Must(stepper_->sessions().Close("", {id})),
                  model.robots.erase(id));
      }
      if (random.Below(2) == 0) continue;
      const bool known = model.robots.contains(id);
      Row row{id,
              random.Below(30) == 0  ? kOverflow
              : random.Below(2) == 0 ? kX
                                     : kY,
              known ? *model.robots[id].last.step + 1 : 0};
      switch (random.Below(12)) {
        case 0:
          row.reset = true;
          break;
        case 1:
          row.state = kept_tokens[id];
          break;
        case 2:
          if (known) row = model.robots[id].last;
          break;
      }
      if (random.Below(8) == 0)
        row.step = std::max<uint64_t>(*row.step + random.Below(5), 2) - 2;
      rows.push_back(row);
    }
    if (rows.empty()) continue;

    const bool partial = random.Below(2) == 0;
    const auto step = Step(rows, {.partial = partial});
    std::vector<StatusCode> codes;
    for (const Row& row : rows)
      codes.push_back(model.After(row).status().code());
    if (!partial &&
        std::ranges::count(codes, StatusCode::kOk) < std::ssize(codes)) {
      ASSERT_FALSE(step->status().ok()) << round;
      ASSERT_EQ(step->status().code(),
                codes[step->result().refusal.row.value()])
          << round;
      continue;
    }
    for (size_t i = 0; i < rows.size(); ++i) {
      ++seen[codes[i]];
      ASSERT_EQ(step->status(i).code(), codes[i]) << round;
      if (codes[i] != StatusCode::kOk) continue;
      const auto& robot = model.robots[rows[i].session] = *model.After(rows[i]);
      ASSERT_EQ(step->action(i), ActionAfter(policy_, robot.episode)) << round;
      ASSERT_EQ(step->result().rows[i].started, robot.episode.size() == 1)
          << round;
      model.tokens[step->result().states[i]] = {*rows[i].step, robot.episode};
      if (random.Below(3) == 0)
        kept_tokens[rows[i].session] = step->result().states[i];
    }
    ASSERT_EQ(stepper_->sessions().open(), model.robots.size());
  }
  EXPECT_EQ(seen.size(), 4);
  // Nothing leaked: the slab never grew, and the whole quota is there to take.
  EXPECT_LE(snapshot_.active->executable().slab().bytes(), 64 * 1024);
  Restart();
  EXPECT_OK(Step({{"1", kX, 0},
                  {"2", kX, 0},
                  {"3", kX, 0},
                  {"4", kX, 0},
                  {"5", kX, 0}})
                ->status());
}

}  // namespace
}  // namespace reflexd
