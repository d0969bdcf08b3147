#include <cmath>

#include "core/base/file.h"
#include "core/cpu/cpu_backend.h"
#include "core/formats/digest.h"
#include "core/formats/json.h"
#include "core/formats/native.h"
#include "core/layers/gru.h"
#include "core/layers/standardize.h"
#include "tests/core/formats/rltools_file.h"
#include "tests/support/corpus.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr char kWeights[] = "/actor/layers/1/weights/parameters";

Graph Policy(bool fast_tanh = false) {
  return Chain({3}, {{"standardize"},
                     DenseLayer(5),
                     ActivationLayer("relu"),
                     GruLayer(4, fast_tanh),
                     DenseLayer(4),
                     {"sample_and_squash"}});
}

// Checks that both containers give exactly `expected`. Returns the tar's.
Checkpoint ExpectImports(const RltoolsFile& file, const Graph& expected,
                         const ImportOptions& tar_options = {}) {
  const Checkpoint hdf5 = Must(ParseCheckpoint(file.Hdf5()));
  Checkpoint tar = Must(ParseCheckpoint(file.Tar(), tar_options));
  EXPECT_EQ(hdf5.format, Format::kRltoolsHdf5);
  EXPECT_EQ(tar.format, Format::kRltoolsTar);
  EXPECT_EQ(WeightsDigest(hdf5.graph), WeightsDigest(expected));
  EXPECT_EQ(WeightsDigest(tar.graph), WeightsDigest(expected));
  // The first layer may be a Standardize, which the digest leaves out.
  const Node& first = expected.nodes()[0];
  for (const Graph& graph : {hdf5.graph, tar.graph}) {
    for (int i = 0; i < std::ssize(first.parameters); ++i) {
      EXPECT_TRUE(SameBits(graph.nodes()[0].parameter(i), first.parameter(i)));
    }
  }
  EXPECT_EQ(tar.graph.metadata(), hdf5.graph.metadata());
  EXPECT_EQ(tar.graph.nodes()[0].layer->options(),
            hdf5.graph.nodes()[0].layer->options());
  EXPECT_EQ(tar.example.has_value(), hdf5.example.has_value());
  return tar;
}

void ExpectRefused(const RltoolsFile& file,
                   std::initializer_list<std::string> words) {
  EXPECT_TRUE(IsInvalid(ParseCheckpoint(file.Hdf5()), words));
  EXPECT_TRUE(IsInvalid(ParseCheckpoint(file.Tar()), words));
}

class RltoolsCorpus : public testing::TestWithParam<std::string> {};

TEST_P(RltoolsCorpus, MatchesOnEachBackendAndSurvivesOurFormats) {
  SKIP_WITHOUT_CORPUS();
  const CorpusCase corpus = ReadRltoolsCase(GetParam());
  const Checkpoint model = Must(LoadCheckpoint(corpus.model_path));
  const Tensor cpu =
      RunOn(*Must(NewCpuBackend()), model.graph, {corpus.input})[0];
  EXPECT_EQ(cpu.shape, corpus.output.shape);
  EXPECT_TRUE(AllNear(cpu.values, corpus.output.values, corpus.tolerance));
  EXPECT_TRUE(AllNear(RunReference(model.graph, {corpus.input})[0].values,
                      corpus.output.values, corpus.tolerance));

  const std::string native = WriteNative(model.graph, model.example);
  for (const std::string& bytes :
       {native, WriteJson(model.graph, model.example)}) {
    const Checkpoint again = Must(ParseCheckpoint(bytes));
    EXPECT_EQ(WriteNative(again.graph, again.example), native);
  }
}
INSTANTIATE_TEST_SUITE_P(Served, RltoolsCorpus,
                         testing::ValuesIn(ServedRltoolsCases()),
                         [](const auto& test) { return test.param; });

TEST(Rltools, ImportsTodaysLayoutWithMetadataAndStatistics) {
  RltoolsFile file(Policy());
  file.groups["/actor"]["checkpoint_name"] = "run: größe";
  file.groups["/actor"]["meta"] = R"({"environment": "l2f"})";
  file.datasets["/actor/layers/0/running_mean/parameters"] = {{3}, {1, 2, 3}};
  file.datasets["/actor/layers/0/running_std/parameters"] = {{3}, {4, 0, 6}};
  file.datasets["/actor/layers/0/age/value"] = {{1, 1}, {7}};
  const Checkpoint model = ExpectImports(file, Policy());
  EXPECT_EQ(model.graph.inputs()[0].name, "input");
  EXPECT_EQ(model.graph.outputs()[0].name, "output");
  EXPECT_EQ(model.graph.metadata().at("checkpoint_name"), "run: größe");
  EXPECT_EQ(model.graph.metadata().at("meta"), R"({"environment": "l2f"})");
  EXPECT_EQ(
      static_cast<const Standardize&>(*model.graph.nodes()[0].layer).running(),
      (RunningStatistics{{1, 2, 3}, {4, 0, 6}, 0, 7}));
  EXPECT_THAT(model.notices, IsEmpty());
  EXPECT_OK(ParseCheckpoint(file.Tar("./")));
}

TEST(Rltools, ImportsEachLayoutByItself) {
  const std::map<std::string, std::function<void(RltoolsFile&)>> layouts = {
      {"float64", [](RltoolsFile& file) { file.float64 = true; }},
      {"ascii", [](RltoolsFile& file) { file.fixed_ascii_attributes = true; }},
      {"vectors as rows",
       [](RltoolsFile& file) {
         for (auto& [path, tensor] : file.datasets) {
           if (tensor.shape.size() == 1) tensor.shape = {1, tensor.shape[0]};
         }
       }},
      {"untyped standardize",
       [](RltoolsFile& file) { file.groups["/actor/layers/0"].erase("type"); }},
      {"untyped dense",
       [](RltoolsFile& file) { file.groups["/actor/layers/1"].erase("type"); }},
      {"untyped gru",
       [](RltoolsFile& file) { file.groups["/actor/layers/2"].erase("type"); }},
      {"numbered example",
       [](RltoolsFile& file) {
         file.Move("/example/input", "/example/inputs/0");
         file.Move("/example/output", "/example/outputs/0");
       }},
      {"training extras",
       [](RltoolsFile& file) {
         for (const char* extra :
              {"1/weights/gradient", "1/output", "2/post_activation",
               "4/log_alpha/parameters"}) {
           file.datasets[std::string("/actor/layers/") + extra] = {{1}, {NAN}};
         }
       }},
      {"nested",
       [](RltoolsFile& file) {
         file.Move("/actor", "/inner");
         file.Move("/inner", "/actor/layers/0");
         file.groups["/actor"]["type"] = "sequential";
       }},
  };
  for (const auto& [name, edit] : layouts) {
    SCOPED_TRACE(name);
    RltoolsFile file(Policy());
    edit(file);
    EXPECT_TRUE(ExpectImports(file, Policy()).example.has_value());
  }
}

TEST(Rltools, OrdersLayersByNumberInSequencesAndBothKindsOfMlp) {
  std::vector<LayerSpec> layers;
  for (int i = 0; i < 14; ++i) {
    constexpr const char* kFunctions[] = {"tanh", "gelu_rltools", "fast_tanh",
                                          "sigmoid"};
    layers.push_back(DenseLayer(3));
    layers.push_back(ActivationLayer(kFunctions[i % 4]));
  }
  const Graph graph = Chain({3}, layers);
  ExpectImports(RltoolsFile(graph), graph);
  for (const std::string hidden :
       {"/actor/hidden_layers/", "/actor/hidden_layer_"}) {
    RltoolsFile file(graph);
    file.groups["/actor"] = {{"type", "mlp"}, {"num_layers", "14"}};
    file.datasets["/actor/log_std/parameters"] = Tensor::Filled({1, 3}, -1);
    file.Move("/actor/layers/0", "/actor/input_layer");
    file.Move("/actor/layers/13", "/actor/output_layer");
    for (int i = 0; i < 12; ++i) {
      file.Move("/actor/layers/" + std::to_string(i + 1),
                hidden + std::to_string(i));
    }
    EXPECT_THAT(ExpectImports(file, graph).notices,
                Contains(HasSubstr("log_std")));
    file.Remove(hidden + "11");
    ExpectRefused(file, {"num_layers", "13"});
  }
}

TEST(Rltools, ImportsAnMlpWithoutHiddenLayersAndWithAFlatExample) {
  const Graph graph = Chain({3}, {DenseLayer(4), DenseLayer(2)});
  RltoolsFile file(graph);
  file.groups["/actor"] = {{"type", "mlp"}, {"num_layers", "2"}};
  file.groups["/actor/hidden_layers"];
  file.Move("/actor/layers/0", "/actor/input_layer");
  file.Move("/actor/layers/1", "/actor/output_layer");
  file.datasets["/example/input"].shape = {24, 3};
  file.datasets["/example/output"].shape = {24, 2};
  ExpectImports(file, graph);
}

TEST(Rltools, FindsATd3HeadThatATarLeavesOut) {
  const auto policy = [](const char* gain) {
    return Must(ReadJson(absl::StrFormat(
                    R"({"inputs": [{"shape": [2]}], "seed": 1, "layers": [
            {"type": "dense", "out": 2, "parameters": {"weights": %s, "bias": 0}},
            {"type": "bound", "parameters": {"lower": -1, "upper": 1}}]})",
                    gain)))
        .graph;
  };
  EXPECT_THAT(ExpectImports(RltoolsFile(policy("1")), policy("1")).notices,
              ElementsAre(HasSubstr("is clamped")));
  // An example that never reaches the bounds cannot show it.
  const RltoolsFile calm(policy("0.01"));
  EXPECT_EQ(Must(ParseCheckpoint(calm.Hdf5())).graph.nodes().size(), 2);
  EXPECT_TRUE(IsInvalid(ParseCheckpoint(calm.Tar()), {"td3-head", "HDF5"}));
  for (const bool head : {false, true}) {
    const Checkpoint tar =
        Must(ParseCheckpoint(calm.Tar(), {.td3_head = head}));
    EXPECT_EQ(tar.graph.nodes().size(), head ? 2 : 1);
  }
  EXPECT_TRUE(IsInvalid(
      ParseCheckpoint(RltoolsFile(policy("1")).Tar(), {.td3_head = false}),
      {"example", "td3-head is wrong"}));
}

TEST(Rltools, FindsWhichGrusUseFastTanh) {
  for (int mask = 0; mask < 8; ++mask) {
    SCOPED_TRACE(mask);
    const Graph graph = Chain(
        {3},
        {GruLayer(6, mask & 1), GruLayer(6, mask & 2), GruLayer(6, mask & 4)},
        mask);
    EXPECT_EQ(ExpectImports(RltoolsFile(graph), graph).notices.size(),
              std::popcount<unsigned>(mask));
  }
  const Graph deep = Chain({3}, std::vector<LayerSpec>(7, GruLayer(3, true)));
  ExpectImports(RltoolsFile(deep), deep);
}

TEST(Rltools, TellsGatesApartAndSeesDamageAtAnyOutputScale) {
  for (const double gain : {1e-3, 1.0, 1e6}) {
    for (const char* fast : {"false", "true"}) {
      SCOPED_TRACE(testing::Message() << gain << " " << fast);
      const Graph graph =
          Must(ReadJson(absl::StrFormat(
                   R"({"inputs": [{"shape": [3]}], "seed": 1, "layers": [
              {"type": "gru", "hidden": 4, "fast_tanh": %s},
              {"type": "dense", "out": 1, "parameters": {"weights": %g, "bias": 0}}]})",
                   fast, gain)))
              .graph;
      RltoolsFile file(graph);
      ExpectImports(file, graph, {.td3_head = false});
      file.datasets["/example/output"].values[7] +=
          static_cast<float>(gain / 100);
      ExpectRefused(file, {"example", "step 2, row 1, value 0"});
    }
  }
}

TEST(Rltools, KeepsExactGatesWhenTheExampleCannotTell) {
  RltoolsFile file(Chain({3}, {GruLayer(4, true), DenseLayer(1)}));
  file.datasets[kWeights] = Tensor::Filled({1, 4}, 0);
  file.datasets["/example/output"] = Tensor::Filled(
      {8, 3, 1}, file.datasets["/actor/layers/1/biases/parameters"].values[0]);
  const Graph graph = Must(ParseCheckpoint(file.Hdf5())).graph;
  EXPECT_FALSE(static_cast<const Gru&>(*graph.nodes()[0].layer).fast_tanh());
}

TEST(Rltools, TheFastTanhOptionDecidesButMustFitTheExample) {
  RltoolsFile file(Policy(true));
  EXPECT_TRUE(IsInvalid(ParseCheckpoint(file.Hdf5(), {.gru_fast_tanh = false}),
                        {"example", "FAST_TANH import option"}));
  file.Remove("/example");
  EXPECT_TRUE(
      IsInvalid(ParseCheckpoint(file.Hdf5()), {"no example", "gru-fast-tanh"}));
  for (const bool fast : {false, true}) {
    const Checkpoint read =
        Must(ParseCheckpoint(file.Hdf5(), {.gru_fast_tanh = fast}));
    EXPECT_EQ(WeightsDigest(read.graph), WeightsDigest(Policy(fast)));
  }
}

TEST(Rltools, AcceptsAModelThatAmplifiesRounding) {
  RltoolsFile file(Chain({3}, {GruLayer(32)}));
  for (float& w :
       file.datasets["/actor/layers/0/weights_hidden/parameters"].values)
    w *= 30;
  file.Remove("/example");
  const Graph chaotic =
      Must(ParseCheckpoint(file.Hdf5(), {.gru_fast_tanh = false})).graph;
  Random random(1);
  const auto inputs = RandomInputs(chaotic, 500, 2, random);
  file.datasets["/example/input"] = inputs[0];
  file.datasets["/example/output"] = RunReference(chaotic, inputs)[0];
  ASSERT_FALSE(AllNear(RunOn(*Must(NewCpuBackend()), chaotic, inputs)[0].values,
                       file.datasets["/example/output"].values, 0.01));
  ExpectImports(file, chaotic);
  file.datasets["/example/output"].values[0] += 0.01F;
  ExpectRefused(file, {"step 0"});
}

TEST(Rltools, RefusalsNameTheLayerAndTheCause) {
  const auto refuses = [](const std::function<void(RltoolsFile&)>& edit,
                          std::initializer_list<std::string> words) {
    RltoolsFile file(Policy());
    edit(file);
    ExpectRefused(file, words);
  };
  const std::string dense = "/actor/layers/1";
  using File = RltoolsFile;
  refuses([&](File& f) { f.groups[dense]["type"] = "upsample2d"; },
          {dense, "'upsample2d'", "not supported"});
  refuses([&](File& f) { f.groups[dense]["type"] = "conv2d"; },
          {dense, "no kernel_height"});
  refuses([&](File& f) { f.groups[dense]["type"] = "mamba"; },
          {dense, "unknown", "'mamba'"});
  refuses([&](File& f) { f.groups[dense]["activation_function"] = "SWISH"; },
          {dense, "'SWISH'"});
  refuses([&](File& f) { f.groups[dense].erase("activation_function"); },
          {dense, "no activation_function"});
  refuses([&](File& f) { f.Remove(dense); }, {dense, "missing"});
  refuses([&](File& f) { f.Remove(dense + "/biases"); },
          {dense + "/biases", "missing"});
  refuses([&](File& f) { f.datasets[kWeights].values[2] = NAN; },
          {"layers/1", "'weights'", "non-finite"});
  refuses(
      [&](File& f) {
        f.datasets[kWeights] = Tensor::Filled({5, 2}, 0);
      },
      {"layers/1", "[5, 2]", "[5, 3]"});
  refuses([&](File& f) { f.datasets[kWeights].shape = {15}; },
          {dense, "matrix"});
  refuses([&](File& f) { f.datasets["/example/input"].values[0] = NAN; },
          {"example", "non-finite"});
  refuses(
      [&](File& f) {
        f.datasets["/example/output"] = Tensor::Filled({8, 3, 5}, 0);
      },
      {"example", "[8, 3, 5]", "[8, 3, 2]"});
  refuses(
      [&](File& f) {
        f.datasets["/actor/layers/5/content/x"] = {{1}, {0}};
      },
      {"/actor/layers/5/content"});
  refuses(
      [&](File& f) {
        f.datasets["/actor/layers/5/x"] = {{1}, {0}};
      },
      {"/actor/layers/5", "no type"});
  refuses([&](File& f) { f.Move("/actor", "/critic"); },
          {"not an RLtools checkpoint", "'critic'"});
  refuses([&](File& f) { f.Move("/actor", "/model_weights"); }, {"Keras"});
}

TEST(Rltools, RefusesEveryTruncationQuietly) {
  const RltoolsFile file(Policy());
  const std::string tar = file.Tar();
  const std::string hdf5 = file.Hdf5();
  testing::internal::CaptureStderr();
  for (size_t size = 256; size < tar.size() - 512; size += 256) {
    EXPECT_TRUE(IsInvalid(ParseCheckpoint(tar.substr(0, size)), {"truncated"}))
        << size;
  }
  for (size_t size = 3; size < hdf5.size(); size += 997) {
    EXPECT_TRUE(IsInvalid(ParseCheckpoint(hdf5.substr(0, size)), {"truncated"}))
        << size;
  }
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
}

TEST(Tar, RefusesLinksAndDamagedHeadersAndSizes) {
  RltoolsFile file(Policy());
  EXPECT_TRUE(IsInvalid(ParseCheckpoint(file.Tar("", "/actor/x")),
                        {"'actor/x'", "link"}));
  std::string bytes = file.Tar();
  bytes[1024] ^= 1;
  EXPECT_TRUE(IsInvalid(ParseCheckpoint(bytes), {"damaged"}));
  file.datasets[kWeights].shape = {20'000, 20'000};
  EXPECT_TRUE(IsInvalid(ParseCheckpoint(file.Tar()), {kWeights, "60 bytes"}));
}

// Replaces the first weights by a dataset with other storage.
absl::StatusOr<Checkpoint> WithStorage(
    std::vector<hsize_t> shape, bool write,
    const std::function<void(hid_t properties, hid_t space)>& set) {
  const RltoolsFile file(Policy());
  return ParseCheckpoint(file.Hdf5([&](hid_t id) {
    H5Ldelete(id, kWeights, H5P_DEFAULT);
    const hid_t space = H5Screate_simple(2, shape.data(), nullptr);
    const hid_t properties = H5Pcreate(H5P_DATASET_CREATE);
    set(properties, space);
    const hid_t dataset = H5Dcreate2(id, kWeights, H5T_IEEE_F32BE, space,
                                     H5P_DEFAULT, properties, H5P_DEFAULT);
    ASSERT_GE(dataset, 0);
    if (write) {
      H5Dwrite(dataset, H5T_NATIVE_FLOAT, H5S_ALL, H5S_ALL, H5P_DEFAULT,
               file.datasets.at(kWeights).values.data());
    }
    for (const hid_t open : {dataset, properties, space}) H5Idec_ref(open);
  }));
}

constexpr hsize_t kChunk[] = {2, 2};

TEST(Hdf5, ReadsGzipAndBigEndian) {
  EXPECT_OK(WithStorage({5, 3}, true, [](hid_t properties, hid_t) {
    H5Pset_chunk(properties, 2, kChunk);
    H5Pset_shuffle(properties);
    H5Pset_deflate(properties, 6);
  }));
}

TEST(Hdf5, RefusesDataOutsideTheFileEvenWhereItExists) {
  const TempDir dir;
  const RltoolsFile file(Policy());
  const std::string other = dir.Write("other.h5", file.Hdf5());
  const std::string raw = dir.Write("raw", std::string(60, 0));
  EXPECT_TRUE(IsInvalid(WithStorage({5, 3}, false,
                                    [&](hid_t properties, hid_t) {
                                      H5Pset_external(properties, raw.c_str(),
                                                      0, 60);
                                    }),
                        {kWeights, "external storage"}));
  EXPECT_TRUE(IsInvalid(WithStorage({5, 3}, false,
                                    [&](hid_t properties, hid_t space) {
                                      H5Pset_virtual(properties, space,
                                                     other.c_str(), kWeights,
                                                     space);
                                    }),
                        {kWeights, "virtual"}));
  for (const char* path :
       {"/actor", "/actor/layers/1/weights", kWeights, "/example/input"}) {
    EXPECT_TRUE(IsInvalid(ParseCheckpoint(file.Hdf5([&](hid_t id) {
                            H5Ldelete(id, path, H5P_DEFAULT);
                            H5Lcreate_external(other.c_str(), path, id, path,
                                               H5P_DEFAULT, H5P_DEFAULT);
                          })),
                          {"external link"}))
        << path;
  }
}

TEST(Hdf5, RefusesPluginsAndDatasetsThatAreOnlyDeclared) {
  EXPECT_TRUE(IsInvalid(WithStorage({5, 3}, false,
                                    [](hid_t properties, hid_t) {
                                      H5Pset_chunk(properties, 2, kChunk);
                                      H5Pset_filter(properties, 32001,
                                                    H5Z_FLAG_OPTIONAL, 0,
                                                    nullptr);
                                    }),
                        {"filter 32001"}));
  const auto plain = [](hid_t, hid_t) {};
  EXPECT_TRUE(IsInvalid(WithStorage({5, 3}, false, plain), {"never written"}));
  EXPECT_TRUE(IsInvalid(WithStorage({20'000, 20'000}, false, plain),
                        {"declares 1.5 GiB"}));
  EXPECT_TRUE(
      IsInvalid(WithStorage({1 << 30, 1 << 30}, false, plain), {"limit"}));
}

TEST(Hdf5, RefusesCycles) {
  const RltoolsFile file(Policy());
  EXPECT_TRUE(IsInvalid(ParseCheckpoint(file.Hdf5([](hid_t id) {
                          H5Lcreate_soft("/actor/layers/5", id,
                                         "/actor/layers/5", H5P_DEFAULT,
                                         H5P_DEFAULT);
                        })),
                        {"soft link"}));
  EXPECT_TRUE(IsInvalid(ParseCheckpoint(file.Hdf5([](hid_t id) {
                          H5Lcreate_hard(id, "/actor", id, "/actor/layers/5",
                                         H5P_DEFAULT, H5P_DEFAULT);
                        })),
                        {"nested deeper"}));
}

}  // namespace
}  // namespace reflexd
