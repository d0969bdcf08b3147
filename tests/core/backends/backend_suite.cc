#include "tests/core/backends/backend_suite.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <thread>

#include "core/layers/activation.h"
#include "core/layers/registry.h"
#include "core/plan/reference.h"
#include "core/plan/sequence.h"
#include "tests/core/backends/layer_cases.h"
#include "tests/support/graphs.h"

namespace reflexd {

void BackendTest::SetUp() {
  auto backend = GetParam().make();
  if (absl::IsUnavailable(backend.status())) {
    GTEST_SKIP() << backend.status().message();
  }
  backend_ = Must(std::move(backend));
}

namespace {

constexpr double kTolerance = 1e-5;
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

const char* const kFunctions[] = {
    "identity", "sigmoid", "tanh",      "relu",         "softmax",
    "elu",      "gelu",    "gelu_tanh", "gelu_rltools", "fast_tanh"};

void ExpectMatchesReference(Backend& backend, const Graph& graph,
                            const std::vector<Tensor>& inputs) {
  const std::vector<Tensor> expected = RunReference(graph, inputs);
  const std::vector<Tensor> actual = RunOn(backend, graph, inputs);
  for (size_t i = 0; i < expected.size(); ++i) {
    EXPECT_TRUE(
        AllNear(actual[i].values, expected[i].values, kTolerance, kTolerance))
        << "output " << i;
  }
}

// Steps a graph with one input and one output between chosen slots.
class Stepping {
 public:
  Stepping(Backend& backend, const Graph& graph)
      : executable_(Must(backend.Compile(Must(MakePlan(graph)), {}))),
        lane_(Must(executable_->NewLane())),
        normalizers(executable_->plan().normalizers) {}

  // `count` slots in random order, with unused ones between them.
  std::vector<Slot> ScatteredSlots(int64_t count, Random& random) {
    std::vector<Slot> slots(2 * count);
    Must(executable_->slab().Allocate(absl::MakeSpan(slots)));
    for (int64_t i = 0; i < count; ++i) {
      std::swap(slots[i], slots[i + random.Below(2 * count - i)]);
    }
    slots.resize(count);
    return slots;
  }

  std::vector<float> Step(const float* input, const std::vector<Slot>& from,
                          const std::vector<Slot>& to) {
    const int64_t rows = std::ssize(from);
    std::vector<float> output(rows * executable_->plan().outputs[0].size, kNaN);
    std::vector<float> unread(rows * executable_->plan().output_size());
    std::vector<float*> outputs(executable_->plan().outputs.size(),
                                unread.data());
    outputs[0] = output.data();
    finite.assign(rows, 7);
    const InputValues values(input, rows * executable_->plan().input_size());
    Must(lane_->Run({rows, &values, outputs.data(), from.data(), to.data(),
                     &normalizers, finite.data(),
                     state_copies.empty() ? nullptr : state_copies.data()}));
    return output;
  }

  std::vector<float> State(Slot slot) {
    std::vector<float> row(executable_->slab().row_size());
    Must(executable_->slab().Read(slot, absl::MakeSpan(row)));
    return row;
  }

  Slab& slab() { return executable_->slab(); }

 private:
  std::unique_ptr<Executable> executable_;
  std::unique_ptr<Lane> lane_;

 public:
  Normalizers normalizers;
  std::vector<uint8_t> finite;
  std::vector<float*> state_copies;
};

Graph SmallPolicy(uint64_t seed = 1) {
  return Chain({6},
               {{"standardize"},
                DenseLayer(12),
                ActivationLayer("relu"),
                GruLayer(10),
                DenseLayer(3)},
               seed);
}

TEST(BackendTable, CoversEveryLayer) {
  std::set<std::string> covered;
  for (const LayerCase& c : LayerCases()) {
    for (const Node& node : c.graph.nodes())
      covered.emplace(node.layer->type());
  }
  EXPECT_THAT(covered, testing::UnorderedElementsAreArray(LayerTypes()));
}

TEST_P(BackendTest, EachLayerMatchesTheReference) {
  Random random(1);
  for (const LayerCase& c : LayerCases()) {
    const Graph& graph = c.graph;
    for (const int64_t rows : {1, 3, 33}) {
      SCOPED_TRACE(absl::StrFormat("%s, %d rows", c.name, rows));
      ExpectMatchesReference(
          *backend_, graph,
          RandomInputs(graph, graph.states().empty() ? 1 : 3, rows, random));
    }
  }
}

TEST_P(BackendTest, OddShapesMatchTheReference) {
  Random random(8);
  for (const LayerCase& c : RandomLayerCases(1, 120)) {
    SCOPED_TRACE(c.name);
    ExpectMatchesReference(
        *backend_, c.graph,
        RandomInputs(c.graph, 1, 1 + random.Below(4), random));
  }
}

TEST_P(BackendTest, PlanesBecomePixels) {
  Random random(9);
  for (const int planes : {2, 3, 4}) {
    for (const int pixels : {3, 16, 35}) {
      const Graph graph = Described(absl::StrFormat(
          R"("inputs": [{"shape": [%d, %d]}],
             "layers": [{"type": "transpose", "axes": [1, 0]}])",
          planes, pixels));
      ExpectMatchesReference(*backend_, graph,
                             RandomInputs(graph, 1, 3, random));
    }
  }
}

TEST_P(BackendTest, RandomChainsMatchTheReference) {
  for (uint64_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    std::vector<LayerSpec> layers;
    for (int64_t count = 1 + random.Below(6); count > 0; --count) {
      const int64_t size = 1 + random.Below(70);
      const LayerSpec choices[] = {
          DenseLayer(size),
          DenseLayer(size),
          ActivationLayer(kFunctions[random.Below(std::size(kFunctions))]),
          GruLayer(size, size % 2 == 0),
          LstmLayer(size),
          {"standardize"},
          {"bound"}};
      layers.push_back(choices[random.Below(std::size(choices))]);
    }
    const Graph graph = Chain({1 + random.Below(50)}, layers, seed);
    ExpectMatchesReference(
        *backend_, graph, RandomInputs(graph, 2, 1 + random.Below(70), random));
  }
}

TEST_P(BackendTest, ActivationsHoldFromTinyToHugeInputs) {
  Tensor x{{1, 1, 0}, {0}};
  for (float size = 1e-30F; size < 1e30F;
       size *= size < 1e-3F || size > 200 ? 30 : 1.07F) {
    x.values.insert(x.values.end(), {size, -size});
  }
  x.shape[2] = std::ssize(x.values);
  const auto reference = NewReferenceBackend();
  for (const std::string function : Activation::FunctionNames()) {
    const Graph graph = Chain({x.shape[2]}, {ActivationLayer(function)});
    const auto run = [&](Backend& backend) {
      return Stepping(backend, graph)
          .Step(x.values.data(), {kInitialSlot}, {kInitialSlot});
    };
    std::vector<float> actual = run(*backend_);
    std::vector<float> expected = run(*reference);
    for (size_t i = 0; i < actual.size(); ++i) {
      if (actual[i] == expected[i] ||
          (std::isnan(actual[i]) && std::isnan(expected[i]))) {
        actual[i] = expected[i] = 0;
      }
    }
    // Near a pole, a tangent magnifies the error of its cosine.
    EXPECT_TRUE(
        AllNear(actual, expected, 5e-7, function == "tan" ? 1e-4 : 1e-6))
        << function;
  }
}

TEST_P(BackendTest, GraphsThatBranchMatchTheReference) {
  Random random(2);
  GraphBuilder builder;
  const ValueId a = Must(builder.AddInput("a", {5}));
  const ValueId b = Must(builder.AddInput("b", {9}));
  const auto add = [&](const char* name, const LayerSpec& layer, ValueId in) {
    return AddRandomNode(builder, name, layer, in, random);
  };
  add("unused", {"standardize"}, a);
  const ValueId trunk =
      add("trunk", DenseLayer(17), add("n", {"standardize"}, b));
  const ValueId memory = add("memory", LstmLayer(6), trunk);
  // A state that no layer writes: it hands back the previous input.
  const ValueId delayed =
      Must(builder.AddState("delayed", RandomTensor({5}, random)));
  Must(builder.SetNextState(delayed, a));
  for (const auto& [name, value] :
       {std::pair{"before_activation", trunk},
        {"after_activation", add("tanh", ActivationLayer("tanh"), trunk)},
        {"head", add("head", DenseLayer(2), memory)},
        {"cell", memory + 1},
        {"delayed", delayed},
        {"echo", a}}) {
    Must(builder.AddOutput(name, value));
  }
  const Graph graph = Must(std::move(builder).Build());
  ExpectMatchesReference(*backend_, graph, RandomInputs(graph, 3, 70, random));
}

TEST_P(BackendTest, StateFollowsScatteredSlots) {
  constexpr int64_t kSteps = 3;
  const Graph graph = SmallPolicy();
  Random random(3);
  Stepping stepping(*backend_, graph);
  for (const int64_t rows : {1, 3, 33, 1000}) {
    SCOPED_TRACE(rows);
    const std::vector<Tensor> inputs =
        RandomInputs(graph, kSteps, rows, random);
    std::vector<float> actual;
    std::vector<Slot> from(rows, kInitialSlot);
    for (int64_t step = 0; step < kSteps; ++step) {
      const std::vector<Slot> to = stepping.ScatteredSlots(rows, random);
      const std::vector<float> output =
          stepping.Step(&inputs[0].values[step * rows * 6], from, to);
      actual.insert(actual.end(), output.begin(), output.end());
      EXPECT_THAT(stepping.finite, testing::Each(1));
      from = to;
    }
    EXPECT_TRUE(
        AllNear(actual, RunReference(graph, inputs)[0].values, kTolerance));
  }
}

TEST_P(BackendTest, AStepLeavesTheStateThatItReadUntouched) {
  Random random(4);
  Stepping stepping(*backend_, SmallPolicy());
  const std::vector<Slot> from = stepping.ScatteredSlots(1, random);
  const std::vector<Slot> to = stepping.ScatteredSlots(1, random);
  const Tensor state = RandomTensor({10}, random);
  ASSERT_OK(stepping.slab().Write(from[0], state.values));
  const Tensor input = RandomTensor({6}, random);

  const auto first = stepping.Step(input.values.data(), from, to);
  EXPECT_TRUE(SameBits(stepping.State(from[0]), state.values));
  EXPECT_FALSE(SameBits(stepping.State(to[0]), state.values));
  EXPECT_TRUE(SameBits(stepping.Step(input.values.data(), from, to), first));
  EXPECT_FALSE(
      SameBits(stepping.Step(input.values.data(), {kInitialSlot}, to), first));
}

TEST_P(BackendTest, AStepCopiesTheStatesThatAreWantedAndNoOthers) {
  constexpr int kRows = 70;
  constexpr int kStateSize = 2 * 5 + 3;
  Random random(4);
  Stepping stepping(*backend_, Chain({6}, {LstmLayer(5), GruLayer(3)}));
  const std::vector<Slot> from(kRows, kInitialSlot);
  const std::vector<Slot> to = stepping.ScatteredSlots(kRows, random);
  for (const int wanted : {0, 1}) {
    std::vector copies(kRows, std::vector<float>(kStateSize, 42));
    stepping.state_copies.clear();
    for (int row = 0; row < kRows; ++row) {
      stepping.state_copies.push_back(row % 3 == wanted ? copies[row].data()
                                                        : nullptr);
    }
    stepping.Step(RandomTensor({kRows, 6}, random).values.data(), from, to);
    for (int row = 0; row < kRows; ++row) {
      EXPECT_TRUE(SameBits(
          copies[row], row % 3 == wanted ? stepping.State(to[row])
                                         : std::vector<float>(kStateSize, 42)))
          << row;
    }
  }
}

TEST_P(BackendTest, ASlabCopiesManyScatteredRowsEachWay) {
  constexpr int kRows = 4100;  // More than a GPU stages at once.
  Random random(4);
  Stepping stepping(*backend_, Chain({2}, {GruLayer(3)}));
  const std::vector<Slot> slots = stepping.ScatteredSlots(kRows, random);
  const std::vector<float> written = RandomTensor({kRows, 3}, random).values;
  std::vector<float> read(written.size());
  std::vector<const float*> sources;
  std::vector<float*> destinations;
  for (int row = 0; row < kRows; ++row) {
    sources.push_back(&written[3 * row]);
    destinations.push_back(&read[3 * (kRows - 1 - row)]);
  }
  ASSERT_OK(stepping.slab().WriteRows(slots, sources));
  ASSERT_OK(stepping.slab().ReadRows(std::vector(slots.rbegin(), slots.rend()),
                                     destinations));
  EXPECT_TRUE(SameBits(read, written));
}

TEST_P(BackendTest, NaNReachesTheFlagOfItsOwnRowThroughEachLayer) {
  Random random(5);
  for (const LayerCase& c : LayerCases()) {
    SCOPED_TRACE(c.name);
    const Graph& graph = c.graph;
    if (graph.inputs().size() > 1) continue;
    Stepping stepping(*backend_, graph);
    Tensor input = RandomInputs(graph, 1, 3, random)[0];
    const int64_t size = graph.size(graph.inputs()[0].value);
    // Some layers read only a part of their input.
    std::fill_n(input.values.begin() + size, c.reads_first_value ? 1 : size,
                kNaN);
    stepping.Step(input.values.data(), std::vector<Slot>(3, kInitialSlot),
                  stepping.ScatteredSlots(3, random));
    EXPECT_THAT(stepping.finite, testing::ElementsAre(1, 0, 1));
  }
}

TEST_P(BackendTest, ABadIdFailsItsRowEvenIfItsResultIsDropped) {
  const Graph graph = Described(R"("inputs": [{"shape": [2]}], "layers": [
      {"type": "embedding_lookup", "vocabulary": 4, "dim": 3},
      {"type": "slice", "axis": 0, "count": 1}])");
  Stepping stepping(*backend_, graph);
  const float ids[] = {0, 3, 0, 4, 0, -1, 0, 1.5, 3, 0};
  const std::vector<Slot> slots(5, kInitialSlot);
  stepping.Step(ids, slots, slots);
  EXPECT_THAT(stepping.finite, testing::ElementsAre(1, 0, 0, 0, 1));
}

TEST_P(BackendTest, ALoneIdWithAPositionHasTheShapeThatWasPromised) {
  const auto graph = [](const char* id_shape) {
    return Described(absl::StrFormat(R"("inputs": [{"shape": [3]}], "layers": [
        {"type": "reduce", "method": "argmax", "axes": 0}, {"type": "reshape", "shape": %s},
        {"type": "embedding_lookup", "name": "e", "vocabulary": 3, "dim": 4, "positional": "halves"},
        {"type": "slice", "axis": -1, "start": 2, "count": 2}])",
                                     id_shape));
  };
  const Tensor input{{1, 2, 3}, {0, 1, 0, 0, 0, 1}};
  EXPECT_TRUE(AllNear(RunOn(*backend_, graph("[]"), {input})[0].values,
                      RunReference(graph("[1]"), {input})[0].values, 1e-6));
}

TEST_P(BackendTest, ALayerNormThatOverflowsIsRightOrFlagged) {
  const Graph graph = Chain({2}, {{"layer_norm"}});
  const Tensor input{{1, 1, 2}, {1e20F, -1e20F}};
  const std::vector<Slot> slots(1, kInitialSlot);
  Stepping stepping(*backend_, graph);
  const std::vector<float> output =
      stepping.Step(input.values.data(), slots, slots);
  EXPECT_TRUE(stepping.finite[0] == 0 ||
              AllNear(output, RunReference(graph, {input})[0].values, 1e-5));
}

TEST_P(BackendTest, AnInfiniteStateIsFlaggedThoughTheOutputIsFinite) {
  Random random(6);
  Stepping stepping(*backend_, Chain({2}, {LstmLayer(3)}));
  const std::vector<Slot> from = stepping.ScatteredSlots(1, random);
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  ASSERT_OK(stepping.slab().Write(from[0], {0, 0, 0, 0, 0, kInfinity}));
  const float input[] = {0, 0};
  EXPECT_EQ(FindNonFinite(
                stepping.Step(input, from, stepping.ScatteredSlots(1, random))),
            std::nullopt);
  EXPECT_THAT(stepping.finite, testing::ElementsAre(0));
}

TEST_P(BackendTest, NormalizersChangeBetweenBatches) {
  const std::vector<LayerSpec> layers = {{"standardize"}, {"standardize"}};
  const Graph graphs[] = {Chain({19}, layers, 1), Chain({19}, layers, 2)};
  Random random(7);
  Stepping stepping(*backend_, graphs[0]);
  const std::vector<Tensor> inputs = RandomInputs(graphs[0], 1, 3, random);
  const std::vector<Slot> slots(3, kInitialSlot);
  for (const int which : {0, 1, 0}) {
    stepping.normalizers = Normalizers::Of(graphs[which]);
    EXPECT_TRUE(AllNear(stepping.Step(inputs[0].values.data(), slots, slots),
                        RunReference(graphs[which], inputs)[0].values,
                        kTolerance));
  }
}

TEST_P(BackendTest, LanesRunAtOnceWhileTheSlabGrows) {
  const Graph graph = Chain({3}, {LstmLayer(40), DenseLayer(2)});
  const auto executable = Must(backend_->Compile(Must(MakePlan(graph)), {}));
  std::vector<std::jthread> threads;
  for (int seed = 0; seed < 3; ++seed) {
    threads.emplace_back([&, seed] {
      Random random(seed);
      const auto inputs = RandomInputs(graph, 3, 60 + 30 * seed, random);
      const auto actual = RunSequences(*executable, inputs);
      ASSERT_OK(actual);
      EXPECT_TRUE(AllNear((*actual)[0].values,
                          RunReference(graph, inputs)[0].values, kTolerance));
    });
  }
}

}  // namespace
}  // namespace reflexd
