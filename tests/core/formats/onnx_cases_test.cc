// ONNX models with recorded results: the corpus, our fixtures and ResNet-18.

#include <sys/resource.h>

#include <cstdlib>
#include <filesystem>
#include <set>

#include "absl/strings/str_join.h"
#include "core/base/file.h"
#include "core/cpu/cpu_backend.h"
#include "core/formats/checkpoint.h"
#include "core/formats/json.h"
#include "core/formats/native.h"
#include "core/plan/reference.h"
#include "core/plan/sequence.h"
#include "tests/core/formats/onnx_file.h"
#include "tests/core/formats/rltools_file.h"
#include "tests/support/corpus.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

void ExpectRecordedResults(Backend& backend, const Graph& graph,
                           const RecordedCase& c) {
  ASSERT_EQ(graph.inputs().size(), c.inputs.size());
  ASSERT_EQ(graph.outputs().size(), c.outputs.size());
  std::vector<Tensor> inputs;
  for (const Port& port : graph.inputs())
    inputs.push_back(c.inputs.at(port.name));
  const std::vector<Tensor> outputs = RunOn(backend, graph, inputs);
  for (size_t i = 0; i < outputs.size(); ++i) {
    const std::string& name = graph.outputs()[i].name;
    const Tensor& expected = c.outputs.at(name);
    EXPECT_EQ(outputs[i].shape, expected.shape) << name;
    EXPECT_TRUE(AllNear(outputs[i].values, expected.values, c.tolerance))
        << name;
  }
}

void ExpectFaithfulImport(const RecordedCase& c) {
  const Checkpoint checkpoint = Must(LoadCheckpoint(c.model_path));
  EXPECT_EQ(checkpoint.format, Format::kOnnx);
  ExpectRecordedResults(*NewReferenceBackend(), checkpoint.graph, c);
  ExpectRecordedResults(*Must(NewCpuBackend()), checkpoint.graph, c);
  const std::string native = WriteNative(checkpoint.graph);
  const Graph copy = Must(ParseCheckpoint(native)).graph;
  ExpectRecordedResults(*Must(NewCpuBackend()), copy, c);
  // Writing the weights of a trained policy as text would take seconds.
  if (copy.ParameterCount() > 50'000) return;
  EXPECT_TRUE(WriteNative(Must(ReadJson(WriteJson(copy))).graph) == native);
}

class OnnxCorpus : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(All, OnnxCorpus, testing::ValuesIn(OnnxCorpusCases()),
                         [](const auto& info) { return info.param; });

TEST_P(OnnxCorpus, MatchesOnnxRuntime) {
  SKIP_WITHOUT_CORPUS();
  ExpectFaithfulImport(ReadOnnxCase(GetParam()));
}

class OnnxFixture : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(All, OnnxFixture, testing::ValuesIn(OnnxFixtures()),
                         [](const auto& info) { return info.param; });

TEST_P(OnnxFixture, MatchesOnnxRuntime) {
  ExpectFaithfulImport(ReadOnnxCase(GetParam()));
}

// Whether it was imported. If so, and it is small, it also runs.
bool ImportAndRun(const std::string& file) {
  const absl::StatusOr<Checkpoint> checkpoint = ParseCheckpoint(file);
  if (!checkpoint.ok()) {
    EXPECT_TRUE(IsInvalid(checkpoint, {}));
    return false;
  }
  const Graph& graph = checkpoint->graph;
  for (const Value& value : graph.values()) {
    if (ElementCount(value.shape) > 10'000) return true;
  }
  Random random(1);
  const auto backend = Must(NewCpuBackend());
  const auto executable = Must(backend->Compile(Must(MakePlan(graph)), {}));
  // An index may be out of range, or a result infinite.
  RunSequences(*executable, RandomInputs(graph, 1, 1, random)).IgnoreError();
  return true;
}

TEST_P(OnnxFixture, SurvivesMutation) {
  const std::string file =
      Must(ReadFile(ReadOnnxCase(GetParam()).model_path, 1 << 20));
  const char* asked = std::getenv("REFLEXD_MUTATIONS");
  const int count = asked != nullptr ? std::atoi(asked) : 60;
  int imported = 0;
  for (int seed = 0; seed < count; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed, GetParam());
    imported += ImportAndRun(seed % 4 == 0 ? Mutate(file, random)
                                           : MutateOnnx(file, random));
  }
  // Mutants that all fail early, or all pass, would show nothing.
  EXPECT_GT(imported, 0);
  EXPECT_LT(imported, count);
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  EXPECT_LT(usage.ru_maxrss, 2 << 20) << "KiB";
}

TEST(OnnxCases, NoneOfTheCorpusIsLeftOut) {
  SKIP_WITHOUT_CORPUS();
  std::vector<std::string> folders;
  for (const auto& entry :
       std::filesystem::directory_iterator(CorpusPath("onnx"))) {
    if (entry.is_directory()) folders.push_back(entry.path().filename());
  }
  EXPECT_THAT(OnnxCorpusCases(), testing::UnorderedElementsAreArray(folders));
}

// The layers that compute, with an activation as its function.
std::string LayersOf(const std::string& name) {
  const Graph graph = Must(LoadCheckpoint(ReadOnnxCase(name).model_path)).graph;
  std::vector<std::string> layers;
  for (const Node& node : graph.nodes()) {
    const std::string type(node.layer->type());
    if (type == "reshape" || type == "constant") continue;
    layers.push_back(
        type == "activation"
            ? std::get<std::string>(node.layer->options().at("function"))
        : type == "combination" ? "dense"
                                : type);
  }
  return absl::StrJoin(layers, " ");
}

TEST(OnnxCases, SpelledOutLayersOfTheCorpusAreWholeAgain) {
  SKIP_WITHOUT_CORPUS();
  const std::pair<const char*, const char*> cases[] = {
      {"godot_sb3_sac", "dense relu dense relu dense tanh"},
      {"holosoma_g1_fastsac",
       "standardize dense layer_norm silu dense layer_norm silu dense "
       "layer_norm silu dense tanh arithmetic add"},
      {"limx_tron1_unbatched", "dense elu dense elu dense elu dense"},
      {"made_gru_2layer", "slice slice gru gru concat dense elu dense"},
      {"made_grucell_dynamo",
       "dense layer_norm mish gru concat dense silu dense tanh"},
      {"made_isaaclab_lstm", "standardize lstm dense elu dense"},
      {"made_transformer_torchscript",
       "dense add dense slice slice slice transpose transpose transpose "
       "attention transpose dense add layer_norm dense gelu dense add "
       "layer_norm reduce dense"},
      {"mlagents_car_conv",
       "transpose convolution leaky_relu convolution leaky_relu dense "
       "leaky_relu standardize bound concat dense silu dense silu dense silu "
       "dense bound arithmetic"},
      {"playground_go1_tf2onnx",
       "standardize dense silu dense silu dense silu dense tanh"}};
  for (const auto& [name, layers] : cases) EXPECT_EQ(LayersOf(name), layers);
}

TEST(OnnxCases, SpelledOutLayersOfTheFixturesAreWholeAgain) {
  EXPECT_THAT(LayersOf("lstm_cell_dynamo"),
              testing::EndsWith("lstm gelu_tanh dense"));
  EXPECT_THAT(LayersOf("rl_games_lstm"),
              testing::HasSubstr("standardize bound dense elu lstm lstm"));
  EXPECT_EQ(
      LayersOf("history_encoder"),
      "slice concat convolution selu convolution pool transpose concat dense");
}

TEST(OnnxCases, ResNet18MatchesPyTorch) {
  const char* folder = std::getenv("REFLEXD_RESNET18");
  if (folder == nullptr) {
    GTEST_SKIP() << "set REFLEXD_RESNET18 to the folder that "
                    "tests/data/onnx/resnet18.py wrote";
  }
  const std::string path = folder;
  const RecordedCase c = ReadCase(path + "/case.json", path + "/model.onnx");
  ASSERT_LE(c.tolerance, 1e-3);
  ExpectRecordedResults(*Must(NewCpuBackend()),
                        Must(LoadCheckpoint(c.model_path)).graph, c);
}

}  // namespace
}  // namespace reflexd
