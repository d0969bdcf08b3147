// What the layers refuse, how they start, and that files keep them.

#include <cmath>
#include <numeric>

#include "core/formats/json.h"
#include "core/formats/native.h"
#include "core/plan/plan.h"
#include "tests/core/backends/layer_cases.h"
#include "tests/support/graphs.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

absl::StatusOr<Checkpoint> OneLayer(const std::string& shape,
                                    const std::string& layer,
                                    const char* init = "uniform") {
  return ReadJson(absl::StrFormat(
      R"({"init": "%s", "inputs": [{"shape": %s}], "layers": [{"name": "it", %s}]})",
      init, shape, layer));
}

TEST(Layers, EachComesBackFromJsonAndFromANativeFile) {
  Random random(1);
  for (const LayerCase& c : LayerCases()) {
    SCOPED_TRACE(c.name);
    const std::string json = WriteJson({c.graph});
    const auto inputs = RandomInputs(c.graph, 2, 1, random);
    for (const Checkpoint& read :
         {Must(ReadJson(json)), Must(ReadNative(WriteNative({c.graph})))}) {
      EXPECT_EQ(WriteJson({read.graph}), json);
      EXPECT_EQ(RunReference(read.graph, inputs),
                RunReference(c.graph, inputs));
    }
  }
}

TEST(Layers, ParametersStartInTheRangesOfPyTorchOrGlorot) {
  const struct {
    const char* shape;
    const char* layer;
    const char* init;
    double deviation;
  } cases[] = {
      {"[5, 5, 8]", R"("type": "convolution", "filters": 90, "kernel": 3)",
       "uniform", 1 / std::sqrt(3 * 72)},
      {"[5, 5, 8]", R"("type": "convolution", "filters": 90, "kernel": 3)",
       "glorot", std::sqrt(2.0 / (72 + 810))},
      {"[2, 80]", R"("type": "multi_head_projection", "heads": 4)", "uniform",
       std::sqrt(2.0 / 320)},
      {"[1]", R"("type": "embedding_lookup", "vocabulary": 200, "dim": 32)",
       "uniform", 1},
  };
  for (const auto& c : cases) {
    const Graph graph = Must(OneLayer(c.shape, c.layer, c.init)).graph;
    const auto w = graph.nodes()[0].parameter(0);
    const double squares =
        std::inner_product(w.begin(), w.end(), w.begin(), 0.0);
    EXPECT_NEAR(
        std::sqrt(squares / static_cast<double>(w.size())) / c.deviation, 1,
        0.04)
        << c.layer;
  }
  const Graph padded =
      Must(
          OneLayer(
              "[1]",
              R"("type": "embedding_lookup", "vocabulary": 3, "dim": 4, "padding_id": 1)"))
          .graph;
  EXPECT_THAT(padded.nodes()[0].parameter(0).subspan(4, 4), testing::Each(0));
}

TEST(Layers, RefuseWhatTheyCannotDoAndSayWhy) {
  // clang-format off
  const char* const cases[][3] = {
      {"[4]", R"("type": "dropout", "rate": 1)", "below 1"},
      {"[4]", R"("type": "convolution", "filters": 2, "kernel": 1)", "[4]"},
      {"[4, 4, 3]", R"("type": "convolution", "filters": 2, "kernel": 5)", "5"},
      {"[4, 4, 3]", R"("type": "convolution", "filters": 2, "kernel": 1, "groups": 2)", "divide"},
      {"[4, 4, 3]", R"("type": "convolution", "filters": 2, "kernel": 1, "stride": 0)", "stride"},
      {"[4, 4, 3]", R"("type": "convolution", "filters": 2, "kernel": 1, "padding": 9e15)", "padding"},
      {"[4, 4, 3]", R"("type": "pool", "kernel": 2, "padding": 2)", "nothing but padding"},
      {"[1, 1, 3]", R"("type": "pool", "kernel": 2, "dilation": 2, "padding": 1)", "nothing but padding"},
      {"[4, 4, 3]", R"("type": "pool", "kernel": 2, "method": "average", "indices": true)", "indices"},
      {"[4, 4, 3]", R"("type": "adaptive_pool", "output_size": 60000)", "limit"},
      {"[2, 3]", R"("type": "reshape", "shape": [4, -1])", "[2, 3]"},
      {"[2, 3]", R"("type": "transpose", "axes": [0, 0])", "axes"},
      {"[2, 3]", R"("type": "slice", "start": 2, "count": 2)", "3"},
      {"[2, 3]", R"("type": "slice", "count": 2, "step": 9e15)", "step"},
      {"[2, 3]", R"("type": "reduce", "method": "sum", "axes": 2)", "no axis 2"},
      {"[2, 3]", R"("type": "expand", "shape": [3, 3])", "[3, 3]"},
      {"[2, 3]", R"("type": "pad", "before": [9e15, 9e15], "after": [9e15, 9e15])", "limit"},
      {"[2, 3]", R"("type": "multi_head_projection", "heads": 2)", "head_dim"},
      {"[2, 3]", R"("type": "matmul", "inputs": ["input", "input"])", "[2, 3]"},
      {"[1, 60000, 1]", R"("type": "attention", "inputs": ["input", "input", "input"])", "scores"},
      {"[3]", R"("type": "embedding_lookup", "vocabulary": 2, "dim": 3, "positional": "halves")", "even"},
      {"[3]", R"("type": "scale", "method": "median")", "mean_std"},
      {"[3]", R"("type": "scale", "low": 1)", "above 'low'"},
      {"[3]", R"("type": "batch_norm", "parameters": {"running_var": -1})", "running_var"},
      {"[3]", R"("type": "history", "length": 0)", "below 1"},
      {"[3]", R"("type": "history", "length": 1000000)", "limit"},
  };
  // clang-format on
  for (const auto& [shape, layer, word] : cases) {
    EXPECT_TRUE(IsInvalid(OneLayer(shape, layer), {"'it'", word})) << layer;
  }
}

}  // namespace
}  // namespace reflexd
