// What holds on any device. Each test runs as "Emulated", which is no evidence
// about a GPU, and as "Gpu", which skips without one.

#include <algorithm>
#include <cmath>

#include "core/cpu/cpu_backend.h"
#include "core/devices/devices.h"
#include "core/devices/self_check.h"
#include "core/formats/checkpoint.h"
#include "core/layers/registry.h"
#include "core/plan/sequence.h"
#include "tests/cuda/devices.h"
#include "tests/support/corpus.h"

namespace reflexd {
namespace {

INSTANTIATE_TEST_SUITE_P(Emulated, BackendTest, BothEmulatedPaths(),
                         BackendTest::Name);
INSTANTIATE_TEST_SUITE_P(Gpu, BackendTest, BothGpuPaths(), BackendTest::Name);

// With each path forced.
class PathTest : public BackendTest {};
INSTANTIATE_TEST_SUITE_P(Emulated, PathTest, BothEmulatedPaths(),
                         BackendTest::Name);
INSTANTIATE_TEST_SUITE_P(Gpu, PathTest, BothGpuPaths(), BackendTest::Name);

// As it is served.
class ServingTest : public BackendTest {};
INSTANTIATE_TEST_SUITE_P(Emulated, ServingTest,
                         testing::Values(Emulated("auto", CudaPath::kAuto)),
                         BackendTest::Name);
INSTANTIATE_TEST_SUITE_P(Gpu, ServingTest,
                         testing::Values(Gpu("auto", CudaPath::kAuto)),
                         BackendTest::Name);

std::vector<float> OnCpu(const Graph& graph, const Tensor& input) {
  return RunOn(*Must(NewCpuBackend()), graph, {input})[0].values;
}

// One step of a tensor [T, B, ...], with its rows repeated up to `rows`.
std::vector<float> StepOf(const Tensor& tensor, int64_t step, int64_t rows) {
  const int64_t width =
      std::ssize(tensor.values) / tensor.shape[0] / tensor.shape[1];
  std::vector<float> values;
  for (int64_t row = 0; row < rows; ++row) {
    const float* from =
        &tensor
             .values[(step * tensor.shape[1] + row % tensor.shape[1]) * width];
    values.insert(values.end(), from, from + width);
  }
  return values;
}

TEST_P(PathTest, CorpusCasesMatchWithScatteredSlots) {
  SKIP_WITHOUT_CORPUS();
  for (const std::string& name : ServedRltoolsCases()) {
    const CorpusCase c = ReadRltoolsCase(name);
    const auto executable =
        MustCompile(*backend_, Must(LoadCheckpoint(c.model_path)).graph);
    for (const int64_t rows : {1, 3, 33, 1000}) {
      Fleet fleet(*executable, rows);
      const int64_t steps =
          std::min<int64_t>(c.input.shape[0], rows > 33 ? 3 : 10);
      for (int64_t step = 0; step < steps; ++step) {
        ASSERT_OK(fleet.Step(StepOf(c.input, step, rows).data()));
        ASSERT_TRUE(
            AllNear(fleet.output, StepOf(c.output, step, rows), c.tolerance))
            << name << ", " << rows << " rows, step " << step;
        ASSERT_EQ(std::ranges::count(fleet.finite, 1), rows);
      }
    }
  }
}

TEST_P(PathTest, RaptorStaysWithTheCpuFor500Steps) {
  SKIP_WITHOUT_CORPUS();
  const CorpusCase c = ReadRltoolsCase("raptor");
  ASSERT_EQ(c.input.shape[0], 500);
  const Graph graph = Must(LoadCheckpoint(c.model_path)).graph;
  const Tensor actual = RunOn(*backend_, graph, {c.input})[0];
  EXPECT_TRUE(AllNear(actual.values, OnCpu(graph, c.input), 1e-4));
  EXPECT_TRUE(AllNear(actual.values, c.output.values, c.tolerance));
}

TEST_P(PathTest, ABatchBeyondOneLaunchRunsInPieces) {
  const Graph graph = Chain({2}, {GruLayer(3), DenseLayer(2)});
  constexpr int64_t kRows = 2 * CudaOptions().max_launch_rows + 5;
  Random random(1);
  const Tensor input = RandomInputs(graph, 2, kRows, random)[0];
  const auto executable = MustCompile(*backend_, graph);
  Fleet fleet(*executable, kRows);
  ASSERT_OK(fleet.Step(input.values.data()));
  ASSERT_OK(fleet.Step(&input.values[kRows * 2]));
  EXPECT_TRUE(AllNear(
      fleet.output, absl::MakeConstSpan(OnCpu(graph, input)).subspan(kRows * 2),
      1e-5));
}

TEST_P(PathTest, PaddingRowsTouchNoState) {
  const auto executable = MustCompile(*backend_, QuadrotorShaped());
  Slab& slab = executable->slab();
  const auto lane = Must(executable->NewLane());
  Random random(2);
  std::vector<Slot> to(8);
  ASSERT_OK(slab.Allocate(absl::MakeSpan(to)));
  const std::vector<Slot> from(8, kInitialSlot);
  const Tensor input = RandomTensor({8, 22}, random);
  std::vector<float> output(8 * 4);
  std::vector<uint8_t> finite(8);
  const InputValues inputs = input.values;
  float* outputs = output.data();
  Batch batch{8,
              &inputs,
              &outputs,
              from.data(),
              to.data(),
              &executable->plan().normalizers,
              finite.data()};
  // This leaves eight real slots in the lane, where five rows then pad to
  // eight.
  ASSERT_OK(lane->Run(batch));
  const std::vector<float> marker(16, 42);
  for (const Slot slot : to) ASSERT_OK(slab.Write(slot, marker));
  std::ranges::fill(output, 42);
  batch.rows = 5;
  ASSERT_OK(lane->Run(batch));
  for (int row = 0; row < 8; ++row) {
    std::vector<float> state(16);
    ASSERT_OK(slab.Read(to[row], absl::MakeSpan(state)));
    EXPECT_EQ(state == marker, row >= 5) << row;
    EXPECT_EQ(output[row * 4] == 42, row >= 5) << row;
  }
}

TEST_P(PathTest, StateIsFoundInEveryChunkOfAGrownSlab) {
  const Graph graph = QuadrotorShaped();
  const auto executable = MustCompile(*backend_, graph);
  Fleet fleet(*executable, 6);  // Its graphs are captured before the growth.
  Random random(3);
  const Tensor input = RandomInputs(graph, 2, 6, random)[0];
  ASSERT_OK(fleet.Step(input.values.data()));
  for (Slot& slot : fleet.from) {
    std::vector<float> state(16);
    ASSERT_OK(executable->slab().Read(slot, absl::MakeSpan(state)));
    std::vector<Slot> more(3000);
    ASSERT_OK(executable->slab().Allocate(absl::MakeSpan(more)));
    slot = *std::ranges::max_element(more);
    ASSERT_OK(executable->slab().Write(slot, state));
  }
  ASSERT_GE(fleet.from.back() >> kSlotRowBits, 4);
  ASSERT_OK(fleet.Step(&input.values[6 * 22]));
  EXPECT_TRUE(AllNear(fleet.output,
                      absl::MakeConstSpan(OnCpu(graph, input)).subspan(6 * 4),
                      1e-5));
}

TEST_P(PathTest, TwoBatchesAreInFlightAtOnce) {
  const Graph graph = QuadrotorShaped();
  const auto executable = MustCompile(*backend_, graph);
  ASSERT_EQ(backend_->concurrency(), 2);
  Random random(4);
  const Tensor a = RandomInputs(graph, 1, 9, random)[0];
  const Tensor b = RandomInputs(graph, 1, 20, random)[0];
  Fleet first(*executable, 9);
  Fleet second(*executable, 20);
  ASSERT_OK(first.Start(a.values.data()));
  ASSERT_OK(second.Start(b.values.data()));
  ASSERT_OK(second.Finish());
  ASSERT_OK(first.Finish());
  EXPECT_TRUE(AllNear(first.output, OnCpu(graph, a), 1e-5));
  EXPECT_TRUE(AllNear(second.output, OnCpu(graph, b), 1e-5));
}

TEST_P(PathTest, AnOverflowIsNotHiddenByRelu) {
  GraphBuilder builder;
  ValueId x = Must(builder.AddInput("input", {2}));
  Random random(5);
  // Both units become infinite, and their difference NaN.
  for (const auto& [name, weights] :
       {std::pair{"sum", Tensor{{2, 2}, {4, 4, 4, 4}}},
        {"difference", Tensor{{2, 2}, {1, -1, -1, 1}}}}) {
    x = Must(builder.AddNode(
        {name,
         Must(MakeLayer("combination", {{"out", 2.0}, {"bias", false}})),
         {x},
         {{"weights", weights}}}));
    x = AddRandomNode(builder, std::string(name) + "_relu",
                      ActivationLayer("relu"), x, random);
  }
  ASSERT_OK(builder.AddOutput("output", x));
  const auto executable =
      MustCompile(*backend_, Must(std::move(builder).Build()));
  Fleet fleet(*executable, 3);
  const float input[] = {1, 2, 1e38F, 1e38F, 1e30F, 1e30F};
  ASSERT_OK(fleet.Step(input));
  EXPECT_THAT(fleet.finite, testing::ElementsAre(1, 0, 1));
}

TEST_P(PathTest, AGuardFailsItsRowThoughTheOutputIsFinite) {
  // The larger one is checked by the whole grid.
  for (const int64_t size : {3, GetParam().name == "fused" ? 300 : 9000}) {
    Plan plan = *Must(MakePlan(
        Chain({size}, {ActivationLayer("log"), ActivationLayer("sigmoid")})));
    plan.program.guards = plan.program.ops[0].outputs;
    const auto executable =
        Must(backend_->Compile(std::make_shared<Plan>(plan), {}));
    Fleet fleet(*executable, 3);
    std::vector<float> input(3 * size, 1);
    input[size] = input[2 * size - 1] = 0;
    ASSERT_OK(fleet.Step(input.data()));
    EXPECT_EQ(FindNonFinite(fleet.output), std::nullopt);
    EXPECT_THAT(fleet.finite, testing::ElementsAre(1, 0, 1));
  }
}

TEST_P(ServingTest, MediumAndLargePoliciesMatchTheCpuAtEveryKindOfBatch) {
  const LayerSpec elu = ActivationLayer("elu");
  const Graph graphs[] = {
      Chain({48}, {DenseLayer(200), elu, DenseLayer(128), elu, DenseLayer(12)}),
      Chain({48}, {GruLayer(100), DenseLayer(37), elu, DenseLayer(12)}),
      Chain({3},
            {DenseLayer(13'000), elu, DenseLayer(2)}),  // Too wide to fuse.
      Chain({750}, {DenseLayer(750), ActivationLayer("softmax")})};
  Random random(6);
  for (const Graph& graph : graphs) {
    const auto executable = MustCompile(*backend_, graph);
    const auto lane = Must(executable->NewLane());
    for (const int64_t rows : {1, 4, 5, 140}) {
      const Tensor input = RandomInputs(graph, 2, rows, random)[0];
      std::vector<float> actual(2 * rows * executable->plan().outputs[0].size);
      ASSERT_OK(RunSequences(*executable, *lane,
                             {2,
                              rows,
                              {InputValues(input.values)},
                              {actual.data()},
                              &executable->plan().normalizers}));
      EXPECT_TRUE(AllNear(actual, OnCpu(graph, input), 2e-5, 2e-5))
          << rows << " rows";
    }
  }
}

TEST_P(ServingTest, EachPrecisionIsAsNearAsItsBitsAllow) {
  const Graph graph =
      Chain({3, 21}, {DenseLayer(64), ActivationLayer("relu"), DenseLayer(5)});
  const Graph recurrent = QuadrotorShaped();
  // TF32 only permits tensor cores, so it may be as exact as fp32.
  for (const auto& [precision, least, most] :
       {std::tuple{Precision::kFp32, 0.0, 1e-5},
        {Precision::kTf32, 0.0, 1e-2},
        {Precision::kFp16, 1e-5, 5e-3},
        {Precision::kBf16, 2e-4, 4e-2}}) {
    for (const Graph& model : {graph, recurrent}) {
      SCOPED_TRACE(PrecisionName(precision));
      const double error =
          Must(SelfCheck(*MustCompile(*backend_, model, precision),
                         *Must(NewCpuBackend()), precision, 1));
      EXPECT_GT(error, least);
      EXPECT_LT(error, most);
    }
  }
}

TEST_P(ServingTest, AnActivationBeyondFp16IsFlagged) {
  const auto executable = MustCompile(
      *backend_, Chain({2}, {DenseLayer(8), ActivationLayer("relu")}),
      Precision::kFp16);
  Fleet fleet(*executable, 2);
  const float input[] = {1, 2, 1e5F, -1e5F};
  ASSERT_OK(fleet.Step(input));
  EXPECT_THAT(fleet.finite, testing::ElementsAre(1, 0));
}

}  // namespace
}  // namespace reflexd
