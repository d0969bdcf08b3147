#include "core/plan/plan.h"

#include <set>

#include "core/cpu/cpu_backend.h"
#include "core/plan/arena.h"
#include "core/plan/sequence.h"
#include "tests/core/backends/layer_cases.h"
#include "tests/support/graphs.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

TEST(ArenaLayout, AlignsAndReusesTheLowestGap) {
  ArenaLayout arena(16);
  EXPECT_EQ(arena.Reserve(17), 0);
  EXPECT_EQ(arena.Reserve(1), 32);
  arena.Release(0);
  EXPECT_EQ(arena.Reserve(33), 48);
  EXPECT_EQ(arena.Reserve(16), 0);
  EXPECT_EQ(arena.Reserve(16), 16);
  EXPECT_EQ(arena.peak(), 96);
}

TEST(MakePlan, FusesOneElementwiseActivationIntoACombination) {
  const auto plan = Must(MakePlan(Chain(
      {3}, {DenseLayer(4), ActivationLayer("relu"), ActivationLayer("tanh"),
            DenseLayer(4), ActivationLayer("softmax")})));
  const std::vector<ops::Op>& steps = plan->program.ops;
  ASSERT_EQ(steps.size(), 4);
  EXPECT_EQ(steps[0].As<ops::Dense>()->f.function, Function::kRelu);
  EXPECT_EQ(steps[2].As<ops::Dense>()->f.function, Function::kIdentity);
}

TEST(MakePlan, AResidualBlockWithBatchNormsBecomesItsTwoConvolutions) {
  const auto plan = Must(MakePlan(Described(R"(
      "inputs": [{"shape": [5, 5, 4]}], "layers": [
      {"type": "convolution", "filters": 4, "kernel": 3, "padding": 1},
      {"type": "batch_norm", "activation": "relu"}, {"type": "dropout", "rate": 0.5},
      {"type": "convolution", "filters": 4, "kernel": 3, "padding": 1},
      {"type": "batch_norm", "name": "main"},
      {"type": "add", "inputs": ["input", "main"], "activation": "relu"}])")));
  ASSERT_EQ(plan->program.ops.size(), 2);
  EXPECT_TRUE(plan->program.ops[1].As<ops::Convolution>()->residual);
  // The two results, and nothing for a backward pass.
  EXPECT_EQ(plan->arena_size, 2 * 112);
}

TEST(MakePlan, KeepsASharedResultUnfusedAndDropsDeadNodes) {
  Random random(1);
  GraphBuilder builder;
  const ValueId x = Must(builder.AddInput("x", {3}));
  const ValueId dense =
      AddRandomNode(builder, "dense", DenseLayer(4), x, random);
  const ValueId relu =
      AddRandomNode(builder, "relu", ActivationLayer("relu"), dense, random);
  const ValueId dead =
      AddRandomNode(builder, "dead", DenseLayer(4), relu, random);
  AddRandomNode(builder, "also dead", DenseLayer(4), dead, random);
  Must(builder.AddOutput("raw", dense));
  Must(builder.AddOutput("y", relu));
  const auto plan = Must(MakePlan(Must(std::move(builder).Build())));
  ASSERT_EQ(plan->program.ops.size(), 2);
  EXPECT_EQ(plan->program.ops[0].As<ops::Dense>()->f.function,
            Function::kIdentity);
  EXPECT_EQ(plan->program.ops[1].node->name, "relu");
}

TEST(MakePlan, ADeepChainNeedsRoomForTwoValues) {
  const Graph graph = Chain({32}, std::vector<LayerSpec>(20, DenseLayer(32)));
  EXPECT_EQ(Must(MakePlan(graph))->arena_size, 64);
}

Graph RandomBranchingGraph(Random& random) {
  GraphBuilder builder;
  std::vector<ValueId> values = {Must(builder.AddInput("x", {5}))};
  const auto any = [&] { return values[random.Below(std::ssize(values))]; };
  for (int i = 0; i < 12; ++i) {
    const int64_t size = 1 + random.Below(40);
    const LayerSpec kinds[] = {
        DenseLayer(size), GruLayer(size), LstmLayer(size), {"standardize"}};
    values.push_back(AddRandomNode(builder, std::to_string(i),
                                   kinds[random.Below(4)], any(), random));
  }
  for (const char* name : {"a", "b", "c"}) Must(builder.AddOutput(name, any()));
  return Must(std::move(builder).Build());
}

TEST(MakePlan, NoValueIsOverwrittenWhileItIsNeeded) {
  Random random(2);
  for (int round = 0; round < 50; ++round) {
    const auto plan = Must(MakePlan(RandomBranchingGraph(random)));
    const ops::Program& program = plan->program;
    std::vector<ops::BufferId> owners(plan->arena_size, -1);
    const auto write = [&](ops::BufferId id) {
      const ops::Buffer& place = program.buffers[id];
      ASSERT_EQ(place.offset % kArenaAlignment, 0);
      ASSERT_LE(place.offset + place.size, plan->arena_size);
      std::fill_n(owners.begin() + place.offset, place.size, id);
    };
    const auto read = [&](ops::BufferId id) {
      const ops::Buffer& place = program.buffers[id];
      if (place.kind != ops::Buffer::Kind::kValue) return;
      const auto first = owners.begin() + place.offset;
      EXPECT_EQ(std::count(first, first + place.size, id), place.size);
    };
    for (const ops::Carry& state : program.states) write(state.current);
    for (const ops::Op& op : program.ops) {
      // Writing first also catches an output that overlaps an input.
      std::ranges::for_each(op.outputs, write);
      std::ranges::for_each(op.inputs, read);
    }
    std::ranges::for_each(program.outputs, read);
    for (const ops::Carry& state : program.states) read(state.next);
  }
}

TEST(Slab, GrowsWithoutMovingOrRepeatingRows) {
  const std::vector<float> initial = {1, 2, 3, 4};
  const auto slab = Must(HostSlab::Create(initial));
  const float* first = slab->row(kInitialSlot);
  std::vector<Slot> slots(20'000);
  for (Slot& slot : slots) {
    ASSERT_OK(slab->Allocate({&slot, 1}));
    ASSERT_OK(slab->Write(slot, std::vector<float>(4, &slot - slots.data())));
  }
  for (size_t i = 0; i < slots.size(); ++i)
    ASSERT_EQ(slab->row(slots[i])[3], i);
  EXPECT_EQ(slab->row(kInitialSlot), first);
  EXPECT_TRUE(SameBits({first, 4}, initial));

  const int64_t bytes = slab->bytes();
  EXPECT_LE(bytes, 20'001 * 16 * 3 / 2);
  slab->Free(slots);
  ASSERT_OK(slab->Allocate(absl::MakeSpan(slots)));
  EXPECT_EQ(slab->bytes(), bytes);
}

// Has room for a fixed number of rows, each so large that a chunk can be one.
class SmallSlab final : public Slab {
 public:
  explicit SmallSlab(int64_t rows) : Slab(1 << 20), left_(rows) {
    Must(Initialize({}));
  }
  absl::Status ReadRows(absl::Span<const Slot>,
                        absl::Span<float* const>) const override {
    return {};
  }
  absl::Status WriteRows(absl::Span<const Slot>,
                         absl::Span<const float* const>) override {
    return {};
  }

 private:
  absl::Status AddChunk(int /*chunk*/, int64_t rows) override {
    if (rows > left_) return absl::ResourceExhaustedError("full");
    left_ -= rows;
    return absl::OkStatus();
  }

  int64_t left_;
};

TEST(Slab, UsesTheLastOfItsMemoryAndThenTakesNothing) {
  SmallSlab slab(100);
  std::vector<Slot> slots(99);
  for (Slot& slot : slots) ASSERT_OK(slab.Allocate({&slot, 1}));
  EXPECT_EQ(std::set<Slot>(slots.begin(), slots.end()).size(), 99);
  slab.Free({slots[0], slots[1], kInitialSlot});
  EXPECT_TRUE(IsError(slab.Allocate({slots.data(), 3}),
                      absl::StatusCode::kResourceExhausted));
  EXPECT_OK(slab.Allocate({slots.data(), 2}));
}

class RunSequencesTest : public testing::Test {
 protected:
  std::unique_ptr<Executable> Compile(const Graph& graph) {
    return Must(backend_->Compile(Must(MakePlan(graph)), {}));
  }

  std::unique_ptr<Backend> backend_ = Must(NewCpuBackend());
  Random random_{3};
};

TEST_F(RunSequencesTest, RowsBeyondOneBatchRunAsTheyDoAlone) {
  constexpr int64_t kSteps = 3;
  constexpr int64_t kRows = 5000;
  const Graph graph = Chain({1}, {GruLayer(3), DenseLayer(1)});
  const auto executable = Compile(graph);
  const auto inputs = RandomInputs(graph, kSteps, kRows, random_);
  const Tensor all = Must(RunSequences(*executable, inputs))[0];
  const auto column = [](const Tensor& tensor, int64_t row) {
    const auto& x = tensor.values;
    return Tensor{{kSteps, 1, 1}, {x[row], x[kRows + row], x[2 * kRows + row]}};
  };
  for (const int64_t row : {0, 4095, 4096, 4999}) {
    EXPECT_EQ(Must(RunSequences(*executable, {column(inputs[0], row)}))[0],
              column(all, row));
  }
  const int64_t bytes = executable->slab().bytes();
  ASSERT_OK(RunSequences(*executable, inputs));
  EXPECT_EQ(executable->slab().bytes(), bytes);  // The slots came back.
}

TEST_F(RunSequencesTest, RefusesWrongShapesAndNamesANonFiniteResult) {
  const auto executable = Compile(Chain({1}, {DenseLayer(1)}));
  EXPECT_TRUE(IsInvalid(RunSequences(*executable, {}), {"1 inputs"}));
  EXPECT_TRUE(IsInvalid(RunSequences(*executable, {Tensor::Filled({1}, 0)}),
                        {"step and row"}));
  EXPECT_TRUE(
      IsInvalid(RunSequences(*executable, {Tensor::Filled({2, 3, 4}, 0)}),
                {"[2, 3, 1]", "[2, 3, 4]"}));
  Tensor input = Tensor::Filled({2, 3, 1}, 0);
  input.values[5] = INFINITY;
  EXPECT_TRUE(IsError(RunSequences(*executable, {input}).status(),
                      absl::StatusCode::kOutOfRange, {"row 2 at step 1"}));
}

TEST_F(RunSequencesTest, StopsWhenAsked) {
  const auto executable = Compile(Chain({1}, {GruLayer(1)}));
  const std::vector<float> input(4, 1);
  std::vector<float> output(4, 9);
  const InputValues inputs[] = {input};
  float* outputs[] = {output.data()};
  int calls = 0;
  const Sequences sequences{.steps = 4,
                            .rows = 1,
                            .inputs = inputs,
                            .outputs = outputs,
                            .normalizers = &executable->plan().normalizers,
                            .keep_going = [&] {
                              return ++calls > 2 ? absl::CancelledError()
                                                 : absl::OkStatus();
                            }};
  EXPECT_TRUE(absl::IsCancelled(
      RunSequences(*executable, *Must(executable->NewLane()), sequences)));
  EXPECT_NE(output[1], 9);
  EXPECT_EQ(output[2], 9);
}

}  // namespace
}  // namespace reflexd
