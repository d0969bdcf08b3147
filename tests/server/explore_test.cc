#include <cmath>
#include <thread>

#include "core/formats/json.h"
#include "core/ops/keyed_noise.h"
#include "server/experience/step_blocks.h"
#include "tests/server/serving_rig.h"

namespace reflexd {
namespace {

using absl::StatusCode;
using testing::ElementsAre;
using testing::FloatNear;

constexpr StepOptions kExplore = {.explore = true, .noise_key = 7};

// Its mean is `gain` times the sum of `start` and its inputs so far.
Graph Summing(float gain, float log_stddev = 0, float start = 0) {
  return Must(ReadJson(absl::StrFormat(
                  R"({"inputs": [{"name": "input", "shape": [1]}],
          "states": [{"name": "sum", "shape": [1], "next": "total",
                      "initial": [%g]}],
          "layers": [
            {"type": "add", "name": "total", "inputs": ["input", "sum"]},
            {"type": "dense", "out": 1,
             "parameters": {"weights": [[%g]], "bias": 0}},
            {"type": "sample", "name": "choice", "distribution": "gaussian",
             "parameters": {"log_stddev": [%g]}}]})",
                  start, gain, log_stddev)))
      .graph;
}

// The same, with too little noise to change a bit.
Graph Quiet(float gain, float start = 0) { return Summing(gain, -60, start); }

float NoiseOf(absl::string_view session, uint64_t step) {
  float value = 0;
  ops::DrawNoise(ops::NoiseKind::kNormal,
                 ops::StepKey(kExplore.noise_key, session, step),
                 ops::NoiseStream("choice"), {&value, 1});
  return value;
}

class ExploreTest : public testing::Test {
 protected:
  ExploreTest() {
    snapshot_.active = Add(Summing(1));
    Restart();
  }

  VersionPtr Add(const Graph& graph) {
    VersionPtr version = Must(Version::Load(graph, *devices_, {}));
    version->set_number(snapshot_.versions.size() + 1);
    return snapshot_.versions[version->number()] = version;
  }

  void Restart() {
    stepper_ = std::make_shared<Stepper>(
        snapshot_, StepperContext{clock_, {}, quota_, workers_, stopped_});
  }

  VersionPtr Learn(const Graph& graph, uint64_t revision = 0,
                   absl::string_view job = "job") {
    VersionPtr version =
        Must(Version::LoadForLearning(graph, revision, job, *devices_, {}));
    Must(stepper_->SetLearning(version));
    return version;
  }

  std::unique_ptr<PendingStep> Step(std::vector<Row> rows,
                                    const StepOptions& options = kExplore) {
    return StepOn(*stepper_, std::move(rows), options);
  }
  float Act(Row row, const StepOptions& options = kExplore) {
    return Step({std::move(row)}, options)->action()[0];
  }

  FakeClock clock_;
  std::atomic<bool> stopped_ = false;
  SessionQuota quota_{{.sessions = 100, .bytes = 1 << 20}};
  std::unique_ptr<Devices> devices_ =
      Must(Devices::Open(DeviceChoice::kCpu, 2));
  StepWorkers workers_{2};
  ModelSnapshot snapshot_{.name = "m"};
  std::shared_ptr<Stepper> stepper_;
};

TEST_F(ExploreTest, ASessionKeepsItsStateBetweenPlainAndExploringSteps) {
  EXPECT_EQ(Act({"a", {1}, 0}, {}), 1);
  EXPECT_FALSE(snapshot_.active->ready_to_explore());
  const auto both = Step({{"a", {2}, 1}, {"b", {5}, 0}});
  EXPECT_THAT(both->result().outputs[0],
              ElementsAre(FloatNear(3 + NoiseOf("a", 1), 1e-5),
                          FloatNear(5 + NoiseOf("b", 0), 1e-5)));
  EXPECT_EQ(Act({"a", {4}, 2}, {}), 7);
  EXPECT_NEAR(Act({"a", {1}, 3, true}), 1 + NoiseOf("a", 3), 1e-5);
  EXPECT_EQ(stepper_->sessions().open(), 2);
}

TEST_F(ExploreTest, AVersionWithoutNoiseActsPlainly) {
  snapshot_.active = Add(TinyPolicy());
  Restart();
  EXPECT_EQ(Step({{"a", {1, 2, 3}, 0}})->action(),
            ActionAfter(TinyPolicy(), {{1, 2, 3}}));
  EXPECT_FALSE(Must(snapshot_.active->has_noise()));
}

TEST_F(ExploreTest, OnlyTheSameKeyIsARetryOfAStepThatDrew) {
  const float first = Act({"a", {1}, 0});
  EXPECT_EQ(Act({"a", {1}, 0}), first);
  for (const StepOptions& other :
       {StepOptions{.explore = true, .noise_key = 8}, {.noise_key = 7}}) {
    EXPECT_TRUE(IsError(Step({{"a", {1}, 0}}, other)->status(),
                        StatusCode::kFailedPrecondition));
  }
  const auto plain = Step({{"b", {1}, 0}}, {.noise_key = 1});
  EXPECT_TRUE(
      Step({{"b", {1}, 0}}, {.noise_key = 2})->result().rows[0].repeated);
}

TEST_F(ExploreTest, OnlyExploringSessionsWithoutAVersionFollowTheJob) {
  Act({"under way", {1}, 0});
  const VersionPtr learning = Learn(Quiet(10), 3);
  stepper_->model().Publish(snapshot_);
  EXPECT_EQ(Act({"plain", {1}, 0}, {}), 1);
  EXPECT_NEAR(
      Act({"pinned", {1}, 0}, {.version = 1, .explore = true, .noise_key = 7}),
      1 + NoiseOf("pinned", 0), 1e-5);
  const auto joined = Step({{"under way", {2}, 1}});
  EXPECT_THAT(joined->action(), ElementsAre(20));
  const RowResult& row = joined->result().rows[0];
  EXPECT_EQ(row.version, learning.get());
  EXPECT_EQ(row.revision, 3);
  EXPECT_TRUE(row.started);
  EXPECT_TRUE(
      IsError(Step({{"c", {1}, 0}}, {.version = learning->number()})->status(),
              StatusCode::kNotFound, {"learning job"}));
  // It leaves as soon as it stops exploring.
  EXPECT_EQ(Act({"under way", {4}, 2}, {}), 4);
}

TEST_F(ExploreTest, NewWeightsKeepTheStateAndARetryItsReply) {
  const VersionPtr learning = Learn(Quiet(10));
  EXPECT_EQ(Act({"a", {1}, 0}), 10);
  ASSERT_OK(learning->SetWeights(Quiet(100, /*start=*/5), 1));
  const auto retry = Step({{"a", {1}, 0}});
  EXPECT_THAT(retry->action(), ElementsAre(10));
  EXPECT_EQ(retry->result().rows[0].revision, 0);
  EXPECT_EQ(Act({"a", {2}, 1}), 300);
  EXPECT_EQ(Act({"a", {2}, 2, true}), 700);

  EXPECT_TRUE(IsInvalid(learning->SetWeights(TinyPolicy(), 2), {"ports"}));
  EXPECT_TRUE(IsInvalid(snapshot_.active->SetWeights(Quiet(2), 2), {"fixed"}));
  EXPECT_EQ(Act({"a", {1}, 3}), 800);
}

TEST_F(ExploreTest, ATokenOutlastsWeightsAndARestartButNotItsJob) {
  Learn(Quiet(10));
  const std::string token = Step({{"a", {1}, 0}})->result().states[0];
  const Row resumed{"a", {2}, 1, false, token};
  Restart();
  Learn(Quiet(100), 9);
  EXPECT_EQ(Act(resumed), 300);

  Restart();
  Learn(Quiet(100), 0, "another job");
  EXPECT_EQ(Act(resumed), 200);
  ASSERT_OK(stepper_->SetLearning(nullptr));
  const auto left = Step({{"a", {4}, 2}});
  EXPECT_NEAR(left->action()[0], 4 + NoiseOf("a", 2), 1e-5);
  EXPECT_TRUE(left->result().rows[0].started);

  Restart();
  EXPECT_NEAR(Act(resumed), 2 + NoiseOf("a", 1), 1e-5);
}

TEST_F(ExploreTest, GuardsHoldForTheJobsWeightsWithoutCountingForAVersion) {
  snapshot_.guard_settings =
      Must(GuardSettings::Parse({"-15", "15", "", ""}, "clamp", ""));
  snapshot_.canary = Add(Summing(2));
  snapshot_.canary_share = 1;
  snapshot_.canary_sessions = {"named"};
  Restart();
  EXPECT_EQ(Step({{"a", {1}, 0}})->result().rows[0].version->number(), 1);
  EXPECT_EQ(Act({"named", {100}, 0}), 15);
  EXPECT_EQ(stepper_->outcome_tally().CanaryViolations(0), 0);

  const VersionPtr learning = Learn(Quiet(10));
  EXPECT_EQ(Act({"a", {1}, 1}), 10);
  ASSERT_OK(learning->SetWeights(Quiet(-1000), 1));
  EXPECT_EQ(Act({"a", {1}, 2}), -15);
  stepper_->outcome_tally().Hurry();
  EXPECT_THAT(stepper_->outcome_tally().Take(), testing::IsEmpty());

  // It has two outputs, and nothing says which one is the action.
  EXPECT_TRUE(IsInvalid(stepper_->SetLearning(Must(Version::LoadForLearning(
                            TinyPolicy(), 0, "other", *devices_, {}))),
                        {"guards do not fit"}));
  EXPECT_EQ(stepper_->model().snapshot()->learning, learning);
}

TEST_F(ExploreTest, EachRowNamesTheWeightsThatActedWhileTheyChange) {
  const VersionPtr learning = Learn(Quiet(1), 1);
  std::atomic<bool> done = false;
  std::thread learner([&] {
    for (int revision = 2; revision < 200; ++revision) {
      const auto number = static_cast<float>(revision);
      EXPECT_OK(learning->SetWeights(Quiet(number, number), revision));
    }
    done = true;
  });
  for (uint64_t number = 0; !done; ++number) {
    const auto step = Step({{"a", {1}, number, true}});
    const auto revision = static_cast<float>(step->result().rows[0].revision);
    EXPECT_EQ(step->action()[0], revision == 1 ? 1 : revision * (revision + 1));
  }
  learner.join();
  EXPECT_LE(learning->executable().slab().bytes(), 64 * 1024);
}

TEST_F(ExploreTest, TheLogKeepsKeysRevisionsAndWhoExplored) {
  snapshot_.record = true;
  Restart();
  Act({"a", {1}, 0}, {});
  Act({"a", {1}, 1});
  const VersionPtr learning = Learn(Quiet(10), 4);
  Act({"a", {1}, 2});
  Act({"a", {1}, 3});
  ASSERT_OK(learning->SetWeights(Quiet(20), 5));
  Act({"a", {1}, 4});

  std::vector<std::tuple<bool, uint64_t, uint64_t>> logged;
  EncodeSteps(
      *stepper_->recorder().Take(Recorder::kStore), [&](const LogBlock& block) {
        for (const LoggedRun& run :
             Must(DecodeSteps(block, [](absl::string_view) { return true; }))) {
          for (const RunStep& step : run.steps) {
            logged.emplace_back(run.head.explored, run.head.revision,
                                step.step_key);
          }
        }
      });
  const auto explored = [](uint64_t revision, uint64_t step) {
    return std::tuple(true, revision, ops::StepKey(7, "a", step));
  };
  EXPECT_THAT(logged,
              ElementsAre(std::tuple(false, 0U, 0U), explored(0, 1),
                          explored(4, 2), explored(4, 3), explored(5, 4)));
}

}  // namespace
}  // namespace reflexd
