// The part of BackendTest for loops. layer_cases.cc has two more.

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/cpu/cpu_backend.h"
#include "core/ops/keyed_noise.h"
#include "core/plan/sequence.h"
#include "tests/core/backends/backend_suite.h"
#include "tests/core/backends/layer_cases.h"
#include "tests/core/backends/trial.h"
#include "tests/support/graphs.h"

namespace reflexd {
namespace {

// Loops of random layers, which read and hand on whatever they can.
Graph RandomLoops(Random& random, int64_t width) {
  std::vector<std::string> outside = {R"("input")"};
  std::vector<std::string> layers;
  const auto pick = [&](const std::vector<std::string>& values, int64_t count) {
    std::vector<std::string> picked;
    for (int64_t i = 0; i < count; ++i)
      picked.push_back(values[random.Below(std::ssize(values))]);
    return absl::StrJoin(picked, ",");
  };
  const auto add = [&](const std::string& kind, const std::string& inputs) {
    const size_t index = layers.size();
    layers.push_back(absl::StrFormat(R"({"name": "%d", %s, "inputs": [%s]})",
                                     index, kind, inputs));
    return [index](int64_t output) {
      return output == 0 ? absl::StrFormat(R"("%d")", index)
                         : absl::StrFormat(R"("%d:%d")", index, output);
    };
  };
  for (int loop = 0; loop < 2; ++loop) {
    const int64_t carried = 1 + random.Below(3);
    const auto start =
        add(absl::StrCat(R"("type": "loop", "turns": )", 1 + random.Below(4)),
            pick(outside, carried));
    std::vector<std::string> values = outside;
    for (int64_t i = 1; i <= carried; ++i) values.push_back(start(i));
    for (int64_t i = random.Below(6); i > 0; --i) {
      values.push_back(random.Below(2) == 0
                           ? add(R"("type": "add")", pick(values, 2))(0)
                           : add(R"("type": "layer_norm", "epsilon": 1)",
                                 pick(values, 1))(0));
      if (width > 64 || random.Below(2) == 0) continue;
      values.push_back(
          add(absl::StrCat(R"("type": "dense", "activation": "tanh", "out": )",
                           width),
              values.back())(0));
    }
    const auto end = add(R"("type": "loop_end")",
                         start(0) + "," + pick(values, carried + 1));
    for (int64_t i = 0; i < carried; ++i) outside.push_back(end(i));
    outside.push_back(add(R"("type": "reduce", "method": "mean", "axes": [0])",
                          end(carried))(0));
  }
  add(R"("type": "concat")", pick(outside, 4));
  return Described(
      absl::StrFormat(R"("inputs": [{"shape": [%d]}], "layers": [%s])", width,
                      absl::StrJoin(layers, ",")));
}

void ExpectSameAsSpelledOut(Backend& backend, int seed, int64_t width,
                            int64_t rows) {
  SCOPED_TRACE(seed);
  Random random(seed);
  const Graph graph = RandomLoops(random, width);
  const std::vector<Tensor> inputs = RandomInputs(graph, 1, rows, random);
  const auto cpu = Must(NewCpuBackend());
  const auto spelled_out = Must(cpu->Compile(
      Must(MakePlan(graph, Acting::kPlain, Loops::kSpelledOut)), {}));
  EXPECT_TRUE(AllNear(RunOn(backend, graph, inputs)[0].values,
                      Must(RunSequences(*spelled_out, inputs))[0].values, 1e-4,
                      1e-4));
}

TEST_P(BackendTest, RepeatedTurnsGiveWhatSpelledOutOnesDo) {
  for (int seed = 0; seed < 16; ++seed)
    ExpectSameAsSpelledOut(*backend_, seed, 5, 9);
  // A GPU gives each op on wide values a launch of its own.
  if (GetParam().name != "fused")
    ExpectSameAsSpelledOut(*backend_, 24, 8200, 2);
}

TEST_P(BackendTest, ABadIndexInAnyTurnFailsItsRow) {
  // Only the last turn's entry reaches the output.
  const Graph graph = Described(R"(
      "inputs": [{"shape": [3]}],
      "layers": [{"type": "loop", "turns": 3, "name": "turn"},
                 {"type": "gather", "inputs": ["input", "turn"], "name": "id"},
                 {"type": "constant", "shape": [2, 3], "name": "table"},
                 {"type": "gather", "inputs": ["table", "id"], "name": "entry"},
                 {"type": "loop_end", "inputs": ["turn", "entry"]}])");
  const auto executable = Must(backend_->Compile(Must(MakePlan(graph)), {}));
  const std::vector<float> ids = {0, 1, 0, 7, 1, 0, 0, 7, 0, 1, 1, 1};
  std::vector<float> entries(ids.size());
  std::vector<uint8_t> finite(4, 7);
  const InputValues inputs[] = {ids};
  float* const outputs[] = {entries.data()};
  Must(Must(executable->NewLane())
           ->Run({.rows = 4,
                  .inputs = inputs,
                  .outputs = outputs,
                  .normalizers = &executable->plan().normalizers,
                  .finite = finite.data()}));
  EXPECT_THAT(finite, testing::ElementsAre(1, 0, 0, 1));
}

TEST_P(BackendTest, EachTurnGetsTheNextOfItsLayersKeyedNumbers) {
  const Graph graph = Described(R"(
      "inputs": [{"shape": [1]}],
      "layers": [{"type": "loop", "turns": 4, "name": "turn", "inputs": []},
                 {"type": "noise", "distribution": "normal", "shape": [3],
                  "always": true, "name": "fresh"},
                 {"type": "loop_end", "inputs": ["turn", "fresh"]}])");
  const auto executable = Must(backend_->Compile(Must(MakePlan(graph)), {}));
  for (const uint64_t key : {1, 2, 1}) {
    std::vector<float> expected(12);
    ops::DrawNoise(ops::NoiseKind::kNormal, ops::StepKey(key, "0", 0),
                   ops::NoiseStream("fresh"), absl::MakeSpan(expected));
    EXPECT_EQ(Must(RunSequences(*executable, {Tensor{{1, 1, 1}, {0}}}, key))[0]
                  .values,
              expected);
  }
}

TEST_P(BackendTest, EachTurnDropsOtherValuesInTraining) {
  const Graph graph = Described(R"(
      "inputs": [{"shape": [64]}],
      "layers": [{"type": "loop", "turns": 2, "name": "turn"},
                 {"type": "dropout", "rate": 0.5, "inputs": ["turn:1"],
                  "name": "dropped"},
                 {"type": "loop_end", "inputs": ["turn", "turn:1", "dropped"]}],
      "outputs": [{"value": "loop_end_2:1"}])");
  Random random(1);
  Trial trial = RandomTrial(graph, 1, 1, random);
  trial.training = true;
  const std::vector<float> both =
      RunTrial(*backend_, graph, trial).at("output 0").values;
  EXPECT_FALSE(std::equal(both.begin(), both.begin() + 64, both.begin() + 64));
}

}  // namespace
}  // namespace reflexd
