// ONNX files that draw random numbers. tests/data/onnx/samplers.py wrote those
// that are read by name.

#include <cmath>

#include "absl/strings/str_cat.h"
#include "core/base/file.h"
#include "core/formats/checkpoint.h"
#include "core/formats/json_value.h"
#include "core/formats/native.h"
#include "core/layers/noise.h"
#include "core/layers/sample.h"
#include "tests/core/formats/onnx_file.h"
#include "tests/support/corpus.h"
#include "tests/support/graphs.h"
#include "tests/support/samples.h"

namespace reflexd {
namespace {

using testing::ElementsAre;

const std::vector<float> kMeans = {0.5, -1, -0.25};
// Of the chances 0.2, 0.7 and 0.1.
const std::vector<float> kLogits = {std::log(2.0F), std::log(7.0F), 0};

// The distribution of each Sample layer, and "noise" or "always" for each
// Noise.
std::vector<std::string> DrawsOf(const Graph& graph) {
  std::vector<std::string> draws;
  for (const Node& node : graph.nodes()) {
    if (node.layer->type() == Sample::kType) {
      draws.push_back(
          std::get<std::string>(node.layer->options().at("distribution")));
    } else if (node.layer->type() == Noise::kType) {
      draws.emplace_back(
          static_cast<const Noise&>(*node.layer).always() ? "always" : "noise");
    }
  }
  return draws;
}

Samples Explored(const Graph& graph, const std::vector<float>& input) {
  return SamplesOf(graph, input, Acting::kExploring);
}

Graph ReadSampler(const std::string& name) {
  const std::string path =
      SourcePath("tests/data/onnx/samplers/" + name + ".onnx");
  return Must(Within(name, ParseCheckpoint(Must(ReadFile(path, 1 << 20)))))
      .graph;
}

// By each of PyTorch's exporters.
class OnnxSampler : public testing::TestWithParam<const char*> {
 protected:
  static Graph Read(const std::string& name) {
    return ReadSampler(name + GetParam());
  }
};
INSTANTIATE_TEST_SUITE_P(PyTorch, OnnxSampler, testing::Values("", "_dynamo"));

TEST_P(OnnxSampler, ANormalBecomesAGaussianLayer) {
  for (const char* name : {"normal", "log_prob"}) {
    const Graph graph = Read(name);
    EXPECT_THAT(DrawsOf(graph), ElementsAre("gaussian"));
    EXPECT_TRUE(SameBits({PlainResultOf(graph, kMeans).data(), 3}, kMeans));
    const Samples samples = Explored(graph, kMeans);
    EXPECT_TRUE(HasMoments(samples[0], 0.5, 0.1));
    EXPECT_TRUE(HasMoments(samples[1], -1, 0.5));
    EXPECT_TRUE(HasMoments(samples[2], -0.25, 20));
  }
}

TEST_P(OnnxSampler, ALogProbabilityIsThatOfTheActionBesideIt) {
  const Samples samples = Explored(Read("log_prob"), kMeans);
  const double stddevs[] = {0.1, 0.5, 20};
  for (int row = 0; row < 5; ++row) {
    double expected = -1.5 * std::log(2 * M_PI);
    for (int i = 0; i < 3; ++i)
      expected -= std::pow((samples[i][row] - kMeans[i]) / stddevs[i], 2) / 2 +
                  std::log(stddevs[i]);
    EXPECT_NEAR(samples[3][row], expected, 1e-4);
  }
}

TEST_P(OnnxSampler, ATanhOfItBecomesASquashedGaussian) {
  const Graph graph = Read("squashed");
  EXPECT_THAT(DrawsOf(graph), ElementsAre("squashed_gaussian"));
  EXPECT_NEAR(PlainResultOf(graph, kMeans)[1], 2 * std::tanh(-1), 1e-6);
  std::vector<float> halves = Explored(graph, kMeans)[1];
  for (float& value : halves) value /= 2;
  EXPECT_TRUE(HasMoments(Unsquashed(halves), -1, std::exp(-1)));
}

TEST_P(OnnxSampler, EachSpellingOfAChoiceBecomesACategoricalOnTheLogits) {
  for (const Graph& graph : {Read("logits"), Read("probs"), Read("gumbel_max"),
                             ReadSampler("race_dynamo")}) {
    EXPECT_THAT(DrawsOf(graph), ElementsAre("categorical"));
    for (const Node& node : graph.nodes())
      EXPECT_NE(node.layer->type(), "activation");
    EXPECT_THAT(PlainResultOf(graph, kLogits), ElementsAre(1));
    EXPECT_TRUE(HasFrequencies(Explored(graph, kLogits)[0], {0.2, 0.7, 0.1}));
  }
}

TEST_P(OnnxSampler, BranchesBecomeOneLayer) {
  const Graph graph = Read("branches");
  EXPECT_THAT(DrawsOf(graph), ElementsAre("categorical"));
  const Samples samples = Explored(graph, kLogits);
  EXPECT_TRUE(HasFrequencies(samples[0], {0.2, 0.7, 0.1}));
  EXPECT_TRUE(HasFrequencies(samples[1], {2.0 / 9, 7.0 / 9}));
  EXPECT_TRUE(AreUncorrelated(samples[0], samples[1]));
}

TEST_P(OnnxSampler, CoinsFallOnTheirLikelierSideUnlessItExplores) {
  const Graph coins = Read("bernoulli");
  EXPECT_THAT(PlainResultOf(coins, kMeans), ElementsAre(1, 0, 0));
  EXPECT_TRUE(HasFrequencies(Explored(coins, kLogits)[1], {1.0 / 8, 7.0 / 8}));
  const Graph greedy = Read("epsilon_greedy");
  EXPECT_THAT(PlainResultOf(greedy, kLogits), ElementsAre(1));
  EXPECT_TRUE(HasFrequencies(Explored(greedy, kLogits)[0], {0.1, 0.8, 0.1}));
}

TEST_P(OnnxSampler, AFlowFromNoiseAlwaysDraws) {
  const Graph graph = Must(ReadNative(WriteNative({Read("flow")}))).graph;
  EXPECT_THAT(DrawsOf(graph), ElementsAre("always"));
  const Samples samples = SamplesOf(graph, kMeans, Acting::kPlain);
  EXPECT_TRUE(HasMoments(samples[1], -0.75, 0.25));
  EXPECT_EQ(samples, Explored(graph, kMeans));
}

TEST(OnnxSampling, AHardGumbelSoftmaxIsAOneHotChoice) {
  const Graph graph = ReadSampler("gumbel_softmax_dynamo");
  EXPECT_THAT(DrawsOf(graph), ElementsAre("categorical"));
  EXPECT_THAT(PlainResultOf(graph, kLogits), ElementsAre(0, 1, 0));
  EXPECT_TRUE(HasFrequencies(Explored(graph, kLogits)[0], {0.8, 0.2}));
}

absl::StatusOr<Checkpoint> WithNodes(const std::string& nodes,
                                     const std::string& outputs = "float y") {
  return ParseCheckpoint(OnnxFile(
      absl::StrCat("(float[N,3] x) => (", outputs,
                   ") <float[3,3] w = {1, 0, 0, 1, 1, 0, 0, 0, 1}, float half "
                   "= {0.5}, float low = {-0.5}, int64 one = {1}, "
                   "int64 four = {4}, int64[1] last = {1}, bool yes = {1}> {",
                   nodes, "}")));
}

TEST(OnnxSampling, OtherPerturbationsAreOffInAPlainStep) {
  const std::tuple<const char*, double> cases[] = {
      {"z = RandomUniformLike<low = -3.0, high = 3.0>(x) y = Add(x, z)",
       std::sqrt(3)},
      {"z = RandomNormalLike<scale = 2.0>(x) y = Sub(x, z)", 2},
      {"z = RandomNormal<shape = [1]>() y = Add(x, z)", 1},
      {"z = RandomNormalLike(x) m = MatMul(z, w) y = Add(x, m)", std::sqrt(2)},
      {"z = RandomNormalLike<scale = 1e6>(x) c = Clip(z, low, half) y = Add(x, "
       "c)",
       0.5},
      {"z = RandomNormalLike<mean = 1.0, scale = 0.2>(x) y = Mul(x, z)", 0.1},
      {"z = RandomNormalLike(x) s = Mul(z, x) y = Add(x, s)", 0.5}};
  for (const auto& [nodes, stddev] : cases) {
    SCOPED_TRACE(nodes);
    const Checkpoint file = Must(WithNodes(nodes));
    EXPECT_THAT(DrawsOf(file.graph), ElementsAre("noise"));
    EXPECT_THAT(
        file.notices,
        ElementsAre(testing::HasSubstr("A plain session gets the mean")));
    EXPECT_EQ(PlainResultOf(file.graph, kMeans), kMeans);
    EXPECT_TRUE(HasMoments(Explored(file.graph, kMeans)[0], 0.5, stddev));
  }
}

TEST(OnnxSampling, NoiseWhoseMedianCouldMisleadIsAlwaysDrawn) {
  for (const char* nodes :
       {"y = RandomUniformLike(x)",
        "z = RandomNormalLike(x) s = Mul(z, z) y = Add(x, s)",
        "z = RandomNormalLike(x) a = Add(x, z) y = Abs(a)",
        "z = RandomNormalLike(x) a = Add(x, z) y = MatMul(a, w)",
        "z = RandomNormalLike(x) a = MatMul(z, w) t = Tanh(a) y = Add(x, t)",
        // A search of the cumulative chances.
        "u = RandomUniform<shape = [1, 1]>() p = Softmax(x) c = CumSum(p, one) "
        "b = Less(c, u) f = Cast<to = 1>(b) y = ReduceSum(f, last)",
        // Box and Muller's method.
        "u = RandomUniformLike(x) v = RandomUniformLike<high = 6.2832>(x) l = "
        "Log(u) n = Neg(l) r = Sqrt(n) c = Cos(v) z = Mul(r, c) y = Add(x, z)",
        // Epsilon is too large for the greedy choice to be the likelier one.
        "u = RandomUniform<shape = [1], high = 0.6>() b = Less(u, half) z = "
        "RandomNormalLike(x) y = Where(b, z, x)"}) {
    SCOPED_TRACE(nodes);
    const Checkpoint file = Must(WithNodes(nodes));
    EXPECT_THAT(DrawsOf(file.graph), testing::AllOf(testing::Contains("always"),
                                                    testing::Each("always")));
    EXPECT_THAT(file.notices,
                testing::Contains(testing::HasSubstr("Every step draws")));
  }
}

TEST(OnnxSampling, NoiseThatTwoOutputsShowIsOneDraw) {
  const Graph graph =
      Must(WithNodes("z = RandomNormalLike(x) y = Add(x, z) logp = Mul(z, z)",
                     "float y, float logp"))
          .graph;
  EXPECT_THAT(PlainResultOf(graph, kMeans),
              ElementsAre(0.5, -1, -0.25, 0, 0, 0));
  const Samples samples = Explored(graph, kMeans);
  EXPECT_NEAR(samples[3][0], std::pow(samples[0][0] - 0.5, 2), 1e-5);
}

TEST(OnnxSampling, EachTurnOfALoopDrawsAfresh) {
  const Graph graph =
      Must(
          WithNodes(
              R"(y = Loop(four, yes, x) <body = turn (int64 i, bool on, float v) => (bool go, float next) {
      go = Identity(on)  z = RandomNormalLike<seed = 1.0>(v)  next = Add(v, z) }>)"))
          .graph;
  EXPECT_TRUE(HasMoments(SamplesOf(graph, kMeans, Acting::kPlain)[0], 0.5, 2));
}

TEST(OnnxSampling, SeveralSamplesOfOneMultinomialAreIndependent) {
  const Samples samples = Explored(
      Must(WithNodes("y = Multinomial<sample_size = 2>(x)", "int32 y")).graph,
      kLogits);
  EXPECT_TRUE(HasFrequencies(samples[1], {0.2, 0.7, 0.1}));
  EXPECT_TRUE(AreUncorrelated(samples[0], samples[1]));
}

TEST(OnnxSampling, RefusesWhatItCannotDraw) {
  EXPECT_TRUE(IsInvalid(WithNodes("d = Dropout(x, , yes) y = Neg(d)"),
                        {"node 'd'", "training mode", "eval()"}));
  EXPECT_TRUE(IsInvalid(WithNodes("y = RandomNormal<shape = [3], dtype = 7>()"),
                        {"only draw floats"}));
  EXPECT_TRUE(IsInvalid(WithNodes("y = Multinomial<sample_size = -1>(x)"),
                        {"sample_size"}));
  EXPECT_TRUE(IsInvalid(
      WithNodes("y = Multinomial<sample_size = 99999999999>(x)"), {"limit"}));
}

// Checks the plain results, and returns the graph and its first input.
std::pair<Graph, std::vector<float>> CheckedFault(const std::string& name) {
  const std::string path = CorpusPath("faults/" + name);
  const RecordedCase c = ReadCase(path + ".json", path + ".onnx");
  const Graph graph =
      Must(ParseCheckpoint(Must(ReadFile(c.model_path, 1 << 20)))).graph;
  const Tensor& input = c.inputs.begin()->second;
  const std::vector<Tensor> outputs = RunReference(graph, {input});
  EXPECT_EQ(outputs.size(), c.outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Tensor& expected = c.outputs.at(graph.outputs()[i].name);
    EXPECT_EQ(outputs[i].shape, expected.shape);
    EXPECT_TRUE(AllNear(outputs[i].values, expected.values, c.tolerance));
  }
  return {graph, {input.values.begin(), input.values.begin() + input.shape[2]}};
}

TEST(OnnxSampling, TheCorpusFilesGiveTheirPlainResultsAndTheirSamples) {
  SKIP_WITHOUT_CORPUS();
  const auto [discrete, observation] = CheckedFault("random_only");
  const Json record = Must(ParseJsonText(
      Must(ReadFile(CorpusPath("faults/random_only.json"), 1 << 20))));
  const auto& chances = *record.Find("probabilities")
                             ->Find("discrete_actions")
                             ->Find("data")
                             ->As<Json::Numbers>();
  EXPECT_THAT(DrawsOf(discrete), ElementsAre("categorical"));
  EXPECT_TRUE(HasFrequencies(Explored(discrete, observation)[0],
                             {chances.begin(), chances.begin() + 4}));

  const auto [gaussian, input] = CheckedFault("sampled_beside_mean");
  EXPECT_THAT(DrawsOf(gaussian), ElementsAre("gaussian"));
  const Samples samples = Explored(gaussian, input);
  const float mean = PlainResultOf(gaussian, input)[2];
  EXPECT_TRUE(HasMoments(samples[0], mean, 0.1));
  EXPECT_THAT(samples[2], testing::Each(mean));
}

}  // namespace
}  // namespace reflexd
