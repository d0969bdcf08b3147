// What the ONNX import decides about a file, and what it refuses.

#include <cmath>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/base/file.h"
#include "core/formats/isolated.h"
#include "core/plan/reference.h"
#include "core/plan/sequence.h"
#include "tests/core/formats/onnx_file.h"
#include "tests/core/formats/rltools_file.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::Pair;

using OnnxSettings = std::vector<std::pair<std::string, std::string>>;

absl::StatusOr<Checkpoint> ImportOnnx(const std::string& graph,
                                      const OnnxSettings& settings = {}) {
  ImportOptions options;
  for (const auto& [key, value] : settings)
    RETURN_IF_ERROR(options.onnx.Set(key, value));
  return ParseCheckpointIsolated(OnnxFile(graph), options);
}

// "x[3] -> y[2] | h[4]": the inputs, the outputs and any states.
std::string PortsOf(const absl::StatusOr<Checkpoint>& checkpoint) {
  if (!checkpoint.ok()) return checkpoint.status().ToString();
  const Graph& graph = checkpoint->graph;
  std::vector<std::string> words;
  const auto add = [&](const std::string& name, ValueId value) {
    words.push_back(name + ShapeText(graph.shape(value)));
  };
  for (const Port& port : graph.inputs()) add(port.name, port.value);
  words.emplace_back("->");
  for (const Port& port : graph.outputs()) add(port.name, port.value);
  if (!graph.states().empty()) words.emplace_back("|");
  for (const State& state : graph.states())
    add(graph.values()[state.current].name, state.current);
  return absl::StrJoin(words, " ");
}

// The first output, for the values of the only input.
std::vector<float> ResultOf(const Checkpoint& checkpoint, const Tensor& input) {
  return RunReference(checkpoint.graph, {input})[0].values;
}

TEST(OnnxRefusal, NamesEveryUnsupportedOperatorAtOnce) {
  const auto result = ImportOnnx(R"((float[N,2,2] x) => (float y, float z) {
    a = Det(x)  b = Relu(a)  y = com.robots.Balance(b)  z = Unique(x)  unused = DFT(x)
  })");
  EXPECT_TRUE(IsInvalid(result, {"'Det'", "'com.robots.Balance'", "'Unique'"}));
  EXPECT_THAT(std::string(result.status().message()), Not(HasSubstr("DFT")));
}

TEST(OnnxRefusal, NamesTheNodeAndTheCause) {
  const std::pair<const char*, const char*> cases[] = {
      {"y = Relu<leak = 0.1>(x)", "attribute 'leak'"},
      {"y = Relu(x, x)", "input 1"},
      {"y = Add(x, three)", "do not broadcast"},
      {"y = MatMul(x, three)", "cannot be multiplied"},
      {"y = Reshape(x, k)", "'k' must be constant"},
      {"y = NonZero(x)", "'x' must be constant"},
      {"y = Gather(x, five)", "index 5 is outside"},
      {"y = Transpose<perm = [0, 0, 1]>(x)", "not an order"},
      {"y = Cast<to = 8>(x)", "data type 8"},
      {"y = Softmax<axis = 3>(x)", "axis 3"},
      {"a, y = MaxPool<kernel_shape = [1]>(x)", "output 1"},
      {"y = BatchNormalization<training_mode = 1>(x, w, w, w, w)", "eval()"},
      {"y = RNN<clip = 1.0>(x, w, r)", "attribute 'clip'"},
      {R"(y = RNN<activations = ["Affine"]>(x, w, r))", "'Affine'"},
      {R"(y = RNN<direction = "up">(x, w, r))", "'up'"},
      {"y = RNN(x, w, r, , five)", "end early"},
      {"y = Loop(k, , x) <body = b (int64 i, bool go, float v) => (bool go, "
       "float v) {}>",
       "'k' must be constant"},
      {"y = Loop(five, , x) <body = b (int64 i, bool go, float v) => (bool on, "
       "float v) { on = Less(v, v) }>",
       "how often"},
  };
  for (const auto& [node, cause] : cases) {
    const std::string graph = absl::StrCat(
        "(float[1,1,2] x, int64[1] k) => (float y) <float[3] three = {1,2,3}, "
        "int64[1] five = {5}, float[1,1,2] w = {1,2}, float[1,1,1] r = {1}> {",
        node, "}");
    EXPECT_TRUE(IsInvalid(ImportOnnx(graph), {"node '", cause})) << node;
  }
}

TEST(OnnxRefusal, SaysWhatIsWrongWithTheFile) {
  const std::string relu = "(float[N,2] x) => (float y) { y = Relu(x) }";
  const std::pair<std::string, const char*> files[] = {
      {OnnxFile(relu, 6), "opset 6"},
      {OnnxFile(relu, 99), "opset 99"},
      {OnnxFile(relu).substr(0, 30), "truncated"},
      {OnnxFile("(float[N,2] x) => (float y) { y = Relu(z) z = Relu(y) }"),
       "'z' is read before"},
      {OnnxFile("(string[N] x) => (string y) { y = Identity(x) }"),
       "not a tensor of numbers"},
      {OnnxFile("(float[] x) => (float y) { y = Relu(x) }"), "no shape"},
      {OnnxFile(
           "(float[N,2] x) => (float y) <float[2] w = {1}> { y = Add(x, w) }"),
       "4 bytes where"},
  };
  for (const auto& [file, cause] : files) {
    EXPECT_TRUE(IsInvalid(ParseCheckpoint(file), {cause}));
  }
}

TEST(OnnxRefusal, ComesBeforeAHugeShapeIsAllocated) {
  const auto with_shape = [](const char* shape, const char* nodes) {
    return absl::StrCat("(float[1,1] x) => (float y) <int64[2] s = {", shape,
                        "}> {", nodes, "}");
  };
  const char* const filled = "c = ConstantOfShape(s)  y = ReduceSum(c)";
  for (const std::string& graph : {
           with_shape("4294967296, 4294967296", "y = Expand(x, s)"),
           with_shape("9223372036854775807, 2", "y = Tile(x, s)"),
           with_shape("4294967296, 4294967296", filled),
           with_shape("16384, 16384", filled),
           std::string("(float[N,65536,65536] x) => (float y) { y = Relu(x) }"),
       }) {
    EXPECT_TRUE(IsInvalid(ParseCheckpoint(OnnxFile(graph)), {"limit"}))
        << graph;
  }
}

TEST(OnnxRefusal, CoversWholeNumbersThatAFloatWouldRound) {
  const auto import = [](const std::string& op) {
    return ImportOnnx(
        "(int64[N,1] k) => (int64 y) <int64 big = {16777217}> { y = " + op +
        "(k, big) }");
  };
  EXPECT_TRUE(IsInvalid(import("Add"), {"node 'y'", "16777217"}));
  EXPECT_OK(import("Min"));
}

TEST(OnnxRefusal, EndsLoopsWithinLoops) {
  // The innermost body is long, so that few rounds reach the limit.
  std::string nodes = "v6 = Identity(v5)";
  for (int i = 0; i < 200; ++i)
    absl::StrAppend(&nodes, " w", i, " = Identity(v5)");
  for (int depth = 5; depth > 0; --depth) {
    const std::string own = absl::StrCat("v", depth);
    nodes = absl::StrCat("v6 = Loop(n, , v", depth - 1,
                         ") <body = b (int64 i, bool go, float ", own,
                         ") => (bool go, float v6) {", nodes, "}>");
  }
  EXPECT_TRUE(
      IsInvalid(ImportOnnx("(float[1] v0) => (float v6) <int64 n = {500}> {" +
                           nodes + "}"),
                {"limit"}));
}

TEST(OnnxRandom, AnOutputGivesWayToItsDeterministicTwin) {
  const auto result = ImportOnnx(
      R"((float[N,2] x) => (float act, float deterministic_act, float version_number)
    <float[1] version_number = {3}> {
    noise = RandomNormalLike(x)  act = Add(x, noise)  deterministic_act = Tanh(x)
  })");
  ASSERT_EQ(PortsOf(result), "x[2] -> deterministic_act[2]");
  EXPECT_THAT(result->notices, Contains(AllOf(HasSubstr("'act' is left out"),
                                              HasSubstr("RandomNormalLike"))));
  EXPECT_THAT(result->graph.metadata(),
              ElementsAre(Pair("version_number", "3")));
}

// Sums its observations in a state with these names.
std::string Accumulator(const std::string& input, const std::string& output) {
  return absl::StrFormat(
      "(float[N,2] x, float[N,2] %s) => (float y, float %s) { %s = Add(x, %s) "
      "y = Neg(%s) }",
      input, output, output, input, output);
}

TEST(OnnxState, IsPairedByName) {
  const OnnxSettings names = {{"h_in", "h_out"},
                              {"s_ins", "s_outs"},
                              {"hx", "next_hx"},
                              {"carry", "new_carry"}};
  for (const auto& [input, output] : names) {
    const auto result = ImportOnnx(Accumulator(input, output));
    ASSERT_EQ(PortsOf(result), "x[2] -> y[2] | " + input + "[2]");
    EXPECT_THAT(result->notices,
                Contains(AllOf(HasSubstr(input), HasSubstr(output))));
    EXPECT_THAT(ResultOf(*result, {{2, 1, 2}, {1, 2, 10, 20}}),
                ElementsAre(-1, -2, -11, -22));
  }
}

TEST(OnnxState, IsNeverPairedByShapeAlone) {
  EXPECT_EQ(PortsOf(ImportOnnx(Accumulator("a", "b"))),
            "x[2] a[2] -> y[2] b[2]");
  EXPECT_EQ(
      PortsOf(ImportOnnx(
          R"((float[N,2] x, float[N,3] h_in) => (float y, float h_out) { y = Neg(h_in) h_out = Neg(x) })")),
      "x[2] h_in[3] -> y[3] h_out[2]");
}

TEST(OnnxState, FollowsTheOptions) {
  const std::string named = Accumulator("h_in", "h_out");
  EXPECT_EQ(PortsOf(ImportOnnx(Accumulator("a", "b"), {{"state", "a=b"}})),
            "x[2] -> y[2] | a[2]");
  EXPECT_EQ(PortsOf(ImportOnnx(named, {{"state", "h_in=y"}})),
            "x[2] -> y[2] h_out[2] | h_in[2]");
  EXPECT_EQ(PortsOf(ImportOnnx(named, {{"not-state", "h_in"}})),
            "x[2] h_in[2] -> y[2] h_out[2]");

  EXPECT_TRUE(
      IsInvalid(ImportOnnx(named, {{"state", "h_in"}}), {"INPUT=OUTPUT"}));
  EXPECT_TRUE(
      IsInvalid(ImportOnnx(named, {{"state", "h=y"}}), {"no input", "'h'"}));
  EXPECT_TRUE(
      IsInvalid(ImportOnnx(named, {{"state", "x=z"}}), {"output", "'z'"}));
  EXPECT_TRUE(IsInvalid(ImportOnnx(named, {{"not-state", "z"}}), {"'z'"}));
  EXPECT_TRUE(
      IsInvalid(ImportOnnx(named, {{"state", "h_in=y"}, {"not-state", "y"}}),
                {"another option"}));
  EXPECT_TRUE(IsInvalid(
      ImportOnnx("(float[N,2] x, float[N,3] h) => (float y) { y = Neg(x) }",
                 {{"state", "h=y"}}),
      {"differ in shape"}));
}

TEST(OnnxState, ACellWithoutItsOutputIsPointedOut) {
  const auto result =
      ImportOnnx(R"((float[1,1,1] x, float[1,1,1] h) => (float y)
    <float[1,3,1] w = {1,2,3}> {
    all = GRU<linear_before_reset = 1>(x, w, w, , , h)  y = Relu(all)
  })");
  ASSERT_OK(result);
  EXPECT_EQ(result->graph.inputs().size(), 2);
  EXPECT_THAT(result->notices,
              Contains(HasSubstr("'h' starts a recurrent cell")));
}

TEST(OnnxState, AnLstmCellThatCouldBeEitherWayRoundIsNotGuessed) {
  const std::string cell =
      R"((float[N,1] a, float[N,1] b, float[N,1] c) => (float y, float u, float v)
    <float[1,4] w = {1,2,3,4}, float[1,4] r = {4,3,2,1}> {
    p = MatMul(a, w)  q = MatMul(b, r)  sum = Add(p, q)
    i0, f0, g0, o0 = Split<axis = 1>(sum)
    i = Sigmoid(i0)  f = Sigmoid(f0)  g = Tanh(g0)  o = Sigmoid(o0)
    kept = Mul(f, c)  added = Mul(i, g)  v = Add(kept, added)
    shown = Tanh(v)  u = Mul(o, shown)  y = Neg(u)
  })";
  const auto unsure = Contains(HasSubstr("which is which"));
  EXPECT_EQ(PortsOf(ImportOnnx(cell)), "a[1] b[1] -> y[1] u[1] | c[1]");
  EXPECT_THAT(Must(ImportOnnx(cell)).notices, unsure);
  const auto told = ImportOnnx(cell, {{"state", "a=u"}});
  ASSERT_EQ(PortsOf(told), "b[1] -> y[1] | a[1] c[1]");
  EXPECT_THAT(told->notices, Not(unsure));
}

TEST(OnnxBatch, IsFoundInEachKindOfExport) {
  const auto ports = [](const std::string& shape,
                        const OnnxSettings& settings = {}) {
    return PortsOf(ImportOnnx(
        "(float[" + shape + "] x) => (float y) { y = Softmax(x) }", settings));
  };
  EXPECT_EQ(ports("N,3"), "x[3] -> y[3]");
  EXPECT_EQ(ports("1,3"), "x[3] -> y[3]");
  EXPECT_EQ(ports("64,3"), "x[3] -> y[3]");
  EXPECT_EQ(ports("3"), "x[3] -> y[3]");
  EXPECT_EQ(ports("1"), "x[1] -> y[1]");
  EXPECT_EQ(ports("5,batch,3"), "x[5, 3] -> y[5, 3]");
  EXPECT_EQ(ports("64,3", {{"batch-axis", "false"}}), "x[64, 3] -> y[64, 3]");
  EXPECT_EQ(ports("N,time,3", {{"dim", "time=8"}}), "x[8, 3] -> y[8, 3]");
  EXPECT_THAT(ports("N,time,3"), HasSubstr("dim=time=LENGTH"));
  EXPECT_THAT(ports("N,3", {{"dim", "time=8"}}),
              HasSubstr("no input has a symbolic axis"));
}

TEST(OnnxBatch, RowsNeverMeet) {
  const auto centered = [](const std::string& rows,
                           const OnnxSettings& settings = {}) {
    return ImportOnnx("(float[" + rows +
                          ",2] x) => (float y) { most = ReduceMax<axes = "
                          "[0]>(x) y = Add(x, most) }",
                      settings);
  };
  const Checkpoint dynamic = Must(centered("N"));
  EXPECT_THAT(ResultOf(dynamic, {{1, 2, 2}, {1, 2, 10, 20}}),
              ElementsAre(2, 4, 20, 40));
  EXPECT_THAT(dynamic.notices,
              Contains(AllOf(HasSubstr("'most'"), HasSubstr("by itself"))));

  // A fixed axis that is reduced over is part of the row.
  const Checkpoint fixed = Must(centered("2"));
  EXPECT_THAT(ResultOf(fixed, {{1, 1, 2, 2}, {1, 2, 10, 20}}),
              ElementsAre(11, 22, 20, 40));
  EXPECT_TRUE(IsInvalid(centered("2", {{"batch-axis", "true"}}), {"'most'"}));
}

TEST(OnnxPorts, KeepTheirElementTypes) {
  const Graph graph =
      Must(ImportOnnx(R"((uint8[N,2] image, bool[N,2] mask) => (int64 best) {
    x = Cast<to = 1>(image)  zero = Sub(x, x)  kept = Where(mask, x, zero)  best = ArgMax<axis = 1>(kept)
  })"))
          .graph;
  EXPECT_EQ(graph.inputs()[0].type, ElementType::kUint8);
  EXPECT_EQ(graph.inputs()[1].type, ElementType::kBool);
  EXPECT_EQ(graph.outputs()[0].type, ElementType::kInt64);
}

TEST(OnnxNormalizer, IsRecognizedInEachSpelling) {
  const auto first_layer = [](const std::string& nodes) {
    const Checkpoint checkpoint = Must(ImportOnnx(
        "(float[N,2] x) => (float y) <float[2] mean = {1,2}, float[1,2] by = "
        "{2,4}, float[2] zero = {1,0}, float full = {255}> {" +
        nodes + "}"));
    return checkpoint.graph.nodes()[0].name;
  };
  EXPECT_EQ(first_layer("d = Sub(x, mean) y = Div(d, by)"), "x/standardize");
  EXPECT_EQ(first_layer("d = Sub(x, mean) y = Mul(by, d)"), "x/standardize");
  EXPECT_NE(first_layer("y = Div(x, full)"), "x/standardize");
  // The layer would read that precision as 1.
  EXPECT_NE(first_layer("d = Sub(x, mean) y = Mul(d, zero)"), "x/standardize");
}

TEST(OnnxMetadata, IsKeptAsText) {
  const std::string file =
      OnnxFile("(float[N,2] x) => (float y) { y = Relu(x) }", 17,
               {{"kp", "[1, 2]"},
                {"robot_urdf", std::string(44'000, 'x')},
                {"huge", std::string(3 << 20, 'x')}});
  const Checkpoint checkpoint = Must(ParseCheckpointIsolated(file));
  EXPECT_THAT(checkpoint.graph.metadata(),
              ElementsAre(Pair("kp", "[1, 2]"),
                          Pair("robot_urdf", testing::SizeIs(44'000))));
  EXPECT_THAT(checkpoint.notices,
              Contains(HasSubstr("metadata entries are left out")));
}

class OnnxExternalData : public testing::Test {
 protected:
  static std::string Model(const std::string& location,
                           const std::string& offset = "4",
                           const std::string& length = "8") {
    return WithExternalData(
        OnnxFile("(float[N,2] x) => (float y) <float[2] w = {0,0}> { y = "
                 "Mul(x, w) }"),
        {{"location", location}, {"offset", offset}, {"length", length}});
  }
  static void ExpectWeights(const absl::StatusOr<Checkpoint>& checkpoint) {
    ASSERT_OK(checkpoint);
    EXPECT_EQ(checkpoint->format, Format::kOnnx);
    EXPECT_THAT(ResultOf(*checkpoint, {{1, 1, 2}, {1, 1}}), ElementsAre(2, 3));
  }

  const float numbers_[3] = {1, 2, 3};
  const std::string data_{reinterpret_cast<const char*>(numbers_),
                          sizeof(numbers_)};
  const TempDir folder_;
};

TEST_F(OnnxExternalData, IsReadFromBesideTheModel) {
  const std::string path = folder_.Write("renamed.bin", Model("./w.data"));
  EXPECT_TRUE(
      IsInvalid(LoadCheckpoint(path), {"renamed.bin", "'w.data'", "beside"}));
  folder_.Write("w.data", data_);
  ExpectWeights(LoadCheckpointIsolated(path));
}

TEST_F(OnnxExternalData, IsReadFromAnArchive) {
  for (const Packing packing :
       {Packing::kTar, Packing::kTarGz, Packing::kZip}) {
    ExpectWeights(ParseCheckpointIsolated(
        Pack(packing, {{"./run/policy.onnx", Model("w/0")},
                       {"run/w/0", data_},
                       {"__MACOSX/run/._policy.onnx", "junk"}})));
    EXPECT_TRUE(
        IsInvalid(ParseCheckpoint(Pack(packing, {{"a.onnx", Model("w")}})),
                  {"'w'", "did not come"}));
    EXPECT_TRUE(IsInvalid(
        ParseCheckpoint(
            Pack(packing, {{"a.onnx", Model("w")}, {"b.onnx", Model("w")}})),
        {"a.onnx, b.onnx"}));
  }
}

TEST_F(OnnxExternalData, NeverComesFromElsewhere) {
  const std::string absolute = folder_.Write("w.data", data_);
  std::filesystem::create_directory(folder_.path() + "/inner");
  for (const std::string& location :
       {absolute, std::string("../w.data"), std::string("..\\w.data"),
        std::string()}) {
    const std::string path = folder_.Write("inner/m.onnx", Model(location));
    EXPECT_TRUE(IsInvalid(LoadCheckpoint(path), {"within the model's folder"}));
  }
  // Bytes that were sent have no folder, not even the current one.
  const std::filesystem::path before = std::filesystem::current_path();
  std::filesystem::current_path(folder_.path());
  EXPECT_TRUE(IsInvalid(ParseCheckpoint(Model("w.data")),
                        {"'w.data'", "did not come"}));
  std::filesystem::current_path(before);
}

TEST_F(OnnxExternalData, MustLieWithinItsFile) {
  const auto import = [&](const std::string& offset,
                          const std::string& length) {
    return ParseCheckpoint(Pack(
        Packing::kTar, {{"m.onnx", Model("w", offset, length)}, {"w", data_}}));
  };
  EXPECT_TRUE(IsInvalid(import("8", "8"), {"past the end"}));
  EXPECT_TRUE(IsInvalid(import("18446744073709551612", "8"), {"past the end"}));
  EXPECT_TRUE(IsInvalid(import("-4", "8"), {"offset '-4'"}));
  EXPECT_TRUE(IsInvalid(import("0", "12"), {"12 bytes where"}));
}

TEST_F(OnnxExternalData, AnArchiveCannotExpandWithoutLimit) {
  const std::string bomb =
      Pack(Packing::kZip,
           {{"m.onnx", Model("w")}, {"w", std::string(70 << 20, '\0')}});
  EXPECT_TRUE(IsInvalid(ParseCheckpoint(bomb), {"expands beyond"}));
}

TEST_F(OnnxExternalData, ADamagedArchiveIsRefusedOrRead) {
  int refused = 0;
  for (const Packing packing :
       {Packing::kTar, Packing::kTarGz, Packing::kZip}) {
    const std::string file =
        Pack(packing, {{"m.onnx", Model("w")}, {"w", data_}});
    for (int seed = 0; seed < 200; ++seed) {
      Random random(seed);
      const auto result = ParseCheckpoint(Mutate(file, random));
      if (result.ok()) continue;
      EXPECT_TRUE(IsInvalid(result, {})) << seed;
      ++refused;
    }
  }
  EXPECT_GT(refused, 300);
}

TEST(OnnxKinfer, StartsTheCarryFromItsOwnModel) {
  const std::string start =
      OnnxFile("() => (float first) <float[2] first = {100, 200}> {}");
  const std::string step = OnnxFile(
      "(float[2] x, float[2] carry) => (float y, float z) { z = Add(x, carry) "
      "y = Neg(z) }");
  const Checkpoint checkpoint = Must(ParseCheckpointIsolated(
      Pack(Packing::kTarGz, {{"init_fn.onnx", start},
                             {"step_fn.onnx", step},
                             {"metadata.json", "{}"}})));
  EXPECT_THAT(ResultOf(checkpoint, {{2, 1, 2}, {1, 2, 10, 20}}),
              ElementsAre(-101, -202, -111, -222));
  EXPECT_THAT(checkpoint.graph.metadata(),
              ElementsAre(Pair("kinfer_metadata", "{}")));
}

}  // namespace
}  // namespace reflexd
