// The JSON description, the native file, the digest and format detection.

#include <bit>
#include <cmath>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "core/base/file.h"
#include "core/base/text.h"
#include "core/formats/digest.h"
#include "core/formats/json.h"
#include "core/formats/json_value.h"
#include "core/formats/native.h"
#include "tests/core/formats/rltools_file.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr char kMinimal[] =
    R"({"inputs":[{"name":"input","shape":[22]}],"seed":1,"init":"glorot",)"
    R"("layers":[{"type":"combination","out":16,"activation":"relu"},)"
    R"({"type":"gru","hidden":16},{"type":"combination","out":4}]})";

// Two inputs, three outputs, a delay line and a GRU with a state of its own.
constexpr char kGeneral[] = R"({
  "seed": 3, "metadata": {"note": "a \"b\"\n\\ é", "episodes": 12},
  "inputs": [{"name": "x", "shape": [2]}, {"name": "goal", "shape": [2, 3]}],
  "states": [{"name": "last", "shape": [2], "initial": [5, 6], "next": "x"},
             {"name": "memory", "shape": [3], "next": "cell"}],
  "layers": [
    {"name": "cell", "type": "gru", "hidden": 3, "inputs": ["x", "memory"]},
    {"type": "lstm", "hidden": 2},
    {"type": "standardize", "running_mean": [0.1, 1e-300],
     "running_stddev": [1, 2], "running_rows": 1e17},
    {"name": "elu", "type": "activation", "function": "elu", "alpha": 0.3},
    {"name": "limit", "type": "bound", "inputs": ["goal"],
     "parameters": {"lower": [0, "-inf", -1]}}],
  "outputs": [{"name": "delayed", "value": "last"},
              {"name": "y", "value": "elu"}, {"name": "z", "value": "limit"}]})";

Graph Parse(absl::string_view text) {
  return Must(ParseCheckpoint(text)).graph;
}

// An input of two values, then `layers`, then `rest` at the top level.
std::string Model(absl::string_view layers,
                  absl::string_view rest = R"("seed": 1)") {
  return absl::StrCat(R"({"inputs": [{"shape": [2]}], "layers": [)", layers,
                      "]", rest.empty() ? "" : ", ", rest, "}");
}

std::string Dense(absl::string_view weights) {
  return Model(
      absl::StrCat(
          R"({"type": "dense", "out": 2, "bias": false, "parameters": {"weights": )",
          weights, "}}"),
      "");
}

std::string Replace(absl::string_view text, absl::string_view from,
                    absl::string_view to) {
  EXPECT_THAT(std::string(text), HasSubstr(std::string(from)));
  return absl::StrReplaceAll(text, {{from, to}});
}

void ExpectRoundTrips(const Graph& graph,
                      const std::optional<Example>& example = {}) {
  const std::string native = WriteNative(graph, example);
  for (const std::string& bytes : {native, WriteJson(graph, example)}) {
    const Checkpoint read = Must(ParseCheckpoint(bytes));
    EXPECT_EQ(read.format, bytes == native ? Format::kNative : Format::kJson);
    EXPECT_TRUE(WriteNative(read.graph, read.example) == native);
    EXPECT_EQ(WeightsDigest(read.graph), WeightsDigest(graph));
    EXPECT_EQ(read.graph.metadata(), graph.metadata());
    for (size_t i = 0; i < graph.nodes().size(); ++i) {
      const Node& node = read.graph.nodes().at(i);
      EXPECT_EQ(node.name, graph.nodes()[i].name);
      EXPECT_EQ(node.layer->options(), graph.nodes()[i].layer->options());
      for (int p = 0; p < std::ssize(node.parameters); ++p) {
        EXPECT_TRUE(SameBits(node.parameter(p), graph.nodes()[i].parameter(p)));
      }
    }
  }
}

Example ExampleFor(const Graph& graph, Random& random) {
  const std::vector<Tensor> inputs = RandomInputs(graph, 3, 2, random);
  return {inputs, RunReference(graph, inputs)};
}

TEST(Json, TheMinimalFormHasDefaults) {
  const Checkpoint model = Must(ParseCheckpoint(kMinimal));
  EXPECT_EQ(model.graph.outputs()[0].name, "output");
  EXPECT_EQ(model.graph.shape(model.graph.outputs()[0].value), Shape{4});
  EXPECT_EQ(model.graph.nodes().size(), 4);
  EXPECT_EQ(model.graph.StateSize(), 16);
  EXPECT_THAT(model.notices, ElementsAre(HasSubstr("2068 of 2068")));
}

TEST(Json, WeightsMayBeNestedFlatOrOneNumber) {
  const Tensor x = {{1, 1, 2}, {1, 10}};
  for (const char* weights : {"[[1, 2], [3, 4]]", "[1, 2, 3, 4]"}) {
    EXPECT_THAT(RunReference(Parse(Dense(weights)), {x})[0].values,
                ElementsAre(21, 43));
  }
  EXPECT_THAT(RunReference(Parse(Dense("0.5")), {x})[0].values,
              ElementsAre(5.5, 5.5));
}

TEST(Json, ALayersNameStandsForItsActivatedResult) {
  const Graph graph = Parse(Model(
      R"({"name": "fc", "type": "dense", "out": 1, "activation": "relu",
          "parameters": {"weights": -1, "bias": 0}})",
      R"("outputs": [{"value": "fc"}])"));
  EXPECT_THAT(RunReference(graph, {{{1, 2, 2}, {1, 2, -1, -2}}})[0].values,
              ElementsAre(0, 3));
}

TEST(Json, DescribesGeneralGraphs) {
  const Graph graph = Parse(kGeneral);
  const auto outputs = RunReference(
      graph, {{{2, 1, 2}, {1, 2, 3, 4}}, Tensor::Filled({2, 1, 2, 3}, -9)});
  EXPECT_THAT(outputs[0].values, ElementsAre(5, 6, 1, 2));
  EXPECT_TRUE(
      SameBits(absl::MakeSpan(outputs[2].values).first(3), {0, -9, -1}));
  EXPECT_EQ(graph.metadata().at("episodes"), "12");
  Random random(1);
  ExpectRoundTrips(graph, ExampleFor(graph, random));
}

TEST(Json, TakesWhatEditorsAdd) {
  const std::string edited =
      absl::StrCat("\xef\xbb\xbf\r\n// A policy.\r\n",
                   Replace(kMinimal, ",", ", /* and */\r\n"), "\r\n");
  EXPECT_EQ(WeightsDigest(Parse(edited)), WeightsDigest(Parse(kMinimal)));
}

TEST(Json, WritesARowOfNumbersOnOneLineInItsShortestForm) {
  EXPECT_THAT(WriteJson(Parse(Dense("[0.1, -0, 1e-45, 100000]"))),
              testing::AllOf(HasSubstr("  [0.1, -0.0],\n"),
                             HasSubstr("  [1e-45, 100000]\n")));
}

TEST(Json, RefusalsNameThePlaceAndTheCause) {
  const auto refuses = [](const std::string& text,
                          std::initializer_list<std::string> words) {
    EXPECT_TRUE(IsInvalid(ParseCheckpoint(text), words)) << text.substr(0, 200);
  };
  const std::string dense = R"({"type": "dense", "out": 2})";
  refuses(Model(dense, ""), {"layers[0]", "'weights'", "missing", "'seed'"});
  refuses(Model(dense, R"("sed": 1)"), {"'sed'", "seed"});
  refuses(Model(dense, R"("seed": -1)"), {"'seed'", "whole"});
  refuses(Model(dense, R"("init": "he")"), {"'he'", "glorot"});
  refuses(Model(dense, R"("format_version": 3, "new": 1)"),
          {"version 3", "upgrade"});
  refuses(Model(dense, R"("seed": 1, "seed": 2)"), {"'seed'", "twice"});
  refuses(
      Model(dense, R"("seed": 1, "outputs": [{"name": "a"}, {"name": "b"}])"),
      {"outputs[0]", "'value'"});
  refuses(Model(""), {"no 'layers'"});
  refuses("{}", {"no input"});
  refuses("[1]", {"expected an object"});
  refuses(Model("7"), {"'layers'"});
  refuses(Model(R"("relu")"), {"layers[0]", "'type'"});
  refuses(Model(R"({"type": "conv"})"), {"'conv'", "gru"});
  refuses(Model(R"({"type": "dense", "units": 2})"), {"'units'", "out"});
  refuses(Model(R"({"type": "bound", "lower": -1})"),
          {"'lower'", "'parameters'"});
  refuses(Model(R"({"type": "dense", "out": 2, "activation": "swish"})"),
          {"'combination_0'", "'swish'"});
  refuses(Model(R"({"type": "bound", "inputs": ["nope"]})"), {"'nope'"});
  refuses(Model(R"({"type": "bound", "inputs": []})"), {"1 input"});
  refuses(Model(R"({"type": "dense", "out": 2, "parameters": {"w": 1}})"),
          {"'w'", "weights"});
  refuses(Replace(kMinimal, "shape", "size"), {"inputs[0]", "'size'"});
  refuses(Dense("[[1, 2, 3], [4, 5, 6]]"), {"'weights'", "[2, 3]", "[2, 2]"});
  refuses(Dense("[[1, 2], [3]]"), {"rows differ"});
  refuses(Dense("[1, 2, null, 4]"), {"must be a number"});
  refuses(Dense("1e39"), {"non-finite"});
  refuses(Dense(R"("inf")"), {"non-finite"});
  refuses(Dense("NaN"), {"line 1", "non-finite"});
  refuses(Dense("-Infinity"), {R"("-inf")"});
  refuses(Dense("1e999"), {"line 1", "overflow"});
  refuses("{\n  \"inputs\": [],\n}", {"line 3, column 1"});
  refuses(std::string(kMinimal, 50), {"truncated"});
  refuses(std::string(kMinimal) + '\0' + "more", {"zero byte"});
  refuses("{\"gr\xf6\xdf\": 1}", {"save the file as UTF-8"});
  refuses(Dense(std::string(100'000, '[')), {"nested deeper"});
}

TEST(Json, SmallTextCannotAskForMuchMemory) {
  const std::string wide =
      R"({"inputs": [{"shape": [20000]}], "seed": 1, "layers": [{"type": "dense", "out": 20000)";
  EXPECT_TRUE(IsInvalid(ParseCheckpoint(wide + "}]}"), {"limit of 134217728"}));
  EXPECT_TRUE(
      IsInvalid(ParseCheckpoint(wide + R"(, "parameters": {"weights": 0}}]})"),
                {"limit of 134217728"}));
  EXPECT_TRUE(IsInvalid(
      ParseCheckpoint(Model(
          R"({"type": "bound"})",
          R"("example": {"steps": 20000, "rows": 10000, "inputs": {"input": 0}})")),
      {"limit of 134217728"}));
  std::string many = "[";
  for (int64_t i = 0; i <= kMaxJsonValues; ++i) many += "[],";
  EXPECT_TRUE(IsInvalid(ParseCheckpoint(many), {"limit of 2097152"}));
}

TEST(RoundTrip, KeepsEveryBitOfAnyFloat) {
  Random random(4);
  // The third is one that reads back wrong by way of a double.
  Tensor weights = {{100, 200}, {-0.0F, 1e-45F, 7.038531e-26F, 3.4028235e38F}};
  while (weights.values.size() < 20'000) {
    const auto value =
        std::bit_cast<float>(static_cast<uint32_t>(random.Next()));
    if (std::isfinite(value)) weights.values.push_back(value);
  }
  GraphBuilder builder;
  const LayerPtr layer = Chain({1}, {DenseLayer(100)}).nodes()[0].layer;
  const ValueId x = Must(builder.AddInput("x", {200}));
  Must(builder.AddOutput(
      "y",
      Must(builder.AddNode(
          {"a/\"b\" é", layer, {x}, {{"weights", weights}}, Initializer{}}))));
  ExpectRoundTrips(Must(std::move(builder).Build()));
}

TEST(RoundTrip, KeepsRandomModelsAndTheirExamples) {
  Random random(5);
  for (int round = 0; round < 40; ++round) {
    std::vector<LayerSpec> layers;
    for (int64_t left = 1 + random.Below(6); left > 0; --left) {
      const int64_t size = 1 + random.Below(6);
      const LayerSpec kinds[] = {
          DenseLayer(size), GruLayer(size, round % 2 == 0),
          LstmLayer(size),  ActivationLayer("softmax"),
          {"standardize"},  {"bound"}};
      layers.push_back(kinds[random.Below(6)]);
    }
    const Graph graph = Chain({1 + random.Below(5)}, layers, round);
    ExpectRoundTrips(graph, ExampleFor(graph, random));
  }
}

TEST(Example, AMismatchIsRefusedWithItsPositionAndBothValues) {
  const Graph graph = Parse(Dense("1"));
  const Example example = {{{{2, 1, 2}, {1, 2, 3, 4}}},
                           {{{2, 1, 2}, {3, 3, 7, 7.5}}}};
  for (const std::string& bytes :
       {WriteNative(graph, example), WriteJson(graph, example)}) {
    EXPECT_TRUE(IsInvalid(ParseCheckpoint(bytes),
                          {"step 1, row 0, value 1 is 7 ", "has 7.5"}));
  }
}

TEST(Example, OfALongOneOnlyTheStartIsReplayed) {
  const auto with_output = [](int value) {
    return ParseCheckpoint(absl::StrCat(
        R"({"inputs": [{"shape": [1024]}], "layers": [{"type": "bound"}],
            "example": {"steps": 1500, "rows": 2, "inputs": {"input": 1},
                        "outputs": {"output": )",
        value, "}}}"));
  };
  EXPECT_THAT(Must(with_output(1)).notices,
              ElementsAre(HasSubstr("1 of 2 rows")));
  EXPECT_TRUE(IsInvalid(with_output(2), {"example"}));
}

TEST(Example, OfAHugeStepIsNotReplayedAndSaysSo) {
  const Checkpoint model = Must(ParseCheckpoint(
      R"({"inputs": [{"shape": [6000000]}], "layers": [{"type": "bound"}],
          "example": {"steps": 1, "rows": 1, "inputs": {"input": 1},
                      "outputs": {"output": 1}}})"));
  EXPECT_THAT(model.notices, ElementsAre(HasSubstr("not replayed")));
}

// Edits the header, and renames the checksum so that the edit is reached.
std::string EditHeader(const std::string& native, absl::string_view from,
                       absl::string_view to) {
  uint64_t length = 0;
  std::memcpy(&length, native.data(), 8);
  const std::string header =
      Replace(Replace(native.substr(8, length), from, to), "sha256", "unused");
  const uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), 8) + header +
         native.substr(8 + length);
}

// tests/data/write_native.py wrote it with the safetensors package.
TEST(Native, ReadsAFileFromAnotherWriter) {
  const Checkpoint model =
      Must(LoadCheckpoint(SourcePath("tests/data/native_v1.safetensors")));
  EXPECT_THAT(RunReference(model.graph, {{{1, 1, 2}, {1, 10}}})[0].values,
              ElementsAre(21.5, 0));
  EXPECT_TRUE(model.example.has_value());
}

TEST(Native, RefusalsNameTheCause) {
  const std::string native =
      WriteNative(Parse(Model(R"({"name": "a", "type": "dense", "out": 2})")));
  const auto edited = [&](absl::string_view from, absl::string_view to) {
    return ParseCheckpoint(EditHeader(native, from, to));
  };
  EXPECT_OK(edited("F32", "F32"));
  EXPECT_TRUE(IsInvalid(edited("reflexd.graph", "other"),
                        {"safetensors", "without a Reflexd graph"}));
  EXPECT_TRUE(
      IsInvalid(edited(R"(format_version\":1)", R"(format_version\":3)"),
                {"version 3", "upgrade"}));
  EXPECT_TRUE(IsInvalid(edited("F32", "BF16"), {"'BF16'"}));
  EXPECT_TRUE(IsInvalid(edited("[0,8]", "[8,16]"), {"overlap"}));
  EXPECT_TRUE(IsInvalid(edited("[2,2]", "[20000,20000]"), {"data_offsets"}));
  EXPECT_TRUE(IsInvalid(edited("[2,2]", "[4,1]"), {"'a'", "[4, 1]", "[2, 2]"}));
  EXPECT_TRUE(
      IsInvalid(edited(R"(a/bias\")", R"(a/weights\")"), {"used twice"}));
  EXPECT_TRUE(IsInvalid(ParseCheckpoint(native + "x"), {"damaged"}));
  for (size_t size = 1; size < native.size(); ++size) {
    ASSERT_TRUE(
        IsInvalid(ParseCheckpoint(native.substr(0, size)), {"truncated"}))
        << size;
  }
}

TEST(Native, NoFlippedBitChangesTheModelUnnoticed) {
  const std::string native =
      WriteNative(Parse(Model(R"({"type": "gru", "hidden": 2})")));
  Random random(6);
  for (size_t i = 0; i < native.size(); ++i) {
    std::string damaged = native;
    damaged[i] = static_cast<char>(damaged[i] ^ 1 << random.Below(8));
    const auto read = ParseCheckpoint(damaged);
    ASSERT_TRUE(read.ok() ? WriteNative(read->graph) == native
                          : IsInvalid(read, {}))
        << i;
  }
}

TEST(Mutation, ADamagedFileIsRefusedOrRoundTrips) {
  Random random(7);
  const Graph graph = Parse(kGeneral);
  const Example example = ExampleFor(graph, random);
  int loaded = 0;
  for (const std::string& bytes :
       {std::string(kGeneral), WriteJson(graph, example),
        EditHeader(WriteNative(graph, example), "F32", "F32"),
        RltoolsFile(Chain({2}, {GruLayer(2), DenseLayer(1)})).Tar()}) {
    for (int i = 0; i < 1500; ++i) {
      const auto read = ParseCheckpoint(Mutate(bytes, random));
      if (read.ok()) {
        ++loaded;
        ExpectRoundTrips(read->graph, read->example);
        continue;
      }
      ASSERT_TRUE(IsInvalid(read, {}));
      ASSERT_EQ(Printable(read.status().message()), read.status().message());
    }
  }
  EXPECT_GT(loaded, 100);
}

// Stored state is bound to the digest, and seeded models to the generator.
TEST(WeightsDigest, NeverChanges) {
  EXPECT_EQ(WeightsDigest(Parse(kMinimal)),
            "4ba65c21553df3745783f78d67ace18e9f662c16804ecb94d8e90d09549b8c51");
  EXPECT_EQ(WeightsDigest(Parse(kGeneral)),
            "ddc7002ff7b2db786daee9ef1d8f95e2aabbb7b2042038ed6d72a852d98a9fbb");
}

TEST(WeightsDigest, CoversWhatGivesStateItsMeaningAndNoMore) {
  const std::string text = WriteJson(Parse(kGeneral));
  const auto changes = [&](absl::string_view from, absl::string_view to) {
    return WeightsDigest(Parse(Replace(text, from, to))) !=
           WeightsDigest(Parse(text));
  };
  EXPECT_FALSE(changes("cell", "renamed"));
  EXPECT_FALSE(changes("episodes", "other"));
  EXPECT_FALSE(changes(R"("mean": [0, 0])", R"("mean": [1, 0])"));
  EXPECT_FALSE(changes("[0.1, 1e-300]", "[0, 0]"));
  EXPECT_TRUE(changes("[5, 6]", "[5, 7]"));
  EXPECT_TRUE(changes(R"([0, "-inf")", R"([1, "-inf")"));
  EXPECT_TRUE(changes(R"("fast_tanh": false)", R"("fast_tanh": true)"));
  EXPECT_TRUE(changes(R"(["x", "memory"])", R"(["last", "memory"])"));
  EXPECT_TRUE(changes(R"("next": "x")", R"("next": "last")"));
  EXPECT_TRUE(changes(R"("value": "last")", R"("value": "x")"));
}

TEST(Detect, SaysWhatAForeignFileIs) {
  using std::string_literals::operator""s;
  const std::pair<std::string, const char*> files[] = {
      {"", "empty"},
      {" \r\n", "empty"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:4d",
       "git lfs pull"},
      {"\x80\x04\x95\x10", "pickle"},
      {"PK\x03\x04\0\0policy/data.pkl"s, "PyTorch"},
      {"PK\x03\x04\0\0config.json"s, "zip archive"},
      {"\x1f\x8b\x08", "gunzip"},
      {"\xfd\x37zXZ", "unpack"},
      {"\n<!DOCTYPE html><html>", "HTML"},
      {"\x08\x08\x12\x07pytorch", "ONNX"},
      {"// A checkpoint\n#include <rl_tools/nn/layers/dense/layer.h>",
       "checkpoint.h"},
      {"\xff\xfe{\0}\0"s, "UTF-16"},
      {"{\0}\0"s, "UTF-16"},
      {"\x89HDF\n\x1a\n", "line endings"},
      {"\x01\x02hello", R"(starts with '\x01\x02hello')"},
  };
  const TempDir dir;
  for (const auto& [bytes, word] : files) {
    EXPECT_TRUE(IsInvalid(LoadCheckpoint(dir.Write("policy.bin", bytes)),
                          {"policy.bin", word}));
  }
}

}  // namespace
}  // namespace reflexd
