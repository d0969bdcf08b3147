// Where a model is placed, with made-up devices and a made-up clock.

#include <cmath>

#include "core/cpu/cpu_backend.h"
#include "core/devices/devices.h"
#include "core/devices/jumps.h"
#include "core/layers/registry.h"
#include "tests/cuda/support.h"

namespace reflexd {
namespace {

using absl::StatusCode;
using testing::HasSubstr;

// The CPU backend under another name, with a cost and perhaps a flaw.
struct FakeDevice {
  std::string name;
  StepCost cost;
  std::function<void(const Batch&)> sabotage;
  absl::Status compile_error;
  absl::Status health;
  int64_t most_rows = 0;
};

class FakeLane final : public Lane {
 public:
  FakeLane(std::unique_ptr<Lane> real, FakeDevice& device, double& now)
      : real_(std::move(real)), device_(device), now_(now) {}

  absl::Status Start(const Batch& batch) override {
    RETURN_IF_ERROR(real_->Run(batch));
    now_ += device_.cost.At(batch.rows);
    device_.most_rows = std::max(device_.most_rows, batch.rows);
    if (device_.sabotage) device_.sabotage(batch);
    return absl::OkStatus();
  }
  absl::Status Finish() override { return absl::OkStatus(); }

 private:
  std::unique_ptr<Lane> real_;
  FakeDevice& device_;
  double& now_;
};

class FakeExecutable final : public Executable {
 public:
  FakeExecutable(std::unique_ptr<Executable> real, FakeDevice& device,
                 double& now)
      : real_(std::move(real)), device_(device), now_(now) {}

  const Plan& plan() const override { return real_->plan(); }
  Slab& slab() override { return real_->slab(); }
  int64_t bytes() const override { return real_->bytes(); }
  absl::StatusOr<std::unique_ptr<Lane>> NewLane() override {
    return std::make_unique<FakeLane>(Must(real_->NewLane()), device_, now_);
  }

 private:
  std::unique_ptr<Executable> real_;
  FakeDevice& device_;
  double& now_;
};

class FakeBackend final : public Backend {
 public:
  FakeBackend(FakeDevice& device, double& now) : device_(device), now_(now) {}

  std::string description() const override { return device_.name; }
  int concurrency() const override { return 1; }
  absl::Status health() const override { return device_.health; }
  absl::StatusOr<std::unique_ptr<Executable>> Compile(
      std::shared_ptr<const Plan> plan, const CompileOptions&) override {
    RETURN_IF_ERROR(device_.compile_error);
    return std::make_unique<FakeExecutable>(Must(real_->Compile(plan, {})),
                                            device_, now_);
  }

  absl::StatusOr<std::unique_ptr<Engine>> NewEngine() override {
    return real_->NewEngine();
  }

 private:
  const std::unique_ptr<Backend> real_ = Must(NewCpuBackend());
  FakeDevice& device_;
  double& now_;
};

// One dense layer to one unit, and then `function`.
Graph OneUnit(const Tensor& weights, const std::string& function) {
  GraphBuilder builder;
  Random random(1);
  const ValueId sum = Must(builder.AddNode(
      {"sum",
       Must(MakeLayer("combination", {{"out", 1.0}, {"bias", false}})),
       {Must(builder.AddInput("input", {weights.shape[1]}))},
       {{"weights", weights}}}));
  Must(builder.AddOutput(
      "output",
      AddRandomNode(builder, "f", ActivationLayer(function), sum, random)));
  return Must(std::move(builder).Build());
}

class PlacementTest : public testing::Test {
 protected:
  absl::Status Open(DeviceChoice choice, bool gpu_seems_present = true) {
    const auto open_gpu = [this]() -> absl::StatusOr<std::unique_ptr<Backend>> {
      ++opens_;
      RETURN_IF_ERROR(open_error_);
      return std::make_unique<FakeBackend>(gpu_, now_);
    };
    ASSIGN_OR_RETURN(
        devices_,
        Devices::Open(choice,
                      {std::make_unique<FakeBackend>(cpu_, now_), open_gpu,
                       gpu_seems_present, [this] { return now_; }}));
    return absl::OkStatus();
  }

  absl::StatusOr<Placement> Place(const PlacementOptions& options = {},
                                  const Graph& graph = QuadrotorShaped()) {
    return devices_->Place(Must(MakePlan(graph)), options);
  }

  // They take equally long at 10 rows.
  FakeDevice cpu_{"fake cpu", {1e-6, 1e-6}};
  FakeDevice gpu_{"fake gpu", {10e-6, 0.1e-6}};
  double now_ = 0;
  int opens_ = 0;
  absl::Status open_error_;
  std::unique_ptr<Devices> devices_;
};

TEST_F(PlacementTest, AutoPicksTheFasterDeviceAtTheExpectedBatch) {
  ASSERT_OK(Open(DeviceChoice::kAuto));
  const Placement one = Must(Place());
  EXPECT_EQ(one.backend->description(), "fake cpu");
  EXPECT_EQ(one.reason,
            "faster at batch size 1: 2.0 us on the CPU, 10.1 us on the GPU");
  EXPECT_EQ(one.measured_error, std::nullopt);
  EXPECT_NEAR(one.seconds_per_row, 1e-6, 1e-12);

  EXPECT_EQ(Must(Place({.expected_batch = 9})).device, DeviceChoice::kCpu);
  const Placement many = Must(Place({.expected_batch = 11}));
  EXPECT_EQ(many.device, DeviceChoice::kCuda);
  EXPECT_EQ(many.backend->description(), "fake gpu");
  EXPECT_NEAR(many.seconds_per_batch, 10e-6, 1e-12);
  EXPECT_NEAR(many.seconds_per_row, 0.1e-6, 1e-12);
  EXPECT_LT(many.measured_error.value(), 1e-5);
  EXPECT_EQ(opens_, 1);
}

TEST_F(PlacementTest, AModelsOwnChoiceWins) {
  ASSERT_OK(Open(DeviceChoice::kCpu));
  EXPECT_EQ(Must(Place({.expected_batch = 1000})).device, DeviceChoice::kCpu);
  EXPECT_EQ(opens_, 0);
  const Placement forced = Must(
      Place({.device = DeviceChoice::kCuda, .precision = Precision::kBf16}));
  EXPECT_EQ(forced.device, DeviceChoice::kCuda);
  EXPECT_EQ(forced.reason, "asked for");
  EXPECT_EQ(forced.precision, Precision::kBf16);
}

TEST_F(PlacementTest, AutoLoadsNothingWhereNoGpuSeemsPresent) {
  ASSERT_OK(Open(DeviceChoice::kAuto, false));
  const Placement placement = Must(Place({.precision = Precision::kTf32}));
  EXPECT_EQ(placement.reason, "no GPU was found");
  EXPECT_EQ(placement.precision, Precision::kFp32);
  EXPECT_EQ(opens_, 0);
}

TEST_F(PlacementTest, TheCpuReportsTheErrorOfSixteenBitsOrRulesThemOut) {
  devices_ = Must(Devices::Open(DeviceChoice::kCpu, 1));
  const Graph graph = Chain({128}, {DenseLayer(128)});
  const Placement narrow = Must(Place({.precision = Precision::kFp16}, graph));
  EXPECT_EQ(narrow.precision, Precision::kFp16);
  EXPECT_GT(narrow.measured_error, 1e-5);
  EXPECT_LT(narrow.measured_error, 1e-2);

  const Graph huge = Must(graph.WithNode(
      0, graph.nodes()[0].layer,
      {std::vector<float>(128 * 128, 1e5), std::vector<float>(128)}));
  const Placement exact = Must(Place({.precision = Precision::kFp16}, huge));
  EXPECT_EQ(exact.precision, Precision::kFp32);
  EXPECT_THAT(exact.reason, testing::HasSubstr("fp16 weights were ruled out"));
}

TEST_F(PlacementTest, AutoSaysWhyTheFasterCpuRuledSixteenBitsOut) {
  ASSERT_OK(Open(DeviceChoice::kAuto));
  cpu_.sabotage = [](const Batch& batch) { batch.outputs[0][0] += 1; };
  EXPECT_THAT(Must(Place({.precision = Precision::kFp16})).reason,
              testing::ContainsRegex("^faster at .*; fp16 weights were ruled"));
}

TEST_F(PlacementTest, AutoFallsBackWithTheCauseWhereCudaRefuses) {
  open_error_ = absl::UnavailableError("no driver");
  EXPECT_TRUE(IsError(Open(DeviceChoice::kCuda),
                      StatusCode::kFailedPrecondition, {"no driver", "'cpu'"}));
  ASSERT_OK(Open(DeviceChoice::kAuto));
  const auto expect_fallback = [&](StatusCode code, const std::string& cause) {
    const Placement placement = Must(Place({.expected_batch = 1000}));
    EXPECT_EQ(placement.device, DeviceChoice::kCpu);
    EXPECT_THAT(placement.reason, HasSubstr(cause));
    EXPECT_TRUE(IsError(Place({.device = DeviceChoice::kCuda}).status(), code,
                        {cause}));
  };
  expect_fallback(StatusCode::kFailedPrecondition, "no driver");
  open_error_ = absl::OkStatus();
  gpu_.compile_error = absl::ResourceExhaustedError("out of memory");
  expect_fallback(StatusCode::kResourceExhausted, "out of memory");
  gpu_.compile_error = absl::OkStatus();
  gpu_.sabotage = [](const Batch& batch) { batch.outputs[0][0] += 1; };
  expect_fallback(StatusCode::kFailedPrecondition, "self-check failed");
}

TEST_F(PlacementTest, TheSelfCheckRefusesEachKindOfMismatch) {
  ASSERT_OK(Open(DeviceChoice::kCuda));
  const auto last = [](const Batch& batch) -> float& {
    return batch.outputs[0][batch.rows * 4 - 1];
  };
  const std::pair<const char*, std::function<void(const Batch&)>> flaws[] = {
      {"size 1: output 'output'", [&](const Batch& b) { last(b) += 1e-3F; }},
      {"size 1: output", [&](const Batch& b) { last(b) = NAN; }},
      {"size 1: a result is not finite", [](const Batch& b) { *b.finite = 0; }},
      {"size 1: output",  // Only once there is state.
       [&](const Batch& b) { last(b) += *b.from != kInitialSlot ? 1 : 0; }},
      {"size 300:", [&](const Batch& b) { last(b) += b.rows > 200 ? 1 : 0; }},
      {"size 77:", [&](const Batch& b) { last(b) += b.rows == 77 ? 1 : 0; }}};
  for (const auto& [words, flaw] : flaws) {
    gpu_.sabotage = flaw;
    EXPECT_TRUE(IsError(Place({.expected_batch = 77}).status(),
                        StatusCode::kFailedPrecondition,
                        {"self-check", words}));
  }
}

TEST_F(PlacementTest, TheSelfCheckRunsASingleRowOfAStatelessModel) {
  ASSERT_OK(Open(DeviceChoice::kCuda));
  gpu_.sabotage = [](const Batch& b) {
    b.outputs[0][0] += b.rows == 1 ? 1 : 0;
  };
  EXPECT_TRUE(IsError(Place({}, Chain({3}, {DenseLayer(2)})).status(),
                      StatusCode::kFailedPrecondition, {"size 1:"}));
}

TEST_F(PlacementTest, TheSelfCheckAcceptsHonestModelsOfAnyScale) {
  ASSERT_OK(Open(DeviceChoice::kCuda));
  Random random(2);
  const Graph huge = OneUnit(RandomTensor({1, 500}, random, 1e9F), "identity");
  EXPECT_GT(Must(Place({}, huge)).measured_error.value(), 1);
  EXPECT_OK(Place({}, OneUnit(RandomTensor({1, 500}, random, 3e38F), "relu")));
  for (int i = 0; i < 50; ++i) {
    EXPECT_OK(Place({}, OneUnit(RandomTensor({1, 300}, random, 30), "tanh")));
  }
}

TEST_F(PlacementTest, TheSelfCheckOfALargeModelIsAgainstTheCpu) {
  ASSERT_OK(Open(DeviceChoice::kCuda));
  ASSERT_OK(Place());
  EXPECT_EQ(cpu_.most_rows, 0);
  const Graph large = Chain({200'000}, {ActivationLayer("relu")});
  ASSERT_OK(Place({}, large));
  EXPECT_EQ(cpu_.most_rows, 7);
  gpu_.sabotage = [](const Batch& batch) { batch.outputs[0][0] += 0.01F; };
  EXPECT_TRUE(IsError(Place({}, large).status(),
                      StatusCode::kFailedPrecondition, {"self-check"}));
}

const LayerSpec kArgMax = {
    "reduce", {{"method", std::string("argmax")}, {"keep_axes", true}}};

TEST_F(PlacementTest, TheSelfCheckLetsAnArgmaxTipNowAndThen) {
  ASSERT_OK(Open(DeviceChoice::kCuda));
  const Graph graph = Chain({8}, {DenseLayer(6), kArgMax});
  const auto tip_one_in = [&](int period) {
    gpu_.sabotage = [period, seen = 0](const Batch& batch) mutable {
      for (int64_t row = 0; row < batch.rows; ++row) {
        if (++seen % period == 0) ++batch.outputs[0][row];
      }
    };
    return Place({.precision = Precision::kBf16}, graph);
  };
  EXPECT_EQ(Must(tip_one_in(7)).measured_error, 0);
  EXPECT_TRUE(IsError(tip_one_in(2).status(), StatusCode::kFailedPrecondition,
                      {"self-check"}));
}

TEST(OutputsThatJump, AreThoseBehindAStepInAComputedValue) {
  const auto jumps = [](const std::vector<LayerSpec>& layers) -> bool {
    return OutputsThatJump(Must(MakePlan(Chain({4}, layers)))->program)[0];
  };
  const LayerSpec round = ActivationLayer("round");
  EXPECT_FALSE(jumps({DenseLayer(3), ActivationLayer("relu"), GruLayer(2)}));
  EXPECT_FALSE(jumps({round, kArgMax, DenseLayer(3)}));
  EXPECT_TRUE(jumps({DenseLayer(3), kArgMax, DenseLayer(3)}));
  EXPECT_TRUE(jumps({DenseLayer(3), round}));

  // Only a later step's output sees it.
  GraphBuilder builder;
  Random random(1);
  const ValueId x = Must(builder.AddInput("input", {4}));
  const ValueId delayed = Must(builder.AddState("s", Tensor::Filled({4}, 0)));
  const ValueId sum = AddRandomNode(builder, "sum", DenseLayer(4), x, random);
  Must(builder.SetNextState(
      delayed, AddRandomNode(builder, "round", round, sum, random)));
  Must(builder.AddOutput("sum", sum));
  Must(builder.AddOutput("delayed", delayed));
  EXPECT_THAT(OutputsThatJump(
                  Must(MakePlan(Must(std::move(builder).Build())))->program),
              testing::ElementsAre(false, true));
}

TEST_F(PlacementTest, CheckingAndTimingStayBoundedForAnyExpectedBatch) {
  ASSERT_OK(Open(DeviceChoice::kAuto));
  EXPECT_TRUE(IsInvalid(Place({.expected_batch = 0}), {"expected batch"}));
  const Placement placement = Must(Place({.expected_batch = int64_t{1} << 60},
                                         Chain({100'000}, {{"bound"}})));
  EXPECT_EQ(placement.device, DeviceChoice::kCuda);
  EXPECT_LT(gpu_.most_rows, 100);
}

TEST_F(PlacementTest, HealthIsThatOfTheGpu) {
  ASSERT_OK(Open(DeviceChoice::kCuda));
  EXPECT_OK(devices_->health());
  gpu_.health = absl::UnavailableError("lost");
  EXPECT_EQ(devices_->health(), gpu_.health);
}

TEST_F(PlacementTest, AFailedGpuNeedsARestartOnlyWhileItHoldsAModel) {
  ASSERT_OK(Open(DeviceChoice::kAuto));
  const Placement on_cpu = Must(Place({}));
  std::optional<Placement> on_gpu = Must(Place({DeviceChoice::kCuda}));
  ASSERT_EQ(on_cpu.device, DeviceChoice::kCpu);
  gpu_.health = absl::UnavailableError("lost");
  EXPECT_EQ(devices_->health(), gpu_.health);
  on_gpu.reset();
  EXPECT_OK(devices_->health());
  EXPECT_EQ(devices_->gpu_health(), gpu_.health);

  EXPECT_THAT(Must(Place({.expected_batch = 1000})).reason, HasSubstr("lost"));
  EXPECT_EQ(Place({DeviceChoice::kCuda}).status(), gpu_.health);
  EXPECT_EQ(Must(devices_->ForTraining({}, 1e12))->description(), "fake cpu");
}

TEST(EmulatedModule, LoadsAndSaysWhatItIs) {
  const auto backend = Must(OpenCudaModule(EmulatedModule()));
  EXPECT_THAT(backend->description(), HasSubstr("emulated"));
  const Graph graph = QuadrotorShaped();
  Random random(3);
  const std::vector<Tensor> inputs = RandomInputs(graph, 2, 3, random);
  EXPECT_TRUE(AllNear(RunOn(*backend, graph, inputs)[0].values,
                      RunReference(graph, inputs)[0].values, 1e-5));
}

TEST(CudaModule, AMissingOrForeignFileIsAClearError) {
  const TempDir folder;
  EXPECT_TRUE(IsError(OpenCudaModule(folder.path() + "/none.so").status(),
                      StatusCode::kUnavailable,
                      {"none.so", "build with CUDA"}));
  EXPECT_TRUE(IsError(OpenCudaModule(folder.Write("text.so", "text")).status(),
                      StatusCode::kFailedPrecondition, {"text.so"}));
}

TEST(CudaModule, NamesTheMissingDriver) {
  if (GpuSeemsPresent()) GTEST_SKIP() << "this machine has a driver";
  if (!std::filesystem::exists(RealModule())) GTEST_SKIP() << "no CUDA build";
  EXPECT_TRUE(IsError(OpenCudaModule(RealModule()).status(),
                      StatusCode::kUnavailable, {"NVIDIA driver"}));
}

}  // namespace
}  // namespace reflexd
