// Statistics that change while a real server serves.

#include <cmath>
#include <csignal>
#include <fstream>
#include <future>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/str_cat.h"
#include "core/base/sha256.h"
#include "core/formats/native.h"
#include "tests/e2e/lifecycle.h"
#include "tests/support/corpus.h"

namespace reflexd {
namespace {

using absl::StrCat;
using testing::ElementsAre;

// Training left it a mean and a scale, but no count.
constexpr char kLearned[] = R"({
    "inputs": [{"name": "input", "shape": [3]}],
    "layers": [{"name": "norm", "type": "standardize", "parameters":
                {"mean": [1, 2, 3], "precision": [2, 1, 0.25]}}]})";

constexpr char kLabels[] = R"({model="m",version="1",layer="norm"})";

class Statistics : public LifecycleTest {
 protected:
  // Sends `rows`, and holds the reply to the test's own arithmetic.
  testing::AssertionResult Pool(const std::vector<float>& rows,
                                const std::string& fields = "") {
    pooled_.Add(rows);
    return pooled_.Match(Must(model().Normalize(rows, fields)));
  }

  // Steps a robot for each row, and returns the rows.
  std::vector<float> Observe(int count, float center) {
    const std::vector<float> rows = Rows(count, center);
    Must(model().Reset(RobotIds(count), rows));
    return rows;
  }

  PooledRows pooled_;
};

class StatisticsOn : public Statistics,
                     public testing::WithParamInterface<std::string> {};
INSTANTIATE_TEST_SUITE_P(Each, StatisticsOn, testing::Values("cpu", "cuda"),
                         [](const auto& info) { return info.param; });

TEST_P(StatisticsOn, ARevisionReachesLiveSessionsBetweenTwoSteps) {
  Start({"--device", GetParam()},
        {"REFLEXD_CUDA_MODULE=" REFLEXD_EMULATED_MODULE});
  ASSERT_OK(model().Upload(PolicyFile(1)));
  ASSERT_EQ(Must(model().Info()).placement().device(), GetParam());
  Robot robot("r");
  ASSERT_TRUE(robot.StepsOn(model(), 1));
  const auto tried = Must(model().Normalize(Rows(5, 2), "dry_run: true"));
  EXPECT_EQ(tried.action_shift().rows(), 1);
  EXPECT_GT(tried.action_shift().largest(), 0);
  for (uint64_t revision = 1; revision <= 4; ++revision) {
    std::vector<float> rows = Rows(5, random_.Uniform(2), 2);
    for (size_t i = 1; i < rows.size(); i += kFeatures) rows[i] = 0.1F;
    ASSERT_TRUE(Pool(rows));
    if (revision == 3) Restart(SIGTERM);
    EXPECT_TRUE(robot.Retries(model()));  // With the revision before.
    robot.Expect(pooled_);
    EXPECT_TRUE(robot.StepsOn(model(), 1));
    EXPECT_THAT(robot.reply().revisions(), ElementsAre(revision));

    // A batch this large takes another path on a GPU.
    const std::vector<float> crowd = Rows(300);
    const auto reply = Must(model().Evaluate(crowd));
    EXPECT_EQ(reply.revision(), revision);
    const Tensor standardized{{1, 300, kFeatures}, pooled_.Standardize(crowd)};
    EXPECT_TRUE(AllNear(reply.outputs(0).values(),
                        RunReference(Policy(1), {standardized})[0].values,
                        1e-5));
  }
  EXPECT_EQ(server_->Metric(
                R"(reflexd_normalization_revision{model="m",version="1"})"),
            4);

  // An upload brings its own statistics.
  ASSERT_OK(model().Upload(PolicyFile(2)));
  EXPECT_TRUE(Robot("new").StepsOn(model(), 2));
  EXPECT_EQ(Must(model().Normalization()).revision(), 0);
  EXPECT_TRUE(robot.StepsOn(model(), 1));
}

TEST_F(Statistics, BatchAverageContinuesAnRltoolsRun) {
  SKIP_WITHOUT_CORPUS();
  const auto run = nlohmann::json::parse(
      std::ifstream(CorpusPath("rltools/standardize_accumulate.json")));
  const int64_t features = run.at("batches").at(0).at("shape").at(1);
  Start();
  ASSERT_OK(model().Upload(WriteNative(Policy(1, {}, features))));
  for (size_t i = 0; i < run.at("batches").size(); ++i) {
    // The run goes on across a crash, and in a downloaded file.
    if (i == 1) Restart(SIGKILL);
    if (i == 3) Must(model().Upload(Must(model().Download()).data()));
    const std::vector<float> batch = run.at("batches").at(i).at("data");
    const auto reply =
        Must(model().Normalize(batch, "rule: RULE_BATCH_AVERAGE"));
    const nlohmann::json& after = run.at("after").at(i);
    const std::vector<float> mean = after.at("mean");
    const std::vector<float> stddev = after.at("stddev");
    const std::vector<float> precision = after.at("precision");
    EXPECT_EQ(reply.batches(), after.at("age").get<double>());
    // RLtools sums in float.
    EXPECT_TRUE(AllNear(reply.mean(), mean, 1e-6, 1e-6));
    EXPECT_TRUE(AllNear(reply.stddev(), stddev, 0, 1e-6));

    std::vector<float> expected(features);
    for (int64_t k = 0; k < features; ++k) {
      expected[k] = (20 - mean[k]) * (precision[k] == 0 ? 1 : precision[k]);
    }
    EXPECT_TRUE(AllNear(Must(model().Evaluate(std::vector<float>(features, 20)))
                            .outputs(0)
                            .values(),
                        expected, 0, 2e-6));
  }
  EXPECT_TRUE(IsInvalid(model().Normalize(std::vector<float>(features, 1),
                                          "rule: RULE_BATCH_AVERAGE"),
                        {"rows"}));
}

TEST_F(Statistics, PooledStaysRightAtACountOfATrillion) {
  StartWithVersions(1);
  pooled_.Add(1e12, {0, 5, -3}, {1, 1e-6, 4});
  EXPECT_TRUE(pooled_.Match(Must(model().Normalize(
      {}, "moments {count: 1e12 mean: [0, 5, -3] variance: [1, 1e-6, 4]}"))));
  for (int round = 0; round < 20; ++round) {
    if (round == 10) Restart(SIGKILL);
    ASSERT_TRUE(Pool(Rows(10, 1e5F)));
  }
  // Those few rows did count.
  EXPECT_NEAR(Must(model().Normalization()).mean(0), 200 * 1e5 / 1e12, 1e-9);

  pooled_.Add(3e12, {1, 2, 3}, {2, 2, 2});
  EXPECT_TRUE(pooled_.Match(Must(model().Normalize(
      {}, "moments {count: 3e12 mean: [1, 2, 3] variance: [2, 2, 2]}"))));
}

TEST_F(Statistics, PooledStaysRightAtALargeOffset) {
  StartWithVersions(2);
  for (int round = 0; round < 20; ++round) {
    if (round == 10) Restart(SIGKILL);
    ASSERT_TRUE(Pool(Rows(round == 0 ? 2 : 1 + random_.Below(50), 1e7F, 4)));
  }

  // Beyond a float's resolution, so it needs the doubles that were sent.
  PooledRows far;
  for (const int offset : {0, 1, 3}) {
    const double mean = 1e9 + offset;
    far.Add(100, {mean, mean, mean}, {1, 1, 1});
    EXPECT_TRUE(far.Match(Must(model().Normalize(
        {},
        absl::StrFormat("version: 2 moments {count: 100 variance: [1, 1, 1] "
                        "mean: [%1$f, %1$f, %1$f]}",
                        mean)))));
    Restart(SIGKILL);
  }
}

TEST_F(Statistics, PooledLeavesAConstantFeatureUnscaled) {
  Start();
  ASSERT_OK(model().Upload(WriteNative(Policy(1, {}))));
  for (int round = 0; round < 20; ++round) {
    std::vector<float> rows = Rows(3 + random_.Below(50));
    for (size_t i = 0; i < rows.size(); i += kFeatures) {
      rows[i] = 0.1F;
      rows[i + 1] = -123456.7F;
    }
    ASSERT_TRUE(Pool(rows));
  }
  EXPECT_THAT(Must(model().Normalization()).stddev(),
              ElementsAre(0, 0, testing::Gt(0)));
  const std::vector<float> row = {1.1F, -123450, 0.5F};
  EXPECT_TRUE(AllNear(Must(model().Evaluate(row)).outputs(0).values(),
                      pooled_.Standardize(row), 1e-6));
}

TEST_F(Statistics, UpdatesAtOnceAreAllCounted) {
  StartWithVersions(1);
  std::vector<std::future<uint64_t>> updates;
  for (int i = 0; i < 16; ++i) {
    const std::vector<float> rows = Rows(4, 3);
    pooled_.Add(rows);
    updates.push_back(std::async(std::launch::async, [this, rows] {
      return Must(model().Normalize(rows)).revision();
    }));
  }
  std::set<uint64_t> revisions;
  for (auto& update : updates) revisions.insert(update.get());
  EXPECT_EQ(revisions.size(), 16);
  EXPECT_TRUE(pooled_.Match(Must(model().Normalization())));
}

TEST_F(Statistics, LearnedValuesWithoutACountNeedAPriorCount) {
  Start();
  ASSERT_OK(model().Upload(kLearned));
  const auto uploaded = Must(model().Normalization());
  EXPECT_THAT(uploaded.mean(), ElementsAre(1, 2, 3));
  EXPECT_THAT(uploaded.stddev(), ElementsAre(0.5, 1, 4));
  EXPECT_EQ(uploaded.count(), 0);
  const std::string before = Snapshot();
  for (const char* rule : {"", "rule: RULE_BATCH_AVERAGE"}) {
    EXPECT_TRUE(IsRefused(model().Normalize(Rows(10), rule), {"prior_count"}));
  }
  for (const char* count : {"-1", "nan", "inf"}) {
    EXPECT_TRUE(
        IsInvalid(model().Normalize(Rows(10), StrCat("prior_count: ", count)),
                  {"prior_count"}));
  }
  EXPECT_EQ(Snapshot(), before);

  pooled_.Add(1000, {1, 2, 3}, {0.25, 1, 16});
  EXPECT_TRUE(Pool(Rows(10), "prior_count: 1000"));
  EXPECT_TRUE(Pool(Rows(10)));
  pooled_ = {};
  EXPECT_TRUE(Pool(Rows(10), "prior_count: 0"));  // In place of its count.

  ASSERT_OK(model().Upload(kLearned));
  pooled_ = {};
  EXPECT_TRUE(Pool(Rows(10), "prior_count: 0"));

  // One batch with mean 5 and stddev 2, after three like the file's.
  ASSERT_OK(model().Upload(kLearned));
  const auto averaged = Must(model().Normalize(
      {3, 3, 3, 5, 5, 5, 7, 7, 7}, "rule: RULE_BATCH_AVERAGE prior_count: 3"));
  EXPECT_THAT(averaged.mean(), ElementsAre(2, 2.75, 3.5));
  EXPECT_THAT(averaged.stddev(), ElementsAre(0.875, 1.25, 3.5));
  EXPECT_EQ(averaged.batches(), 4);
}

TEST_F(Statistics, BadUpdatesChangeNothing) {
  StartWithVersions(1);
  ASSERT_TRUE(Pool(Rows(8)));
  Robot robot("r");
  robot.Expect(pooled_);
  ASSERT_TRUE(robot.StepsOn(model(), 1));
  const std::string before = Snapshot();

  EXPECT_TRUE(IsInvalid(model().Normalize({1, 2, 3, 4, NAN, 6}), {"finite"}));
  EXPECT_TRUE(IsInvalid(model().Normalize({1, 2, INFINITY}), {"finite"}));
  EXPECT_TRUE(IsInvalid(model().Normalize({1, 2, 3, 4}), {"3", "4"}));
  EXPECT_TRUE(IsInvalid(
      model().Normalize({1, 2, 3, 4, 5, 6}, "samples {shape: [3, 2]}"), {"3"}));
  for (const char* fields :
       {"", "samples {}", "samples {shape: [0, 3]}",
        "samples {shape: [2, 3] values: [1, 2, 3]}",
        "samples {shape: [-1, -1, 3] values: [1, 2, 3]}",
        "samples {values: [1, 2, 3]} rule: 7",
        "moments {count: 5 mean: [1, 2] variance: [1, 1]}",
        "moments {count: 5 mean: [1, 2, 3] variance: [1, 1]}",
        "moments {count: 0 mean: [1, 2, 3] variance: [1, 1, 1]}",
        "moments {count: -5 mean: [1, 2, 3] variance: [1, 1, 1]}",
        "moments {count: inf mean: [1, 2, 3] variance: [1, 1, 1]}",
        "moments {count: 5 mean: [1, nan, 3] variance: [1, 1, 1]}",
        "moments {count: 5 mean: [1, 2, 3] variance: [1, -1, 1]}",
        // The layer could not hold what comes of these.
        "moments {count: 5 mean: [1, 2, 1e300] variance: [1, 1, 1]}",
        "moments {count: 5 mean: [1, 2, 3] variance: [1, 1, 1e300]}"}) {
    EXPECT_TRUE(IsInvalid(model().Normalize({}, fields), {})) << fields;
  }
  EXPECT_TRUE(IsInvalid(model().Normalize(Rows(2), "layer: 'no'"), {"norm"}));
  EXPECT_TRUE(IsNotFound(model().Normalize(Rows(2), "version: 2")));
  EXPECT_TRUE(IsNotFound(model().Normalization("revision: 2")));
  EXPECT_TRUE(IsNotFound(model().Rollback("revision: 2")));
  EXPECT_TRUE(IsRefused(model().Normalize({}, "gathered: true"), {"gather"}));

  EXPECT_EQ(Snapshot(), before);
  EXPECT_TRUE(robot.StepsOn(model(), 1));
}

TEST_F(Statistics, EachOfSeveralLayersHasItsOwn) {
  Start();
  ASSERT_OK(model().Upload(R"({
      "inputs": [{"name": "input", "shape": [3]}], "seed": 1,
      "layers": [{"name": "outer", "type": "standardize"},
                 {"name": "inner", "type": "standardize"}]})"));
  EXPECT_TRUE(IsInvalid(model().Normalize(Rows(4)), {"outer", "inner"}));
  ASSERT_TRUE(Pool(Rows(4, 1), "layer: 'outer'"));
  const PooledRows outer = std::exchange(pooled_, {});
  ASSERT_TRUE(Pool(Rows(4, -2), "layer: 'inner'"));
  Restart(SIGKILL);
  EXPECT_TRUE(outer.Match(Must(model().Normalization("layer: 'outer'"))));
  const std::vector<float> row = Rows(1);
  EXPECT_TRUE(AllNear(Must(model().Evaluate(row)).outputs(0).values(),
                      pooled_.Standardize(outer.Standardize(row)), 1e-5));
  ASSERT_OK(model().Rollback("revision: 1"));
  EXPECT_TRUE(AllNear(Must(model().Evaluate(row)).outputs(0).values(),
                      outer.Standardize(row), 1e-5));

  const ModelClient plain(server_->address(), "plain");
  ASSERT_OK(plain.Upload(WriteNative(Chain({3}, {DenseLayer(2)}))));
  EXPECT_TRUE(IsRefused(plain.Normalize(Rows(4)), {"standardize"}));
}

TEST_F(Statistics, CanBeFrozenAndRolledBack) {
  StartWithVersions(1);
  ASSERT_TRUE(Pool(Rows(8, 1)));
  const PooledRows first = pooled_;
  ASSERT_TRUE(Pool(Rows(8, 50)));
  EXPECT_EQ(Must(model().Freeze()).revision(), 2);
  Restart(SIGKILL);
  EXPECT_TRUE(Must(model().Normalization()).frozen());
  EXPECT_TRUE(IsRefused(model().Normalize(Rows(8)), {"frozen"}));

  EXPECT_EQ(Must(model().Rollback("revision: 1")).revision(), 3);
  Robot robot("r");
  robot.Expect(first);
  EXPECT_TRUE(robot.StepsOn(model(), 1));
  EXPECT_THAT(robot.reply().revisions(), ElementsAre(3));
  EXPECT_TRUE(pooled_.Match(Must(model().Normalization("revision: 2"))));
  EXPECT_TRUE(IsRefused(model().Normalize(Rows(8)), {"frozen"}));

  ASSERT_OK(model().Freeze("undo: true"));
  pooled_ = first;
  EXPECT_TRUE(Pool(Rows(8)));
  EXPECT_EQ(Must(model().Rollback("revision: 0")).revision(), 5);
  robot.Expect({});
  EXPECT_TRUE(robot.StepsOn(model(), 1));
}

TEST_F(Statistics, ADownloadCarriesThem) {
  StartWithVersions(1);
  const std::string digest = Must(model().Info()).weights_digest();
  ASSERT_TRUE(Pool(Rows(8, 1)));
  const auto download = Must(model().Download());
  EXPECT_EQ(download.revision(), 1);
  EXPECT_EQ(download.sha256(), Sha256Hex(download.data()));
  const std::vector<float> episode = Rows(5);
  EXPECT_TRUE(AllNear(
      ReferenceActions(Must(ParseCheckpoint(download.data())).graph, episode),
      ReferenceActions(Policy(1), pooled_.Standardize(episode)), 1e-5));

  // With their count, so that they go on learning elsewhere.
  ASSERT_OK(model().Upload(download.data()));
  EXPECT_EQ(Must(model().Info()).weights_digest(), digest);
  EXPECT_TRUE(Pool(Rows(8, -1)));
}

TEST_F(Statistics, ADownloadDoesNotKeepAnExampleThatTheyHaveOutdated) {
  const Graph policy = Policy(1);
  const std::vector<Tensor> inputs = RandomInputs(policy, 3, 2, random_);
  Start();
  ASSERT_OK(model().Upload(
      WriteNative(policy, Example{inputs, RunReference(policy, inputs)})));
  ASSERT_TRUE(Pool(Rows(8, 1)));
  EXPECT_OK(model().Upload(Must(model().Download()).data()));
}

TEST_F(Statistics, AreGatheredFromStepsThatRanAndAppliedOnRequest) {
  StartWithVersions(1);
  Observe(5, 100);
  EXPECT_EQ(Must(model().Normalization()).gathered().count(), 0);
  ASSERT_OK(model().Update("settings {gather_statistics: true}"));
  pooled_.Add(Observe(200, 3));

  // Neither a retry, a refused message, a refused row nor Evaluate counts.
  const std::vector<float> row = Rows(1, 3);
  for (int i = 0; i < 2; ++i) ASSERT_OK(model().Step({"a"}, row, "steps: 0"));
  pooled_.Add(row);
  ASSERT_FALSE(model().Step({"b", "c"}, Rows(2, 50), "steps: [0, 9]").ok());
  ASSERT_OK(model().Step({"b", "c"}, {2, 3, 4, 50, 50, 50},
                         "steps: [0, 9] partial: true"));
  pooled_.Add({2, 3, 4});
  ASSERT_OK(model().Evaluate(Rows(4, 50)));

  const api::Normalization waiting = Must(model().Normalization());
  EXPECT_EQ(waiting.revision(), 0);
  EXPECT_EQ(waiting.gathered().count(), 202);
  EXPECT_NEAR(waiting.gathered().mean(0), pooled_.mean()[0], 1e-6);
  EXPECT_EQ(server_->Metric(StrCat("reflexd_gathered_rows", kLabels)), 202);
  const std::string drift = StrCat("reflexd_normalization_drift", kLabels);
  EXPECT_NEAR(server_->Metric(drift).value(), 3, 0.3);

  EXPECT_TRUE(pooled_.Match(Must(model().Normalize({}, "gathered: true"))));
  EXPECT_EQ(Must(model().Normalization()).gathered().count(), 0);
  EXPECT_TRUE(IsRefused(model().Normalize({}, "gathered: true"), {"gather"}));
  Observe(200, 3);
  EXPECT_LT(server_->Metric(drift).value(), 0.5);

  ASSERT_OK(model().Update("settings {gather_statistics: false}"));
  EXPECT_EQ(Must(model().Normalization()).gathered().count(), 0);
}

TEST_F(Statistics, ARefusedUpdateKeepsWhatWasGathered) {
  Start();
  ASSERT_OK(model().Upload(kLearned, "settings {gather_statistics: true}"));
  pooled_.Add(50, {1, 2, 3}, {0.25, 1, 16});
  pooled_.Add(Observe(20, 3));
  EXPECT_TRUE(
      IsRefused(model().Normalize({}, "gathered: true"), {"prior_count"}));
  EXPECT_TRUE(pooled_.Match(
      Must(model().Normalize({}, "gathered: true prior_count: 50"))));
}

TEST_F(Statistics, GatheredRowsAreAppliedEverySoManyUnlessFrozen) {
  // The prior is heavy enough for each update to fit the bounds whole.
  Start(
      {"--model", "m=" + files_.Write("learned.json", kLearned),
       "--model-option",
       "m:gather-statistics=true,apply-every-rows=60,gather-prior-count=1e5"});
  const auto await_revision = [&](uint64_t revision) {
    Await("a revision",
          [&] { return Must(model().Normalization()).revision() == revision; });
    return pooled_.Match(Must(model().Normalization()));
  };
  const auto observe_ten_robots = [&](int steps, float center) {
    for (int step = 0; step < steps; ++step) pooled_.Add(Observe(10, center));
  };
  pooled_.Add(1e5, {1, 2, 3}, {0.25, 1, 16});
  observe_ten_robots(6, 3);
  EXPECT_TRUE(await_revision(1));

  ASSERT_OK(model().Freeze());
  observe_ten_robots(15, -1);
  // Once another model's rows are applied, these have had their chance.
  const ModelClient other(server_->address(), "other");
  ASSERT_OK(
      other.Upload(PolicyFile(1),
                   "settings {gather_statistics: true apply_every_rows: 16}"));
  // The sample follows one robot of those that hash alike, and needs two steps.
  ASSERT_OK(other.Reset(RobotIds(16), Rows(16)));
  Await("a revision",
        [&] { return Must(other.Normalization()).revision() == 1; });
  EXPECT_EQ(Must(model().Normalization()).revision(), 1);

  ASSERT_OK(model().Freeze("undo: true"));
  EXPECT_TRUE(await_revision(2));
  Restart(SIGKILL);
  EXPECT_TRUE(await_revision(2));
}

}  // namespace
}  // namespace reflexd
