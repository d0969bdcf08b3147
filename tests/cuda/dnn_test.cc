// How serving uses cuDNN, and the emulator's rules for it.

#include <cmath>
#include <thread>

#include "core/cpu/cpu_backend.h"
#include "core/cuda/queue.h"
#include "core/devices/devices.h"
#include "core/layers/registry.h"
#include "core/plan/sequence.h"
#include "tests/cuda/devices.h"

namespace reflexd {
namespace {

using testing::HasSubstr;

Graph SmallVision() {
  return Chain(
      {6, 6, 2},
      {{"convolution",
        {{"filters", 4.0}, {"kernel", 3.0}, {"padding", std::string("same")}}},
       ActivationLayer("relu"),
       {"pool", {{"kernel", 2.0}}},
       {"flat"},
       DenseLayer(3)});
}

Graph SelfAttention(int64_t head_dim, const Options& options = {}) {
  GraphBuilder builder;
  Random random(1);
  const ValueId x = Must(builder.AddInput("input", {5, 6}));
  std::vector<ValueId> projections;
  for (const char* name : {"q", "k", "v"}) {
    projections.push_back(AddRandomNode(
        builder, name,
        {"multi_head_projection",
         {{"heads", 2.0}, {"head_dim", static_cast<double>(head_dim)}}},
        x, random));
  }
  Must(builder.AddOutput(
      "output",
      Must(builder.AddNode(
          {"attention", Must(MakeLayer("attention", options)), projections}))));
  return Must(std::move(builder).Build());
}

// Runs three rows, and returns the notices.
std::string ExpectServes(Backend& backend, const Graph& graph,
                         Precision precision = Precision::kFp32) {
  Random random(2);
  const std::vector<Tensor> inputs = RandomInputs(graph, 1, 3, random);
  const auto executable = MustCompile(backend, graph, precision);
  EXPECT_TRUE(AllNear(Must(RunSequences(*executable, inputs))[0].values,
                      RunReference(graph, inputs)[0].values,
                      precision == Precision::kFp32 ? 1e-5 : 4e-2));
  return executable->notices();
}

emulator::EmulatorOptions Refusing(const std::string& call, absl::Status error,
                                   int from_batch = 0) {
  return {.dnn_refusal = [=](absl::string_view name, int batch) {
    return name == call && batch >= from_batch ? error : absl::OkStatus();
  }};
}

const absl::Status kNotSupported = absl::UnimplementedError("NOT_SUPPORTED");

class CudnnServingTest : public BackendTest {
 protected:
  // The libraries decline bf16 there, so our own kernels take it.
  bool OnAT4() const {
    return backend_->description().find("T4)") != std::string::npos;
  }
};
INSTANTIATE_TEST_SUITE_P(Emulated, CudnnServingTest,
                         testing::Values(Emulated("graph", CudaPath::kGraph, 4,
                                                  4)),
                         BackendTest::Name);
INSTANTIATE_TEST_SUITE_P(Gpu, CudnnServingTest,
                         testing::Values(Gpu("graph", CudaPath::kGraph)),
                         BackendTest::Name);

TEST_P(CudnnServingTest, TakesPlainWindowsInEachPrecision) {
  for (const Precision precision : {Precision::kFp32, Precision::kTf32,
                                    Precision::kBf16, Precision::kFp16}) {
    const std::string notices =
        ExpectServes(*backend_, SmallVision(), precision);
    if (precision == Precision::kBf16 && OnAT4()) continue;
    EXPECT_EQ(notices, "");
  }
}

TEST_P(CudnnServingTest, FusesPlainAttentionAndNamesTheRest) {
  const auto notices = [&](const Graph& graph) {
    return ExpectServes(*backend_, graph, Precision::kBf16);
  };
  const std::string plain = notices(SelfAttention(16));
  if (plain.find("needs cuDNN 9.13") != std::string::npos) {
    GTEST_SKIP() << plain;
  }
  EXPECT_EQ(plain.empty(), !OnAT4()) << plain;
  EXPECT_THAT(notices(SelfAttention(5)), HasSubstr("multiple of 8"));
  EXPECT_THAT(notices(SelfAttention(8, {{"causal", true}})),
              HasSubstr("masked or causal"));
}

TEST_P(CudnnServingTest, AScoreThatOverflowsInFusedAttentionFailsItsRow) {
  const auto executable =
      MustCompile(*backend_, SelfAttention(8), Precision::kBf16);
  Fleet fleet(*executable, 2);
  std::vector<float> input(2 * 30, 1);
  input[30] = 1e30F;
  ASSERT_OK(fleet.Step(input.data()));
  EXPECT_THAT(fleet.finite, testing::ElementsAre(1, 0));
}

TEST(EmulatedCudnn, AStepIsOneGraphThatAllocatesNothing) {
  const EmulatedGpu gpu(CudaPath::kGraph, {}, 4);
  const auto executable = MustCompile(*gpu.backend, SmallVision());
  {
    Fleet fleet(*executable, 3);
    const emulator::Counters before = gpu.device->counters();
    ASSERT_OK(fleet.Step(std::vector<float>(3 * 72).data()));
    const emulator::Counters after = gpu.device->counters();
    EXPECT_EQ(after.graph_launches - before.graph_launches, 1);
    EXPECT_EQ(after.convolutions_run - before.convolutions_run, 1);
    EXPECT_EQ(after.pools_run - before.pools_run, 1);
    EXPECT_EQ(after.allocations, before.allocations);
    EXPECT_EQ(after.device_wide_waits, before.device_wide_waits);
    EXPECT_EQ(executable->bytes(), after.device_bytes);
  }
  EXPECT_EQ(executable->bytes(), gpu.device->counters().device_bytes);
}

TEST(EmulatedCudnn, LanesAndModelsThatAreAlikeShareTheirPlans) {
  const EmulatedGpu gpu(CudaPath::kGraph, {}, 8);
  const auto first = MustCompile(*gpu.backend, SmallVision());
  const auto second = MustCompile(*gpu.backend, SmallVision());
  const std::unique_ptr<Lane> lanes[] = {
      Must(first->NewLane()), Must(first->NewLane()), Must(second->NewLane())};
  EXPECT_EQ(gpu.device->counters().dnn_handles, 1);
  // A convolution and a pool, at 1, 2, 4 and 8 rows.
  EXPECT_EQ(gpu.device->counters().dnn_plans, 2 * 4);
}

TEST(EmulatedCudnn, ALoadThatRunsOutOfTimePadsToTheLargestGraph) {
  const EmulatedGpu gpu({.path = CudaPath::kGraph,
                         .max_launch_rows = 16,
                         .hang_seconds = 3600,
                         .capture_seconds = 0},
                        {});
  EXPECT_THAT(ExpectServes(*gpu.backend, SmallVision()),
              HasSubstr("over 1 rows is padded to 16"));
  EXPECT_EQ(gpu.device->counters().captures, 2);
}

TEST(EmulatedCudnn, OnlyAModelThatNeedsItMissesIt) {
  const EmulatedGpu gpu(
      CudaPath::kGraph,
      Refusing("cudnnCreate", absl::FailedPreconditionError("needs cuDNN")), 4);
  EXPECT_EQ(ExpectServes(*gpu.backend, QuadrotorShaped()), "");
  EXPECT_TRUE(
      IsError(MustCompile(*gpu.backend, SmallVision())->NewLane().status(),
              absl::StatusCode::kFailedPrecondition, {"needs cuDNN"}));
  EXPECT_THAT(ExpectServes(*gpu.backend, SelfAttention(8), Precision::kBf16),
              HasSubstr("needs cuDNN"));
  EXPECT_OK(gpu.backend->health());
}

TEST(EmulatedCudnn, ThePlacementNamesWhatItDeclined) {
  for (const auto& [call, words] :
       {std::pair{"cudnnGetConvolutionWorkspaceSize", "3 x 3 convolution"},
        {"cudnnConvolutionForward", "3 x 3 convolution"},
        {"cudnnPoolingForward", "2 x 2 pool"}}) {
    const auto open = [call = call] {
      return EmulatedGpu(CudaPath::kGraph, Refusing(call, kNotSupported, 2), 4)
          .backend;
    };
    const auto devices =
        Must(Devices::Open(DeviceChoice::kCuda, {Must(NewCpuBackend()), open}));
    EXPECT_THAT(
        Must(devices->Place(Must(MakePlan(SmallVision())), {})).reason,
        HasSubstr(absl::StrFormat("asked for; a %s runs in our own", words)));
  }
}

TEST(EmulatedCudnn, AttentionIsFusedOnlyInBf16AndWhereThatWorks) {
  const auto fused_steps = [](const emulator::EmulatorOptions& options,
                              Precision precision, const char* notice) {
    const EmulatedGpu gpu(CudaPath::kGraph, options, 4);
    const Graph graph = SelfAttention(16);
    EXPECT_THAT(ExpectServes(*gpu.backend, graph, precision),
                HasSubstr(notice));
    const auto executable = MustCompile(*gpu.backend, graph, precision);
    Fleet fleet(*executable, 1);
    const int64_t before = gpu.device->counters().attentions_run;
    Must(fleet.Step(std::vector<float>(30).data()));
    return gpu.device->counters().attentions_run - before;
  };
  constexpr Precision kBf16 = Precision::kBf16;
  EXPECT_EQ(fused_steps({}, kBf16, ""), 1);
  EXPECT_EQ(fused_steps({}, Precision::kFp32, ""), 0);
  EXPECT_EQ(fused_steps({.attention_ignores_scale = true}, kBf16, "differed"),
            0);
  for (const int batch : {1, 4}) {  // In the sample, or only in a bucket.
    EXPECT_EQ(
        fused_steps(Refusing("cudnnBackendFinalize", kNotSupported, batch),
                    kBf16, "NOT_SUPPORTED"),
        0);
  }
}

TEST(EmulatedCudnn, AnEngineDoesNotSpoilTheCapturesOfAModelThatLoads) {
  const EmulatedGpu gpu(CudaPath::kGraph, {.multiprocessors = 1}, 4);
  std::jthread training([&](const std::stop_token& stop) {
    const ops::Primitive norm = ops::BatchNorm{2, 4, 1, 0};
    do {
      const auto engine = Must(gpu.backend->NewEngine());
      std::vector<ops::Argument> x;
      for (const int size : {8, 4, 4, 8, 4, 4, 4, 4}) {
        x.push_back({Must(engine->Allocate(size)), size, size == 4});
      }
      ASSERT_OK(engine->Run(norm, {1, {&x[0], 3}, {&x[3], 5}}));
    } while (!stop.stop_requested());
  });
  for (int i = 0; i < 3; ++i) ExpectServes(*gpu.backend, SmallVision());
}

class EmulatorDnn : public testing::Test {
 protected:
  // Convolves [1, 3, 3, 2] with two 2 x 2 filters, after `change`.
  struct Call {
    cuda::ConvolutionProblem problem;
    cuda::ConvolutionData data;
    cuda::Workspace workspace;
  };

  void TearDown() override {
    dnn_.reset();
    gpu_.DestroyStream(stream_);
    gpu_.Free(memory_);
  }

  absl::Status Convolve(absl::FunctionRef<void(Call&)> change) {
    Call call{{.x = cuda::Nhwc(1, 3, 3, 2),
               .filter = {2, 2, 2, 2},
               .y = cuda::Nhwc(1, 2, 2, 2),
               .stride = {1, 1},
               .dilation = {1, 1}},
              {memory_, memory_ + 20, memory_ + 36},
              {memory_ + 44, 16}};
    change(call);
    const auto algorithms = dnn_->Algorithms(call.problem);
    RETURN_IF_ERROR(algorithms.status());
    RETURN_IF_ERROR(dnn_->Convolve(call.problem, algorithms->back().id,
                                   call.data, call.workspace));
    return gpu_.Synchronize(stream_, 0);
  }

  static testing::AssertionResult Says(const absl::Status& status,
                                       const char* words) {
    return IsError(status, absl::StatusCode::kInternal, {words});
  }

  emulator::Emulator gpu_;
  const cuda::StreamHandle stream_ = Must(gpu_.CreateStream({}));
  std::unique_ptr<cuda::Dnn> dnn_ = Must(gpu_.OpenDnn(stream_));
  float* const memory_ = static_cast<float*>(Must(gpu_.Allocate(48 * 4)));
};

TEST_F(EmulatorDnn, RefusesEachWrongPartOfAConvolution) {
  EXPECT_OK(Convolve([](Call&) {}));
  const std::pair<const char*, std::function<void(Call&)>> mistakes[] = {
      {"strides",
       [](Call& c) {
         c.problem.x.strides = {18, 9, 3, 1};
       }},
      {"size does not follow", [](Call& c) { c.problem.padding[1] = 1; }},
      {"groups", [](Call& c) { c.problem.groups = 2; }},
      {"out of range", [](Call& c) { c.problem.dilation[0] = 0; }},
      {"workspace", [](Call& c) { c.workspace.bytes = 15; }},
      {"aligned", [](Call& c) { ++c.data.x; }},
      {"null", [](Call& c) { c.data.filter = nullptr; }},
      {"overlaps", [](Call& c) { c.data.y = c.data.filter; }},
      // The last, as it loses the context.
      {"out of bounds", [](Call& c) { c.workspace.bytes = 17; }}};
  for (const auto& [words, mistake] : mistakes) {
    EXPECT_TRUE(Says(Convolve(mistake), words));
  }
}

TEST_F(EmulatorDnn, RefusesTheOtherCallsMistakes) {
  const cuda::PoolProblem pool{.x = cuda::Nhwc(1, 3, 3, 2),
                               .y = cuda::Nhwc(1, 2, 2, 2),
                               .window = {2, 2},
                               .stride = {2, 2}};
  EXPECT_TRUE(Says(dnn_->Pool(pool, memory_, memory_ + 20), "does not follow"));
  EXPECT_TRUE(
      Says(dnn_->BatchNormForward({cuda::Nhwc(1, 1, 1, 4)}), "one value"));
  EXPECT_TRUE(Says(dnn_->PlanAttention({.width = 12}).status(), "multiple of"));
  EXPECT_TRUE(Says(dnn_->Attend({.width = 8}, {}, {}), "no plan"));
  EXPECT_TRUE(Says(dnn_->RnnForward({}, {}), "weight space"));
}

TEST_F(EmulatorDnn, AFirstCallCannotBeCaptured) {
  ASSERT_OK(gpu_.BeginCapture(stream_));
  EXPECT_TRUE(Says(Convolve([](Call&) {}), "while capturing"));
  EXPECT_TRUE(Says(gpu_.EndCapture(stream_).status(), "spoiled"));
}

}  // namespace
}  // namespace reflexd
