#include "core/train/trainer.h"

#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>

#include "core/cpu/cpu_backend.h"
#include "core/formats/json.h"
#include "core/formats/native.h"
#include "core/train/epochs.h"
#include "tests/core/backends/layer_cases.h"
#include "tests/support/graphs.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

absl::StatusOr<Dataset> DatasetFor(const Graph& graph, Arrays arrays,
                                   const Loss& loss = {}) {
  std::vector<std::string> notices;
  return Dataset::From(std::move(arrays), *Must(MakePlan(graph)), loss,
                       notices);
}

Tensor RecordedTensor(const nlohmann::json& json) {
  return {json.at("shape"), json.at("values")};
}

TrainerSettings RecordedSettings(const nlohmann::json& recorded,
                                 const nlohmann::json& run) {
  const nlohmann::json& given = recorded.at("settings");
  const std::map<std::string, Loss::Kind> losses = {
      {"mse", Loss::Kind::kMse},
      {"huber", Loss::Kind::kHuber},
      {"cross_entropy", Loss::Kind::kCrossEntropy},
      {"gaussian_nll", Loss::Kind::kGaussianNll}};
  const std::map<std::string, OptimizerSettings::Kind> optimizers = {
      {"SGD", OptimizerSettings::Kind::kSgd},
      {"Adam", OptimizerSettings::Kind::kAdam},
      {"AdamW", OptimizerSettings::Kind::kAdamW}};
  TrainerSettings settings{
      .loss = {losses.at(recorded.at("loss"))},
      .optimizer = {optimizers.at(run.at("optimizer")), run.at("weight_decay"),
                    run.value("momentum", 0.0)},
      .learning_rate = run.at("lr"),
      .warmup_steps = given.value("warmup_steps", 0),
      .cosine_steps = given.contains("cosine") ? 100 : 0,
      .clip_norm = given.value("clip_norm", 0.0),
      .batch_size = given.at("batch_size"),
      .window = given.value("window", 1)};
  if (recorded.at("frozen") != "")
    settings.frozen = {recorded.at("frozen").get<std::string>()};
  return settings;
}

// Losses and norms each to 1e-4 of themselves, and weights to 1e-4 of their
// tensor's largest.
TEST(Trainer, TracksPyTorchForAHundredSteps) {
  const auto file = nlohmann::json::parse(
      std::ifstream(SourcePath("tests/data/torch_training.json")));
  const auto backend = Must(NewCpuBackend());
  ASSERT_EQ(file.at("cases").size(), 5);
  for (const nlohmann::json& recorded : file.at("cases")) {
    const Graph graph = Must(ReadJson(recorded.at("model").dump())).graph;
    Arrays arrays;
    for (const auto& [name, json] : recorded.at("data").items())
      arrays[name] = RecordedTensor(json);
    for (const nlohmann::json& run : recorded.at("runs")) {
      SCOPED_TRACE(recorded.at("name").dump() + run.at("optimizer").dump());
      const TrainerSettings settings = RecordedSettings(recorded, run);
      const Dataset data = Must(DatasetFor(graph, arrays, settings.loss));
      const auto trainer = Must(Trainer::Create(*backend, graph, settings));
      Epochs epochs = Must(Epochs::Create(
          data, {.batch_size = settings.batch_size,
                 .window = settings.window,
                 .accumulate = recorded.at("settings").value("accumulate", 1),
                 .shuffle = false}));
      std::vector<float> losses;
      std::vector<float> norms;
      while (trainer->steps() < 100) {
        const Trainer::Report report = Must(epochs.Step(*trainer));
        losses.push_back(static_cast<float>(report.loss));
        norms.push_back(static_cast<float>(report.gradient_norm));
      }
      EXPECT_TRUE(
          AllNear(losses, RecordedTensor(run.at("losses")).values, 0, 1e-4));
      EXPECT_TRUE(
          AllNear(norms, RecordedTensor(run.at("norms")).values, 0, 1e-4));
      const Graph trained = Must(trainer->Snapshot()).graph;
      for (const Node& node : trained.nodes()) {
        for (const Parameter& parameter : node.parameters) {
          const std::string name = node.name + "." + parameter.name;
          const std::vector<float> expected =
              RecordedTensor(run.at("weights").at(name)).values;
          const float largest =
              std::max(std::ranges::max(expected), -std::ranges::min(expected));
          EXPECT_TRUE(
              AllNear(parameter.tensor->values, expected, 1e-4 * largest))
              << name;
        }
      }
    }
  }
}

class TrainerTest : public testing::Test {
 protected:
  Arrays Sequences(int64_t steps, int64_t count) {
    return {{"input", RandomTensor({steps, count, 3}, random_, 3)},
            {"output", RandomTensor({steps, count, 2}, random_)}};
  }

  const Graph graph_ = Described(R"("inputs": [{"shape": [3]}], "layers": [
      {"type": "standardize", "name": "scale"}, {"type": "dense", "out": 8, "name": "in.a"},
      {"type": "batch_norm", "name": "in.b"}, {"type": "dropout", "rate": 0.2},
      {"type": "lstm", "hidden": 5}, {"type": "dense", "out": 2}])");
  std::unique_ptr<Backend> backend_ = Must(NewCpuBackend());
  Random random_{1};
};

TEST_F(TrainerTest, ResumingAtAnyStepOrOnMoreThreadsChangesNoBit) {
  const Dataset data = Must(DatasetFor(graph_, Sequences(7, 10)));
  const TrainerSettings settings{.learning_rate = 0.01,
                                 .batch_size = 4,
                                 .window = 3,
                                 .train_initial_state = true,
                                 .accumulate_statistics = UpdateRule::kPooled,
                                 .prior_count = 5,
                                 .seed = 3};
  const auto threaded = Must(NewCpuBackend({.threads = 2}));
  const auto run = [&](int64_t stop_at, uint64_t seed = 3) {
    const Epochs::Options options{
        .batch_size = 4, .window = 3, .accumulate = 2, .seed = seed};
    auto trainer = Must(Trainer::Create(*backend_, graph_, settings));
    Epochs epochs = Must(Epochs::Create(data, options));
    while (trainer->steps() < 12) {
      if (trainer->steps() == stop_at) {
        TrainerState state = Must(trainer->Snapshot());
        state.graph = Must(ReadNative(WriteNative(state.graph))).graph;
        trainer = Must(Trainer::Create(*threaded, state.graph, settings));
        Must(trainer->Resume(state));
        epochs = Must(Epochs::Create(data, options));
      }
      Must(epochs.Step(*trainer));
    }
    return WriteNative(Must(trainer->Snapshot()).graph);
  };
  const std::string whole = run(-1);
  for (int64_t step = 0; step < 12; ++step)
    EXPECT_TRUE(run(step) == whole) << step;
  EXPECT_FALSE(run(-1, 4) == whole);
}

TEST_F(TrainerTest, TheNormalizerAndTheInitialStateMoveOnlyWhenAsked) {
  Arrays arrays = Sequences(2, 2);
  arrays["mask"] = {{2, 2}, {1, 1, 1, 0}};
  const std::vector<float> x = arrays["input"].values;
  const Dataset data = Must(DatasetFor(graph_, arrays));
  const auto trained = [&](const TrainerSettings& settings) {
    const auto trainer = Must(Trainer::Create(*backend_, graph_, settings));
    Must(trainer->Accumulate(data.Take({0, 1}, 0, 2), false));
    Must(trainer->Step());
    return Must(trainer->Snapshot()).graph;
  };
  const Graph plain = trained({.window = 2, .frozen = {"in.*"}});
  for (const int node : {0, 1, 2})
    EXPECT_EQ(plain.nodes()[node].parameter(0),
              graph_.nodes()[node].parameter(0));
  EXPECT_EQ(*plain.states()[0].initial, *graph_.states()[0].initial);
  EXPECT_NE(plain.nodes()[5].parameter(0), graph_.nodes()[5].parameter(0));

  const Graph all = trained({.window = 2,
                             .train_initial_state = true,
                             .accumulate_statistics = UpdateRule::kPooled,
                             .prior_count = 0});
  EXPECT_NE(*all.states()[0].initial, *graph_.states()[0].initial);
  EXPECT_NEAR(all.nodes()[0].parameter(0)[1], (x[1] + x[4] + x[7]) / 3, 1e-6);
}

TEST_F(TrainerTest, ACrossEntropySeesThroughAFinalSoftmax) {
  const Graph logits = Chain({3}, {DenseLayer(4)});
  const Graph probabilities =
      Chain({3}, {DenseLayer(4), ActivationLayer("softmax")});
  const Tensor x = RandomTensor({1, 2, 3}, random_);
  const std::vector<float> p = RunReference(probabilities, {x})[0].values;
  const Loss loss{Loss::Kind::kCrossEntropy};
  for (const Graph& graph : {logits, probabilities}) {
    for (const Tensor& target : {Tensor{{1, 2}, {3, 0}},
                                 Tensor{{1, 2, 4}, {0, 0, 0, 1, 1, 0, 0, 0}}}) {
      const Dataset data =
          Must(DatasetFor(graph, {{"input", x}, {"output", target}}, loss));
      EXPECT_NEAR(Must(Must(Trainer::Create(*backend_, graph, {loss}))
                           ->Evaluate(data, {0, 1})),
                  -std::log(p[3] * p[4]) / 2, 1e-6);
    }
  }
  EXPECT_TRUE(IsInvalid(
      DatasetFor(logits, {{"input", x}, {"output", {{1, 2}, {3, 4}}}}, loss),
      {"'output'", "4 at [0, 1]", "0 to 3"}));
}

TEST_F(TrainerTest, ALastStepThatRuinsTheWeightsIsCaughtBeforeTheyAreSaved) {
  const Graph graph = Chain({3}, {DenseLayer(2)});
  const Dataset data = Must(DatasetFor(graph, Sequences(1, 2)));
  for (const double rate : {1e6, 1e30}) {
    const auto trainer = Must(Trainer::Create(
        *backend_, graph,
        {.optimizer = {OptimizerSettings::Kind::kSgd}, .learning_rate = rate}));
    ASSERT_OK(trainer->Accumulate(data.Take({0, 1}, 0, 1), false));
    ASSERT_OK(trainer->Step());
    EXPECT_TRUE(IsError(trainer->Snapshot().status(),
                        absl::StatusCode::kOutOfRange,
                        {"diverged", "learning rate"}));
  }
}

TEST_F(TrainerTest, AMaskedBatchDoesNotHideTheLossOfTheWeights) {
  const Graph graph = Chain({3}, {DenseLayer(2)});
  Arrays arrays = Sequences(1, 2);
  arrays["mask"] = {{1, 2}, {1, 0}};
  const Dataset data = Must(DatasetFor(graph, arrays));
  const auto after_step_on = [&](Trainer& trainer, int64_t sequence) {
    Must(trainer.Accumulate(data.Take({sequence}, 0, 1), false));
    Must(trainer.Step());
    return Must(trainer.Snapshot());
  };
  const TrainerSettings settings{.learning_rate = 0.1};
  const auto trainer = Must(Trainer::Create(*backend_, graph, settings));
  const TrainerState state = after_step_on(*trainer, 0);
  ASSERT_NE(state.loss, state.first_loss);
  EXPECT_EQ(after_step_on(*trainer, 1).loss, state.loss);

  const auto resumed = Must(Trainer::Create(*backend_, state.graph, settings));
  ASSERT_OK(resumed->Resume(state));
  EXPECT_EQ(after_step_on(*resumed, 1).loss, state.loss);
}

TEST_F(TrainerTest, AnOutlierIsNoDivergence) {
  const Graph graph = Chain({3}, {DenseLayer(2)});
  Arrays arrays = Sequences(1, 2);
  arrays["output"].values[3] = 1e5;
  const Dataset data = Must(DatasetFor(graph, arrays));
  const auto trainer =
      Must(Trainer::Create(*backend_, graph, {.clip_norm = 1}));
  for (int step = 0; step < 30; ++step) {
    ASSERT_OK(trainer->Accumulate(data.Take({step % 2}, 0, 1), false));
    ASSERT_OK(trainer->Step());
    ASSERT_OK(trainer->Snapshot());
  }
}

TEST_F(TrainerTest, APaddedImageCountsTowardTheMemoryLimit) {
  const Graph graph = Described(R"("inputs": [{"shape": [4, 4, 2]}], "layers": [
      {"type": "convolution", "filters": 2, "kernel": 3, "padding": "same", "dilation": 1500}])");
  EXPECT_TRUE(absl::IsResourceExhausted(
      Trainer::Create(*backend_, graph, {.max_bytes = 64 << 20}).status()));
}

TEST_F(TrainerTest, TheOptimizerReachesWeightsBeyondItsFirstChunk) {
  const Graph graph = Chain({600}, {DenseLayer(500)});
  const Dataset data =
      Must(DatasetFor(graph, {{"input", Tensor::Filled({1, 600}, 1)},
                              {"output", Tensor::Filled({1, 500}, 100)}}));
  const auto trainer = Must(Trainer::Create(
      *backend_, graph, {.learning_rate = 0.01, .batch_size = 1}));
  ASSERT_OK(trainer->Accumulate(data.Take({0}, 0, 1), false));
  ASSERT_OK(trainer->Step());
  // Adam's first step is the learning rate, against the gradient's sign.
  Tensor expected = *graph.nodes()[0].parameters[0].tensor;
  for (float& weight : expected.values) weight += 0.01F;
  EXPECT_TRUE(AllNear(Must(trainer->Snapshot()).graph.nodes()[0].parameter(0),
                      expected.values, 1e-6));
}

TEST_F(TrainerTest, BadDataIsRefusedByArrayAndPosition) {
  const auto with = [&](const std::string& name, const Tensor& array) {
    Arrays arrays = Sequences(2, 3);
    arrays[name] = array;
    return DatasetFor(graph_, arrays);
  };
  Tensor holed = Tensor::Filled({2, 3, 2}, 0);
  holed.values[9] = NAN;
  EXPECT_TRUE(
      IsInvalid(with("output", holed), {"'output'", "nan at [1, 1, 1]"}));
  EXPECT_TRUE(IsInvalid(with("output", Tensor::Filled({2, 4, 2}, 0)),
                        {"'output'", "[2, 4, 2]", "[2, 3, 2]"}));
  EXPECT_TRUE(IsInvalid(with("input", Tensor::Filled({6, 3}, 0)),
                        {"'input'", "[steps, sequences]"}));
  EXPECT_TRUE(
      IsInvalid(with("input", {{0, 3, 3}, {}}), {"'input'", "no rows"}));
  EXPECT_TRUE(IsInvalid(with("resets", Tensor::Filled({2, 3}, 2)),
                        {"'resets'", "2 at [0, 0]"}));
  EXPECT_TRUE(
      IsInvalid(with("mask", Tensor::Filled({3, 2}, 1)), {"'mask'", "[2, 3]"}));
  EXPECT_TRUE(IsInvalid(with("mask", Tensor::Filled({2, 3}, 0)), {"no rows"}));
  EXPECT_TRUE(IsInvalid(with("weights", {{3}, {1, -1, 1}}),
                        {"'weights'", "-1 at [1]"}));
  EXPECT_THAT(Must(with("weights", {{3}, {1, 2, 3}})).weights(),
              testing::ElementsAre(1, 2, 3, 1, 2, 3));
  EXPECT_TRUE(
      IsInvalid(DatasetFor(graph_, {{"input", holed}, {"action", holed}}),
                {"'input'", "nan"}));
  EXPECT_TRUE(IsInvalid(DatasetFor(graph_, {{"action", holed}}),
                        {"no array 'input'", "'action'"}));
}

TEST_F(TrainerTest, BadSettingsAreRefusedByName) {
  const auto create = [&](const TrainerSettings& settings) {
    return Trainer::Create(*backend_, graph_, settings);
  };
  EXPECT_TRUE(IsInvalid(create({.learning_rate = NAN}), {"learning rate"}));
  EXPECT_TRUE(IsInvalid(create({.optimizer = {.beta2 = 1}}), {"beta2"}));
  EXPECT_TRUE(
      IsInvalid(create({.optimizer = {.momentum = 0.9}}), {"only SGD"}));
  EXPECT_TRUE(IsInvalid(create({.loss = {.outputs = {"value"}}}), {"'value'"}));
  EXPECT_TRUE(IsInvalid(create({.frozen = {"out*"}}), {"'out*'"}));
  EXPECT_TRUE(IsInvalid(create({.frozen = {"*"}}), {"nothing is left"}));
  EXPECT_THAT(
      create({.accumulate_statistics = UpdateRule::kPooled}).status().message(),
      testing::HasSubstr("prior_count"));
  EXPECT_TRUE(absl::IsResourceExhausted(create({.max_bytes = 1000}).status()));
}

TEST_F(TrainerTest, AnEpochTrainsOnEachSequenceOnceAndNeverOnThoseHeldOut) {
  const Graph graph = Described(
      R"("inputs": [{"shape": [10]}], "layers": [{"type": "dense", "out": 1, "bias": false}])");
  Tensor identity = Tensor::Filled({10, 10}, 0);
  for (size_t i = 0; i < 10; ++i) identity.values[11 * i] = 1;
  const Dataset data = Must(DatasetFor(
      graph, {{"input", identity}, {"output", Tensor::Filled({10}, 8)}}));
  const auto trainer =
      Must(Trainer::Create(*backend_, graph,
                           {.optimizer = {OptimizerSettings::Kind::kSgd},
                            .learning_rate = 0.25,
                            .batch_size = 1}));
  Epochs epochs =
      Must(Epochs::Create(data, {.batch_size = 1, .validation_share = 0.3}));
  ASSERT_EQ(epochs.steps_per_epoch(), 7);
  while (trainer->steps() < 7) Must(epochs.Step(*trainer));
  // Row i moves weight i alone, half of the way to 8.
  const Graph after = Must(trainer->Snapshot()).graph;
  for (int64_t i = 0; i < 10; ++i) {
    const float before = graph.nodes()[0].parameter(0)[i];
    EXPECT_FLOAT_EQ(after.nodes()[0].parameter(0)[i],
                    std::ranges::count(epochs.held_out(), i) > 0
                        ? before
                        : (before + 8) / 2);
  }
}

}  // namespace
}  // namespace reflexd
