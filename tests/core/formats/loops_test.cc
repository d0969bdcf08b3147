// Loops on their way from a file to a plan.

#include "absl/strings/str_cat.h"
#include "core/cpu/cpu_backend.h"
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

// The layers of that type that are in a loop, or else those that are in none.
int64_t LayersOfType(const Graph& graph, const std::string& type,
                     bool in_loop) {
  return std::ranges::count_if(graph.nodes(), [&](const Node& node) {
    return node.layer->type() == type &&
           (graph.values()[node.outputs[0]].loop != kNoLoop) == in_loop;
  });
}

absl::StatusOr<Checkpoint> WithLayers(const std::string& layers,
                                      int turns = 3) {
  return ReadJson(absl::StrFormat(
      R"({"seed": 1, "inputs": [{"shape": [2]}], "layers": [
          {"name": "turn", "type": "loop", "turns": %d},
          {"name": "next", "type": "dense", "out": 2, "inputs": ["turn:1"]}
          %s]})",
      turns, layers));
}

constexpr char kEnd[] =
    R"(, {"name": "end", "type": "loop_end", "inputs": ["turn", "next"]})";

TEST(Loops, SurviveEveryFormatAsVersion2) {
  const Graph graph = Must(WithLayers(kEnd)).graph;
  const std::string digest = WeightsDigest(graph);
  EXPECT_NE(WeightsDigest(Must(WithLayers(kEnd, 4)).graph), digest);
  EXPECT_THAT(WriteNative(graph), testing::HasSubstr(R"(format_version\":2)"));
  EXPECT_EQ(WeightsDigest(Must(ReadNative(WriteNative(graph))).graph), digest);
  EXPECT_EQ(WeightsDigest(Must(ReadJson(WriteJson(graph))).graph), digest);
  EXPECT_EQ(WeightsDigest(Must(GraphDraft::Of(graph).Build())), digest);
}

// Later releases must open this file. tests/data/write_native.py wrote it.
TEST(Loops, TheStoredSampleOpens) {
  const Checkpoint sample =
      Must(LoadCheckpoint(SourcePath("tests/data/stored/v2/loop.safetensors")));
  EXPECT_EQ(sample.graph.ParameterCount(), 4);
  EXPECT_EQ(WeightsDigest(sample.graph),
            "3d766df826e2b18327756cad2101243a3194b731fec622d42d3321be059767cc");
  // The Fibonacci numbers: one step before the loop, and one in each turn.
  EXPECT_THAT(RunReference(sample.graph, {{{1, 1, 2}, {1, 1}}})[0].values,
              testing::ElementsAre(2, 3, 3, 5, 5, 8));
}

TEST(Loops, AWrongOneIsRefused) {
  const std::string end = kEnd;
  const std::pair<std::string, const char*> cases[] = {
      {"", "'next' has a value in each turn of loop 'turn'"},
      {R"(, {"type": "flat", "inputs": ["input"]})", "has no loop_end"},
      {end + R"(, {"type": "add", "inputs": ["end", "next"]})",
       "only that loop can read it"},
      {end + R"(, {"type": "loop_end", "inputs": ["turn", "end"]})",
       "only that loop can read it"},
      {R"(, {"type": "loop_end", "inputs": ["next", "next"]})",
       "must be the loop that it ends"},
      {R"(, {"type": "loop_end", "inputs": ["turn", "turn"]})",
       "'turn:1' has shape [2] but its next value 'turn' has []"},
      {R"(, {"type": "loop", "turns": 2})", "cannot nest"},
      {R"(, {"type": "loop", "turns": 2, "name": "b", "inputs": ["input"]},
          {"type": "add", "inputs": ["b:1", "next"]})",
       "cannot nest"},
      {end + R"(, {"type": "loop", "turns": 2, "inputs": ["end", "end"]},
                {"type": "loop_end", "inputs": ["loop_3", "end"]})",
       "carries 2 values"},
      {R"(, {"type": "gru", "hidden": 2})", "state 'gru_2.h'"},
  };
  for (const auto& [layers, cause] : cases)
    EXPECT_TRUE(IsInvalid(WithLayers(layers), {cause})) << layers;
  for (const int turns : {0, 65537})
    EXPECT_TRUE(IsInvalid(WithLayers(kEnd, turns), {"from 1 to 65536"}));
}

TEST(Loops, LimitsCountTheTurns) {
  const auto plan = [](int turns) {
    return Must(MakePlan(Must(WithLayers(kEnd, turns)).graph));
  };
  EXPECT_GT(plan(1000)->work_per_row, 90 * plan(10)->work_per_row);
  const Graph longest = Must(WithLayers(kEnd, 65536)).graph;
  EXPECT_TRUE(IsInvalid(MakePlan(longest, Acting::kPlain, Loops::kSpelledOut),
                        {"loop 'turn'", "fewer turns"}));
  std::string layers;
  for (int i = 0; i < 70; ++i) layers += R"(, {"type": "dense", "out": 2})";
  layers += R"(, {"type": "loop_end", "inputs": ["turn", "combination_71"]})";
  EXPECT_TRUE(IsInvalid(MakePlan(Must(WithLayers(layers, 65536)).graph),
                        {"every turn of its loops"}));
}

Graph CheckedFlow(int turns) {
  const std::string path =
      SourcePath(absl::StrCat("tests/data/onnx/flows/flow_", turns));
  const RecordedCase c = ReadCase(path + ".json", path + ".onnx");
  const Graph graph = Must(LoadCheckpoint(c.model_path)).graph;
  EXPECT_TRUE(AllNear(RunOn(*Must(NewCpuBackend()), graph,
                            {c.inputs.at("start"), c.inputs.at("state")})[0]
                          .values,
                      c.outputs.at("action").values, c.tolerance));
  return graph;
}

TEST(OnnxLoops, AThousandTurnsTakeNoMoreRoomThanAHundred) {
  const Graph few = CheckedFlow(100);
  const Graph many = CheckedFlow(1000);
  EXPECT_EQ(many.nodes().size(), few.nodes().size());
  EXPECT_NEAR(std::ssize(WriteNative(many)), std::ssize(WriteNative(few)), 8);
  const auto plan = Must(MakePlan(many));
  EXPECT_EQ(plan->program.ops.size(), Must(MakePlan(few))->program.ops.size());
  EXPECT_EQ(plan->arena_size, Must(MakePlan(few))->arena_size);

  // The state's layer and its 130 columns of the next are outside the loop.
  std::vector<std::pair<int64_t, int64_t>> products;  // Depths and turns.
  for (const ops::Op& op : plan->program.ops) {
    if (const auto* dense = op.As<ops::Dense>())
      products.emplace_back(dense->depth, op.turns);
  }
  EXPECT_THAT(products, testing::ElementsAre(
                            testing::Pair(6, 1), testing::Pair(130, 1),
                            testing::Pair(5, 1000), testing::Pair(32, 1000)));
}

TEST(OnnxLoops, TheLongOnesOfTheFixturesStayLoops) {
  for (const auto& [name, loops] : {std::pair("diffusion_loop", 1),
                                    {"loop_carries", 1},
                                    {"loop_scans", 2},
                                    {"ops_control_flow", 0}}) {
    const Graph graph =
        Must(LoadCheckpoint(ReadOnnxCase(name).model_path)).graph;
    EXPECT_EQ(LayersOfType(graph, "loop", true), loops) << name;
  }
  // Loading it replays LeRobot's own example.
  EXPECT_TRUE(HasLoops(
      Must(LoadCheckpoint(SourcePath("tests/data/lerobot/diffusion.onnx")))
          .graph));
}

// The body makes b of a and i. The last b is z, of which `after` makes y.
absl::StatusOr<Checkpoint> OnnxLoop(
    int turns, const std::string& body,
    const std::string& after = "y = Identity(z)",
    const std::string& batch = "N") {
  return ParseCheckpoint(OnnxFile(absl::StrFormat(
      R"((float[%s,2] x) => (float[] y)
         <int64 n = {%d}, int64 two = {2}, int64[1] one = {1},
          float[2] pair = {1, 2}, float[2,2] w = {0, 1, 1, 0}> {
           z, last = Loop(n, , x, two) <body = step (
               int64 i, bool go, float[] a, int64 k)
               => (bool on, float[] b, int64 l) {
             on = Identity(go) l = Max(k, two) %s }>
           %s })",
      batch, turns, body, after)));
}

std::vector<float> ResultForZeros(const Graph& graph) {
  return RunReference(graph, {{{1, 1, 2}, {0, 0}}})[0].values;
}

TEST(OnnxLoops, OneThatNeedsItsTurnAtLoadIsUnrolled) {
  constexpr char kSlices[] =
      "m = Mod(i, two) s = Reshape(m, one) e = Add(s, one) "
      "c = Slice(pair, s, e) b = Add(a, c)";
  const Graph sliced = Must(OnnxLoop(100, kSlices)).graph;
  EXPECT_FALSE(HasLoops(sliced));
  EXPECT_THAT(ResultForZeros(sliced), testing::Each(150));
  EXPECT_TRUE(IsInvalid(OnnxLoop(513, kSlices), {"512", "constant count"}));

  // The branch's index is out of range in the turns that do not take it.
  const Graph branched = Must(OnnxLoop(100, R"(early = Less(i, two)
      b = If(early) <then_branch = t () => (float[] r) {
                       c = Gather(pair, i) r = Add(a, c) },
                     else_branch = e () => (float[] s) { s = Identity(a) }>)"))
                             .graph;
  EXPECT_THAT(ResultForZeros(branched), testing::Each(3));

  const Graph shaped =
      Must(OnnxLoop(100, "b = Add(a, pair)",
                    "s = Reshape(last, one) y = Reshape(z, s)", "1"))
          .graph;
  EXPECT_THAT(ResultForZeros(shaped), testing::ElementsAre(100, 200));
}

TEST(OnnxLoops, AProblemInTheBodyIsToldAsItIs) {
  EXPECT_TRUE(IsInvalid(OnnxLoop(1000, "b = Det(a)"), {"'Det'"}));
}

TEST(OnnxLoops, TheLongerOfTwoNestedOnesStaysALoop) {
  const Graph graph = Must(OnnxLoop(3, R"(many = Constant<value_int = 600>()
      b = Loop(many, , a) <body = inner (int64 j, bool go2, float[] u)
          => (bool on2, float[] v) { on2 = Identity(go2) v = Add(u, pair) }>)"))
                          .graph;
  EXPECT_EQ(LayersOfType(graph, "loop", true), 3);
  EXPECT_THAT(ResultForZeros(graph), testing::ElementsAre(1800, 3600));
}

TEST(OnnxLoops, AFixedBatchIsFollowedThroughOne) {
  const Graph graph = Must(OnnxLoop(101, "c = Add(a, pair) b = MatMul(c, w)",
                                    "y = Neg(z)", "5"))
                          .graph;
  EXPECT_TRUE(HasLoops(graph));
  ASSERT_EQ(graph.shape(graph.inputs()[0].value), Shape{2});
  EXPECT_THAT(ResultForZeros(graph), testing::ElementsAre(-152, -151));

  const Graph mixed =
      Must(OnnxLoop(101, "m = ReduceMean<axes = [0]>(a) b = Add(a, m)",
                    "y = Neg(z)", "5"))
          .graph;
  EXPECT_EQ(mixed.shape(mixed.inputs()[0].value), (Shape{5, 2}));
}

TEST(OnnxLoops, NoiseIsFreshInEachTurnAndKeyed) {
  const Graph graph =
      Must(OnnxLoop(900, "r = RandomNormalLike(a) b = Add(a, r)")).graph;
  EXPECT_EQ(LayersOfType(graph, "noise", true), 1);
  const auto backend = Must(NewCpuBackend());
  const auto executable = Must(backend->Compile(Must(MakePlan(graph)), {}));
  const auto run = [&](uint64_t key) {
    return Must(RunSequences(*executable, {Tensor::Filled({1, 50, 2}, 0)},
                             key))[0]
        .values;
  };
  EXPECT_EQ(run(1), run(1));
  EXPECT_NE(run(1), run(2));
  // A random walk gets 30 far. With one draw for all turns, it would get 900.
  double squares = 0;
  for (const float x : run(1)) squares += x * x;
  EXPECT_NEAR(std::sqrt(squares / 100), 30, 10);
}

TEST(OnnxLoops, AWholeNumberThatOutgrowsAFloatFailsItsRow) {
  const auto counted = [](int turns) {
    const Graph graph =
        Must(
            ParseCheckpoint(OnnxFile(absl::StrFormat(
                R"((int64[N,1] x) => (int64[N,1] y) <int64 n = {%d}, int64 more = {20000}> {
           y = Loop(n, , x) <body = step (int64 i, bool go, int64[] a)
               => (bool on, int64[] b) { on = Identity(go) b = Add(a, more) }> })",
                turns))))
            .graph;
    const auto backend = Must(NewCpuBackend());
    return RunSequences(*Must(backend->Compile(Must(MakePlan(graph)), {})),
                        {Tensor{{1, 1, 1}, {1}}});
  };
  EXPECT_THAT(Must(counted(800))[0].values, testing::ElementsAre(16'000'001));
  EXPECT_FALSE(counted(900).ok());
}

TEST(OnnxLoops, ACellOverAHistoryKeepsItsState) {
  const Graph graph = Must(ParseCheckpoint(OnnxFile(R"(
      (float[70,1,2] frames, float[1,1] a) => (float[1,1] y, float[1,1] b)
      <float[2,3] w = {1, 2, 3, 4, 5, 6}, float[1,3] u = {1, 2, 3}> {
        b = Scan(a, frames) <num_scan_inputs = 1,
            body = step (float[] h, float[] x) => (float[] next) {
          xs = MatMul(x, w)   xr, xz, xn = Split<axis = 1>(xs)
          hs = MatMul(h, u)   hr, hz, hn = Split<axis = 1>(hs)
          sr = Add(xr, hr)    r = Sigmoid(sr)
          sz = Add(xz, hz)    z = Sigmoid(sz)
          kept = Mul(r, hn)   sn = Add(xn, kept)   n = Tanh(sn)
          gap = Sub(h, n)     part = Mul(gap, z)   next = Add(part, n) }>
        y = Neg(b) })")))
                          .graph;
  EXPECT_FALSE(HasLoops(graph));
  EXPECT_EQ(graph.states().size(), 1);
}

}  // namespace
}  // namespace reflexd
