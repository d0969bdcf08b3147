// The part of BackendTest that holds each Engine to the reference.

#include "core/plan/reference.h"
#include "core/train/epochs.h"
#include "tests/core/backends/backend_suite.h"
#include "tests/core/backends/layer_cases.h"
#include "tests/core/backends/trial.h"
#include "tests/support/graphs.h"

namespace reflexd {
namespace {

void ExpectGradientsMatch(Backend& backend, const Graph& graph,
                          const Trial& trial) {
  ExpectAllNear(RunTrial(backend, graph, trial),
                RunTrial(*NewReferenceBackend(), graph, trial), 2e-5);
}

TEST_P(BackendTest, EachLayersGradientsMatchTheReference) {
  Random random(1);
  for (const LayerCase& c : LayerCases()) {
    Trial trial =
        RandomTrial(c.graph, c.graph.states().empty() ? 1 : 4, 3, random);
    for (const bool training : {false, true}) {
      SCOPED_TRACE(c.name + (training ? ", training" : ""));
      trial.training = training;
      ExpectGradientsMatch(*backend_, c.graph, trial);
    }
  }
}

TEST_P(BackendTest, GradientsOfOddShapesMatchTheReference) {
  Random random(2);
  for (const LayerCase& c : RandomLayerCases(2, 120)) {
    SCOPED_TRACE(c.name);
    Trial trial = RandomTrial(c.graph, 1, 2 + random.Below(3), random);
    trial.training = true;
    ExpectGradientsMatch(*backend_, c.graph, trial);
  }
}

TEST_P(BackendTest, LongSequencesMatchTheReferenceAndRepeatBitForBit) {
  Random random(3);
  for (const char* cell : {"gru", "lstm"}) {
    SCOPED_TRACE(cell);
    const Graph graph = Described(absl::StrFormat(
        R"("inputs": [{"shape": [5]}], "layers": [{"type": "dense", "out": 7},
           {"type": "%s", "hidden": 12}, {"type": "dense", "out": 2}])",
        cell));
    Trial trial = RandomTrial(graph, 40, 3, random);
    ExpectGradientsMatch(*backend_, graph, trial);
    trial.resets.clear();
    ExpectGradientsMatch(*backend_, graph, trial);
    trial.starts.clear();
    ExpectGradientsMatch(*backend_, graph, trial);
    EXPECT_TRUE(RunTrial(*backend_, graph, trial) ==
                RunTrial(*backend_, graph, trial));
  }
}

TEST_P(BackendTest, ATrainingRunTracksTheReference) {
  const Graph graph = Described(R"("inputs": [{"shape": [4, 4, 2]}], "layers": [
      {"type": "convolution", "filters": 3, "kernel": 3, "bias": false},
      {"type": "batch_norm", "activation": "tanh"}, {"type": "flat"},
      {"type": "dropout", "rate": 0.1}, {"type": "gru", "hidden": 6}, {"type": "dense", "out": 2}])");
  Random random(4);
  std::vector<std::string> notices;
  const Dataset data =
      Must(Dataset::From({{"input", RandomTensor({4, 6, 4, 4, 2}, random)},
                          {"output", RandomTensor({4, 6, 2}, random)}},
                         *Must(MakePlan(graph)), {}, notices));
  const auto losses = [&](Backend& backend,
                          Precision precision = Precision::kFp32) {
    const auto trainer = Must(
        Trainer::Create(backend, graph,
                        {.optimizer = {OptimizerSettings::Kind::kAdamW, 0.01},
                         .learning_rate = 0.02,
                         .clip_norm = 0.5,
                         .batch_size = 3,
                         .window = 2,
                         .precision = precision}));
    Epochs epochs = Must(Epochs::Create(data, {.batch_size = 3, .window = 2}));
    std::vector<float> seen;
    while (trainer->steps() < 16) {
      seen.push_back(static_cast<float>(Must(epochs.Step(*trainer)).loss));
    }
    seen.push_back(
        static_cast<float>(Must(trainer->Evaluate(data, {0, 1, 2, 3, 4, 5}))));
    return seen;
  };
  const std::vector<float> expected = losses(*NewReferenceBackend());
  EXPECT_TRUE(AllNear(losses(*backend_), expected, 0, 1e-4));
  if (Must(backend_->NewEngine())->SetPrecision(Precision::kBf16).ok()) {
    EXPECT_TRUE(
        AllNear(losses(*backend_, Precision::kBf16), expected, 0, 0.05));
  }
}

}  // namespace
}  // namespace reflexd
