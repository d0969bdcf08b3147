#include "core/cpu/cpu_backend.h"

#include <cmath>

#include "core/plan/reference.h"
#include "core/plan/sequence.h"
#include "tests/core/backends/backend_suite.h"
#include "tests/core/backends/layer_cases.h"
#include "tests/core/backends/trial.h"
#include "tests/support/graphs.h"

namespace reflexd {
namespace {

std::vector<BackendUnderTest> CpuBackends() {
  std::vector<BackendUnderTest> backends;
  for (const std::string& name : CpuInstructionSets()) {
    backends.push_back(
        {name, [name] { return NewCpuBackend({.instruction_set = name}); }});
  }
  return backends;
}

INSTANTIATE_TEST_SUITE_P(Cpu, BackendTest, testing::ValuesIn(CpuBackends()),
                         BackendTest::Name);

class CpuTest : public BackendTest {};
INSTANTIATE_TEST_SUITE_P(Cpu, CpuTest, testing::ValuesIn(CpuBackends()),
                         BackendTest::Name);

// Rows [0, rows) of a tensor [T, B, F].
Tensor FirstRows(const Tensor& tensor, int64_t rows) {
  const int64_t width = tensor.shape[2];
  Tensor result{{tensor.shape[0], rows, width}, {}};
  for (int64_t step = 0; step < tensor.shape[0]; ++step) {
    const float* first = &tensor.values[step * tensor.shape[1] * width];
    result.values.insert(result.values.end(), first, first + rows * width);
  }
  return result;
}

TEST_P(CpuTest, ARowsBitsDoNotDependOnItsBatch) {
  const Graph graph = Chain({23}, {{"standardize"},
                                   DenseLayer(149),
                                   ActivationLayer("elu"),
                                   GruLayer(67),
                                   DenseLayer(81),
                                   ActivationLayer("gelu"),
                                   LstmLayer(21),
                                   DenseLayer(10),
                                   {"sample_and_squash"},
                                   ActivationLayer("softmax")});
  Random random(1);
  const Tensor input = RandomInputs(graph, 3, 80, random)[0];
  const Tensor whole = RunOn(*backend_, graph, {input})[0];
  for (const int64_t rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 15, 63, 64, 65, 67}) {
    EXPECT_TRUE(
        SameBits(RunOn(*backend_, graph, {FirstRows(input, rows)})[0].values,
                 FirstRows(whole, rows).values))
        << rows << " rows";
  }
}

// Ties go to even, as PyTorch's `to(torch.bfloat16)` and `half()` have it.
float Rounded(float x, int bits, int least_exponent) {
  const int step = std::max(std::ilogb(x), least_exponent) - bits + 1;
  return std::ldexp(std::nearbyint(std::ldexp(x, -step)), step);
}

TEST_P(CpuTest, SixteenBitWeightsGiveTheBitsOfRoundedOnesInAnyBatch) {
  // Every matrix is large enough, and the widths reach each kind of tile.
  const Graph graph =
      Chain({131}, {DenseLayer(149), ActivationLayer("elu"), GruLayer(67),
                    LstmLayer(47), DenseLayer(197)});
  Random random(5);
  const Tensor input = RandomInputs(graph, 2, 15, random)[0];
  for (const auto& [precision, bits, least_exponent] :
       {std::tuple(Precision::kBf16, 8, -126), {Precision::kFp16, 11, -14}}) {
    const auto narrow =
        Must(backend_->Compile(Must(MakePlan(graph)), {precision}));
    EXPECT_LT(narrow->bytes(),
              Must(backend_->Compile(Must(MakePlan(graph)), {}))->bytes());
    std::vector<Node> nodes = graph.nodes();
    for (Node& node : nodes) {
      for (Parameter& parameter : node.parameters) {
        Tensor tensor = *parameter.tensor;
        if (tensor.shape.size() < 2) continue;
        for (float& x : tensor.values) x = Rounded(x, bits, least_exponent);
        parameter.tensor = std::make_shared<Tensor>(std::move(tensor));
      }
    }
    const Graph rounded = Must(graph.WithValues(nodes, graph.states()));
    for (const int64_t rows : {1, 2, 7, 15}) {
      const Tensor first = FirstRows(input, rows);
      EXPECT_TRUE(SameBits(Must(RunSequences(*narrow, {first}))[0].values,
                           RunOn(*backend_, rounded, {first})[0].values))
          << bits << " bits, " << rows << " rows";
    }
  }
}

TEST_P(CpuTest, EveryWidthOfDenseLayerMatchesTheReference) {
  Random random(2);
  for (int64_t width = 1; width <= 210; width += width < 35 ? 1 : 7) {
    const Graph graph =
        Chain({5}, {DenseLayer(width), ActivationLayer("tanh")});
    for (const int64_t rows : {1, 15}) {
      const std::vector<Tensor> inputs = RandomInputs(graph, 1, rows, random);
      EXPECT_TRUE(AllNear(RunOn(*backend_, graph, inputs)[0].values,
                          RunReference(graph, inputs)[0].values, 1e-6))
          << width << " wide, " << rows << " rows";
    }
  }
}

// Large enough for every kind of op to be cut into blocks and shared out.
TEST(CpuBackend, ThreadsChangeNoBitOfLargeWork) {
  const Graph graph =
      Described(R"("inputs": [{"shape": [30, 28, 16]}], "layers": [
      {"type": "convolution", "filters": 40, "kernel": 3, "padding": 1, "activation": "elu"},
      {"type": "convolution", "filters": 40, "kernel": 3, "groups": 40, "padding": 1},
      {"type": "pool", "kernel": 2, "method": "average"},
      {"type": "reshape", "shape": [210, 40]},
      {"type": "dense", "out": 300}, {"type": "layer_norm"},
      {"type": "multi_head_projection", "heads": 2, "head_dim": 20, "name": "q"},
      {"type": "attention", "inputs": ["q", "q", "q"], "causal": true},
      {"type": "merge"}, {"type": "reduce", "method": "mean", "axes": 0},
      {"type": "gru", "hidden": 9}])");
  Random random(3);
  const std::vector<Tensor> inputs = RandomInputs(graph, 1, 8, random);
  const auto alone = Must(NewCpuBackend());
  const auto shared = Must(NewCpuBackend({.threads = 3}));
  const Tensor served = RunOn(*shared, graph, inputs)[0];
  EXPECT_TRUE(SameBits(served.values, RunOn(*alone, graph, inputs)[0].values));

  const Trial trial = RandomTrial(graph, 1, 4, random);
  const NamedTensors results = RunTrial(*shared, graph, trial);
  EXPECT_TRUE(results == RunTrial(*alone, graph, trial));
  EXPECT_TRUE(AllNear(RunOn(*shared, graph, trial.inputs)[0].values,
                      results.at("output 0").values, 1e-5));
}

TEST_P(CpuTest, ProductsDeeperAndWiderThanABlockMatchTheReference) {
  const Graph graph = Chain({270}, {DenseLayer(261), ActivationLayer("tanh")});
  Random random(4);
  const Trial trial = RandomTrial(graph, 1, 263, random);
  ExpectAllNear(RunTrial(*backend_, graph, trial),
                RunTrial(*NewReferenceBackend(), graph, trial), 2e-5);
  EXPECT_TRUE(AllNear(RunOn(*backend_, graph, trial.inputs)[0].values,
                      RunReference(graph, trial.inputs)[0].values, 1e-5));
}

TEST(CpuBackend, RefusesWhatItLacks) {
  EXPECT_TRUE(IsInvalid(NewCpuBackend({.instruction_set = "MMX"}),
                        {"'MMX'", CpuInstructionSets()[0]}));
  const auto plan = Must(MakePlan(Chain({2}, {DenseLayer(2)})));
  EXPECT_TRUE(IsInvalid(
      Must(NewCpuBackend())->Compile(plan, {.precision = Precision::kTf32}),
      {"no tf32"}));
}

}  // namespace
}  // namespace reflexd
