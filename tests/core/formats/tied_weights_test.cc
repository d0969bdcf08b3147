// Tied weights on their way through files, and the loops that apply them.

#include <set>

#include "absl/strings/str_cat.h"
#include "core/base/file.h"
#include "core/cpu/cpu_backend.h"
#include "core/exports/export.h"
#include "core/formats/checkpoint.h"
#include "core/formats/digest.h"
#include "core/formats/json.h"
#include "core/formats/native.h"
#include "core/graph/draft.h"
#include "core/plan/sequence.h"
#include "tests/core/formats/onnx_file.h"
#include "tests/support/corpus.h"
#include "tests/support/graphs.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

using testing::HasSubstr;

// Two dense layers a and b.
absl::StatusOr<Checkpoint> TwoLayers(
    const std::string& parameters_of_b,
    const std::string& kind = R"("type": "dense", "out": 2)") {
  return ReadJson(absl::StrFormat(
      R"({"inputs": [{"shape": [2]}], "layers": [
          {"name": "a", "type": "dense", "out": 2,
           "parameters": {"weights": [[1, 2], [3, 4]], "bias": [1, -1]}},
          {"name": "b", %s, "parameters": {%s}}]})",
      kind, parameters_of_b));
}

constexpr char kTie[] = R"("weights": {"same_as": "a"}, "bias": [0, 1])";

size_t CountOf(const Graph& graph, const std::string& type) {
  return std::ranges::count_if(graph.nodes(), [&](const Node& node) {
    return node.layer->type() == type;
  });
}

// The distinct tensors that are the parameter number `index` of such layers.
size_t TensorsOf(const Graph& graph, int index,
                 const std::string& type = "combination") {
  std::set<const Tensor*> tensors;
  for (const Node& node : graph.nodes()) {
    if (node.layer->type() == type)
      tensors.insert(node.parameters[index].tensor.get());
  }
  return tensors.size();
}

TEST(TiedWeights, OnlyAFileWithTiesHasVersion2) {
  const Graph tied = Must(TwoLayers(kTie)).graph;
  const Graph equal =
      Must(TwoLayers(R"("weights": [[1, 2], [3, 4]], "bias": [0, 1])")).graph;
  EXPECT_EQ(tied.ParameterCount(), 8);
  EXPECT_EQ(equal.ParameterCount(), 12);
  EXPECT_THAT(WriteNative(tied), HasSubstr(R"(format_version\":2)"));
  EXPECT_THAT(WriteNative(equal), HasSubstr(R"(format_version\":1)"));
  EXPECT_NE(WeightsDigest(tied), WeightsDigest(equal));
  for (const Graph& graph : {tied, equal}) {
    const std::string digest = WeightsDigest(graph);
    EXPECT_EQ(WeightsDigest(Must(ReadNative(WriteNative(graph))).graph),
              digest);
    EXPECT_EQ(WeightsDigest(Must(ReadJson(WriteJson(graph))).graph), digest);
    EXPECT_EQ(WeightsDigest(Must(GraphDraft::Of(graph).Build())), digest);
  }
}

// Later releases must open this file. tests/data/write_native.py wrote it.
TEST(TiedWeights, TheFixtureOfVersion2Opens) {
  const Graph graph =
      Must(LoadCheckpoint(SourcePath("tests/data/native_v2.safetensors")))
          .graph;
  EXPECT_EQ(WeightsDigest(graph), WeightsDigest(Must(TwoLayers(kTie)).graph));
  EXPECT_EQ(WeightsDigest(graph),
            "744ab56462bbdccd141f2a88a60509e234016a070272138966e2bb0c1035b245");
  EXPECT_THAT(RunReference(graph, {{{1, 1, 2}, {1, 1}}})[0].values,
              testing::ElementsAre(16, 37));
}

TEST(TiedWeights, AWrongTieIsRefused) {
  EXPECT_TRUE(IsInvalid(TwoLayers(R"("weights": {"same_as": "b"})"),
                        {"no earlier layer", "'b'"}));
  EXPECT_TRUE(
      IsInvalid(TwoLayers(R"("bias": {"same_as": "a", "parameter": "c"})"),
                {"no parameter 'c'"}));
  EXPECT_TRUE(IsInvalid(
      TwoLayers(
          R"("weights": {"same_as": "a", "parameter": "bias"}, "bias": 0)"),
      {"shape [2]", "[2, 2]"}));
  EXPECT_TRUE(
      IsInvalid(TwoLayers(R"("mean": {"same_as": "a", "parameter": "bias"})",
                          R"("type": "standardize")"),
                {"cannot be tied"}));
  EXPECT_TRUE(
      IsInvalid(TwoLayers(R"("lower": {"same_as": "a", "parameter": "bias"})",
                          R"("type": "bound")"),
                {"only one of the two is trained"}));
}

TEST(TiedWeights, AnRltoolsExportSaysThatItUntiesThem) {
  const Exported exported =
      Must(Export(Must(TwoLayers(kTie)).graph, std::nullopt,
                  {.format = ExportFormat::kRltools}));
  EXPECT_THAT(exported.notices, testing::Contains(HasSubstr("cannot tie")));
}

TEST(TiedWeights, TheCorpusModelHoldsItsConvolutionOnce) {
  SKIP_WITHOUT_CORPUS();
  const RecordedCase c = ReadCase(CorpusPath("faults/shared_weights.json"),
                                  CorpusPath("faults/shared_weights.onnx"));
  const Graph imported = Must(LoadCheckpoint(c.model_path)).graph;
  EXPECT_EQ(CountOf(imported, "convolution"), 100);
  const Graph stored = Must(ParseCheckpoint(WriteNative(imported))).graph;
  for (const Graph& graph : {imported, stored}) {
    EXPECT_LT(graph.ParameterCount(), 1296 + 8);
    EXPECT_TRUE(AllNear(
        RunOn(*Must(NewCpuBackend()), graph, {c.inputs.at("x")})[0].values,
        c.outputs.begin()->second.values, c.tolerance));
  }
}

TEST(TiedWeights, ASamplerHoldsItsNetworkOnceAndSoDoesItsExport) {
  const RecordedCase c = ReadOnnxCase("diffusion_loop");
  const Graph graph = Must(LoadCheckpoint(c.model_path)).graph;
  const int64_t file_size = std::ssize(Must(ReadFile(c.model_path, 1 << 20)));
  EXPECT_LT(graph.ParameterCount() * int64_t{sizeof(float)}, file_size);
  const Graph again =
      Must(ParseCheckpoint(Must(Export(graph, std::nullopt, {})).bytes)).graph;
  EXPECT_EQ(CountOf(again, "convolution"), 3 * CountOf(graph, "convolution"));
  EXPECT_LT(again.ParameterCount(), graph.ParameterCount() * 3 / 2);
}

constexpr char kMatrix[] = "{1, 0.5, 0, -0.5, 0.25, 1, 0, 2, -1}";

Graph Imported(const std::string& nodes) {
  return Must(ParseCheckpoint(OnnxFile(absl::StrFormat(
                  R"((float[N,3] x) => (float[N,3] y)
                     <float[3,3] w = %s, float[3,3] same = %s,
                      float[3] zeros = {0, 0, 0}, int64 steps = {4}> { %s })",
                  kMatrix, kMatrix, nodes))))
      .graph;
}

std::string LoopOf(const std::string& body) {
  return absl::StrFormat(
      R"(y = Loop(steps, , x) <body = step (int64 i, bool go, float[N,3] a)
             => (bool on, float[N,3] b) { on = Identity(go) %s }>)",
      body);
}

TEST(TiedWeights, EqualValuesAreNotTied) {
  const std::string first = "h = Gemm(x, w, zeros) a = Tanh(h) ";
  const Graph tied = Imported(first + "y = Gemm(a, w, zeros)");
  EXPECT_EQ(TensorsOf(tied, 0), 1);
  EXPECT_EQ(TensorsOf(tied, 1), 1);
  for (const char* second :
       {"y = Gemm(a, same, zeros)", "v = Identity(w) y = Gemm(a, v, zeros)"}) {
    const Graph graph = Imported(first + second);
    EXPECT_EQ(TensorsOf(graph, 0), 2) << second;
    EXPECT_EQ(TensorsOf(graph, 1), 2) << second;
  }
}

TEST(TiedWeights, AScaleThatChangesWithTheStepStaysOutOfTheWeights) {
  const Graph graph = Imported(LoopOf(absl::StrCat(
      "own = Constant <value = float[3,3] ", kMatrix, "> ()",
      "t = Cast <to = 1> (i) h = MatMul(a, own) s = Mul(h, t) b = Add(a, s)")));
  EXPECT_EQ(TensorsOf(graph, 0), 1);
  std::vector<float> x = {1, 0, 0};
  for (const float t : {1.0F, 2.0F, 3.0F}) {
    x = {x[0] + t * (x[0] - x[1] / 2),
         x[1] + t * (x[0] / 2 + x[1] / 4 + 2 * x[2]), x[2] + t * (x[1] - x[2])};
  }
  EXPECT_TRUE(AllNear(RunReference(graph, {{{1, 1, 3}, {1, 0, 0}}})[0].values,
                      x, 1e-5));
}

TEST(Loops, WhatDoesNotChangeIsComputedOnceAndNoiseIsFresh) {
  const Graph graph = Imported(
      LoopOf("seen = MatMul(x, same) c = Tanh(seen) n = RandomNormalLike(a) "
             "h = MatMul(a, w) m = Mul(h, c) b = Add(m, n)"));
  EXPECT_EQ(CountOf(graph, "combination"), 1 + 4);
  EXPECT_EQ(CountOf(graph, "noise"), 4);
  const auto backend = Must(NewCpuBackend());
  const auto executable = Must(backend->Compile(Must(MakePlan(graph)), {}));
  const auto run = [&](uint64_t key) {
    return Must(RunSequences(*executable, {Tensor{{1, 1, 3}, {1, 2, 3}}}, key));
  };
  EXPECT_EQ(run(1), run(1));
  EXPECT_NE(run(1), run(2));
}

TEST(Loops, TheCpuReadsLargeWeightsOverAShortSequenceInPlace) {
  Random random(1);
  for (const std::string& instructions : CpuInstructionSets()) {
    const auto backend = Must(NewCpuBackend({.instruction_set = instructions}));
    for (const int dilation : {1, 2}) {
      const Graph graph =
          Must(ReadJson(absl::StrFormat(
                   R"({"seed": 1, "inputs": [{"shape": [7, 176]}], "layers": [
              {"name": "a", "type": "convolution", "filters": 176,
               "kernel": [3], "dilation": [%d], "padding": [%d, %d]},
              {"type": "add", "inputs": ["a", "input"], "activation": "mish"},
              {"type": "convolution", "filters": 131, "kernel": [3],
               "stride": [2], "activation": "relu"}]})",
                   dilation, dilation, dilation)))
              .graph;
      std::vector<Tensor> inputs = RandomInputs(graph, 1, 5, random);
      const auto executable = Must(backend->Compile(Must(MakePlan(graph)), {}));
      EXPECT_LT(executable->bytes(), graph.ParameterCount());
      const Tensor all = Must(RunSequences(*executable, inputs))[0];
      EXPECT_TRUE(
          AllNear(all.values, RunReference(graph, inputs)[0].values, 1e-5));
      inputs[0].shape[1] = 1;
      inputs[0].values.resize(ElementCount(inputs[0].shape));
      const Tensor first = Must(RunSequences(*executable, inputs))[0];
      EXPECT_TRUE(SameBits(
          first.values, absl::MakeSpan(all.values).first(first.values.size())));
    }
  }
}

}  // namespace
}  // namespace reflexd
