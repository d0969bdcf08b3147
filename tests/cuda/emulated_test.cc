// What only the emulator can show of the backend: what a step does to the
// device, what happens when the device fails, and that wrong kernels are
// caught.

#include <atomic>
#include <future>
#include <thread>

#include "core/cpu/cpu_backend.h"
#include "core/devices/self_check.h"
#include "core/formats/json.h"
#include "core/plan/sequence.h"
#include "tests/cuda/support.h"

namespace reflexd {
namespace {

using absl::StatusCode;
using emulator::Counters;

class EmulatedPath : public testing::TestWithParam<CudaPath> {
 protected:
  bool fused() const { return GetParam() == CudaPath::kFused; }

  const Graph graph_ = QuadrotorShaped();
  Random random_{1};
  const Tensor input_ = RandomInputs(graph_, 1, 33, random_)[0];
  const std::vector<float> expected_ = RunReference(graph_, {input_})[0].values;
};

INSTANTIATE_TEST_SUITE_P(Emulated, EmulatedPath,
                         testing::Values(CudaPath::kFused, CudaPath::kGraph),
                         [](const auto& info) {
                           return info.index == 0 ? "fused" : "graph";
                         });

TEST_P(EmulatedPath, AStepIsOneLaunchAndMovesOnlyItsOwnRows) {
  const EmulatedGpu gpu(GetParam());
  const auto executable = MustCompile(*gpu.backend, graph_);
  Fleet fleet(*executable, 33);
  const Counters before = gpu.device->counters();
  ASSERT_OK(fleet.Start(input_.values.data()));
  EXPECT_EQ(gpu.device->counters().kernels_run, before.kernels_run);
  ASSERT_OK(fleet.Finish());
  const Counters after = gpu.device->counters();

  EXPECT_TRUE(AllNear(fleet.output, expected_, 1e-5));
  EXPECT_EQ(after.allocations, before.allocations);
  EXPECT_EQ(after.captures, before.captures);
  EXPECT_EQ(after.device_wide_waits, before.device_wide_waits);
  EXPECT_EQ(after.kernel_launches - before.kernel_launches, fused() ? 1 : 0);
  EXPECT_EQ(after.graph_launches - before.graph_launches, fused() ? 0 : 1);
  // In a graph: fetch, three products, gates, a product, store.
  EXPECT_EQ(after.kernels_run - before.kernels_run, fused() ? 1 : 3);
  EXPECT_EQ(after.products_run - before.products_run, fused() ? 0 : 4);
  // Observations, two slots and a flag go out, and actions and a flag come
  // back. Each of the 16 blocks of a graph's first kernel also reads the row
  // count.
  EXPECT_EQ(after.bytes_to_device - before.bytes_to_device,
            33 * ((22 + 2) * 4 + 1) + (fused() ? 0 : 16 * 4));
  EXPECT_EQ(after.bytes_to_host - before.bytes_to_host, 33 * (4 * 4 + 1));
}

TEST_P(EmulatedPath, AUint8PortCrossesTheBusAsBytes) {
  const EmulatedGpu gpu(GetParam());
  const auto compile = [&](const char* dtype) {
    return MustCompile(*gpu.backend,
                       Must(ReadJson(absl::StrFormat(
                                R"({"inputs": [{"shape": [998], "dtype": "%s"}],
                                "layers": [{"type": "slice", "count": 2}]})",
                                dtype)))
                           .graph);
  };
  std::vector<float> pixels(3 * 998, 255);
  const auto bytes_of_a_step = [&](const char* dtype) {
    const auto executable = compile(dtype);
    Fleet fleet(*executable, 3);
    const int64_t before = gpu.device->counters().bytes_to_device;
    Must(fleet.Step(pixels.data()));
    EXPECT_THAT(fleet.output, testing::Each(255));
    return gpu.device->counters().bytes_to_device - before;
  };
  // Each row is padded to whole words.
  EXPECT_EQ(bytes_of_a_step("float32") - bytes_of_a_step("uint8"),
            3 * (4 * 998 - 1000));

  const auto executable = compile("uint8");
  Fleet fleet(*executable, 3);
  pixels.back() = 0.5;
  EXPECT_TRUE(IsInvalid(fleet.Step(pixels.data()), {"whole numbers"}));
  pixels.back() = 0;
  EXPECT_OK(fleet.Step(pixels.data()));
}

TEST_P(EmulatedPath, NormalizersCrossTheBusOnlyWhenTheirIdChanges) {
  const EmulatedGpu gpu(GetParam());
  const auto executable = MustCompile(*gpu.backend, graph_);
  Fleet fleet(*executable, 1);
  const auto bytes_of_a_step = [&] {
    const int64_t before = gpu.device->counters().bytes_to_device;
    Must(fleet.Step(input_.values.data()));
    return gpu.device->counters().bytes_to_device - before;
  };
  const int64_t plain = bytes_of_a_step();
  fleet.normalizers = Normalizers::Of(graph_);
  EXPECT_EQ(bytes_of_a_step(), plain + 2 * 22 * 4);
  EXPECT_EQ(bytes_of_a_step(), plain);
}

TEST_P(EmulatedPath, TilesOfAnH100MatchTheReference) {
  const EmulatedGpu gpu(GetParam(), {.multiprocessors = 132}, 1024);
  const std::vector<Tensor> inputs = RandomInputs(graph_, 2, 601, random_);
  EXPECT_TRUE(AllNear(RunOn(*gpu.backend, graph_, inputs)[0].values,
                      RunReference(graph_, inputs)[0].values, 1e-5));
}

TEST_P(EmulatedPath, BytesAreThoseHeldAndAllAreGivenBack) {
  const EmulatedGpu gpu(GetParam());
  {
    const auto executable = MustCompile(*gpu.backend, graph_);
    const int64_t loaded = executable->bytes();
    Fleet fleet(*executable, 2000);
    EXPECT_GT(executable->bytes(), loaded);
    EXPECT_EQ(executable->bytes(), gpu.device->counters().device_bytes);
    // Never finished: the lane must wait before it frees its memory.
    const std::vector<float> zeros(2000 * 22);
    ASSERT_OK(fleet.Start(zeros.data()));
  }
  EXPECT_EQ(gpu.device->counters().live_objects, 0);
  EXPECT_OK(gpu.device->Probe());
}

TEST_P(EmulatedPath, OutOfMemoryAtAnyAllocationRefusesThatModelAlone) {
  int allowed = 1000;
  const EmulatedGpu gpu(
      GetParam(), {.out_of_memory = [&](int64_t) { return allowed-- <= 0; }});
  const auto neighbour = MustCompile(*gpu.backend, graph_);
  Fleet fleet(*neighbour, 1);
  const int64_t objects = gpu.device->counters().live_objects;
  const auto plan = Must(MakePlan(graph_));
  const auto load = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const auto executable, gpu.backend->Compile(plan, {}));
    return executable->NewLane().status();
  };
  int refusals = 0;
  for (;; ++refusals) {
    allowed = refusals;
    const absl::Status status = load();
    if (status.ok()) break;
    ASSERT_TRUE(
        IsError(status, StatusCode::kResourceExhausted, {"out of memory"}));
    EXPECT_FALSE(gpu.device->counters().error_pending);
    EXPECT_EQ(gpu.device->counters().live_objects, objects);
    EXPECT_OK(gpu.backend->health());
    EXPECT_OK(fleet.Step(input_.values.data()));
  }
  EXPECT_GT(refusals, 10);
}

TEST_P(EmulatedPath, OutOfMemoryRefusesNewSessionsWhileOldOnesStep) {
  bool full = false;
  const EmulatedGpu gpu(GetParam(),
                        {.out_of_memory = [&](int64_t) { return full; }});
  const auto executable = MustCompile(*gpu.backend, graph_);
  Fleet fleet(*executable, 33);
  std::vector<Slot> more(5000);
  full = true;
  EXPECT_TRUE(IsError(executable->slab().Allocate(absl::MakeSpan(more)),
                      StatusCode::kResourceExhausted,
                      {"session state", "out of memory", "close sessions"}));
  EXPECT_OK(gpu.backend->health());
  ASSERT_OK(fleet.Step(input_.values.data()));
  EXPECT_TRUE(AllNear(fleet.output, expected_, 1e-5));
  full = false;
  EXPECT_OK(executable->slab().Allocate(absl::MakeSpan(more)));
}

TEST_P(EmulatedPath, AStickyErrorIsLatchedWithItsCause) {
  bool broken = false;
  const EmulatedGpu gpu(GetParam(), {.hardware_fault = [&] { return broken; }});
  const auto executable = MustCompile(*gpu.backend, graph_);
  Fleet fleet(*executable, 33);
  broken = true;
  const absl::Status first = fleet.Step(input_.values.data());
  broken = false;
  for (const absl::Status& status :
       {first, gpu.backend->health(), fleet.Step(input_.values.data()),
        executable->NewLane().status(),
        gpu.backend->Compile(Must(MakePlan(graph_)), {}).status()}) {
    EXPECT_TRUE(IsError(status, StatusCode::kUnavailable,
                        {"emulated", "ECC error", "restarts"}));
  }
}

TEST_P(EmulatedPath, AHangIsLatchedAndNothingWaitsForTheGpuAgain) {
  bool hangs = false;
  const EmulatedGpu gpu(GetParam(), {.hangs = [&] { return hangs; }});
  Counters before;
  {
    const auto executable = MustCompile(*gpu.backend, graph_);
    Fleet fleet(*executable, 33);
    hangs = true;
    const absl::Status first = fleet.Step(input_.values.data());
    before = gpu.device->counters();
    std::vector<float> state(16);
    std::vector<Slot> more(5000);
    for (const absl::Status& status :
         {first, gpu.backend->health(), fleet.Step(input_.values.data()),
          executable->slab().Read(kInitialSlot, absl::MakeSpan(state)),
          executable->slab().Allocate(absl::MakeSpan(more)),
          executable->NewLane().status(), gpu.backend->NewEngine().status()}) {
      EXPECT_TRUE(IsError(status, StatusCode::kUnavailable,
                          {"emulated", "hangs", "restarts"}));
    }
  }
  const Counters after = gpu.device->counters();
  EXPECT_EQ(after.waits, before.waits);
  EXPECT_EQ(after.endless_waits, 0);
  EXPECT_EQ(after.live_objects, before.live_objects) << "a kernel may wake up";
}

TEST_P(EmulatedPath, TheSlabGrowsWithoutWaitingForARunningLane) {
  std::atomic<bool> hold = false;
  std::promise<void> entered;
  std::promise<void> grown;
  const auto stall = [&] {
    if (hold.exchange(false)) {
      entered.set_value();
      grown.get_future().wait();
    }
    return false;
  };
  const EmulatedGpu gpu(GetParam(), {.hardware_fault = stall});
  const auto executable = MustCompile(*gpu.backend, graph_);
  Fleet fleet(*executable, 33);
  const int64_t waits = gpu.device->counters().device_wide_waits;
  hold = true;
  std::jthread robot([&] { EXPECT_OK(fleet.Step(input_.values.data())); });
  entered.get_future().wait();
  std::vector<Slot> more(5000);
  EXPECT_OK(executable->slab().Allocate(absl::MakeSpan(more)));
  grown.set_value();
  robot.join();
  EXPECT_TRUE(AllNear(fleet.output, expected_, 1e-5));
  EXPECT_EQ(gpu.device->counters().device_wide_waits, waits);
}

absl::StatusOr<std::vector<Tensor>> RunWith(emulator::HostKernels* kernels,
                                            CudaPath path, const Graph& graph,
                                            const Tensor& input) {
  const EmulatedGpu gpu(path, {.kernels = kernels});
  return RunSequences(*MustCompile(*gpu.backend, graph), {input});
}

TEST_P(EmulatedPath, ADroppedBarrierIsCaught) {
  // Its softmax hands values from a warp to all the threads of the block.
  const Graph graph = Chain({22}, {DenseLayer(9), ActivationLayer("softmax")});
  // Two launches, so that the threads run in both orders.
  const Tensor input = RandomInputs(graph, 1, 128, random_)[0];
  EXPECT_OK(RunWith(emulator::RealKernels, GetParam(), graph, input));
  EXPECT_THAT(
      RunWith(emulator::KernelsWithoutABarrier, GetParam(), graph, input)
          .status()
          .ToString(),
      testing::ContainsRegex("barrier is missing|read before it is written"));
}

TEST_P(EmulatedPath, AnOffByOneRowIsCaught) {
  EXPECT_TRUE(IsError(
      RunWith(emulator::KernelsOffByOneInTheRows, GetParam(), graph_, input_)
          .status(),
      StatusCode::kUnavailable,
      // In a graph, a row's unset state address is followed.
      {fused() ? "read before it is written" : "to a host address"}));
}

TEST_P(EmulatedPath, AnOffByOneIndexThatStaysInBoundsIsCaught) {
  const auto wrong = Must(
      RunWith(emulator::KernelsOffByOneInAGate, GetParam(), graph_, input_));
  EXPECT_FALSE(AllNear(wrong[0].values, expected_, 1e-3));

  const EmulatedGpu gpu(GetParam(),
                        {.kernels = emulator::KernelsOffByOneInAGate});
  EXPECT_TRUE(IsError(SelfCheck(*MustCompile(*gpu.backend, graph_),
                                *Must(NewCpuBackend()), Precision::kFp32, 1)
                          .status(),
                      StatusCode::kFailedPrecondition, {"self-check failed"}));
}

TEST(EmulatedBackend, ChoosesThePathByModelAndBatch) {
  const EmulatedGpu gpu(CudaPath::kAuto);
  const auto uses_a_graph = [&](int64_t width, int64_t rows,
                                Precision precision = Precision::kFp32) {
    const auto executable = MustCompile(
        *gpu.backend, Chain({width}, {DenseLayer(width)}), precision);
    Fleet fleet(*executable, rows);
    const int64_t before = gpu.device->counters().graph_launches;
    Must(fleet.Step(std::vector<float>(rows * width).data()));
    return gpu.device->counters().graph_launches > before;
  };
  EXPECT_FALSE(uses_a_graph(20, 60));
  EXPECT_EQ(gpu.device->counters().products_run, 0) << "cuBLASLt was loaded";
  EXPECT_FALSE(uses_a_graph(200, 4));
  EXPECT_TRUE(uses_a_graph(200, 5));
  EXPECT_TRUE(uses_a_graph(800, 1));
  EXPECT_TRUE(uses_a_graph(20, 1, Precision::kBf16));
}

TEST(EmulatedBackend, FourRowsOfATileShareEachWeightThatIsFetched) {
  const EmulatedGpu gpu(CudaPath::kFused, {.multiprocessors = 1});
  const auto executable =
      MustCompile(*gpu.backend, Chain({47}, {DenseLayer(16)}));
  const auto fetches = [&](int64_t rows) {
    Fleet fleet(*executable, rows);
    const int64_t before = gpu.device->counters().weights_loaded;
    Must(fleet.Step(std::vector<float>(rows * 47).data()));
    return gpu.device->counters().weights_loaded - before;
  };
  EXPECT_EQ(fetches(1), 48 * 16);
  EXPECT_EQ(fetches(32), 32 / 4 * 48 * 16);
}

TEST(EmulatedBackend, AThreadThatIsStuckInALibraryIsAHang) {
  Backend* backend = nullptr;
  absl::Status meanwhile;
  const auto look = [&](const cuda::MatmulCall&) {
    meanwhile = backend->health();
    return false;
  };
  const EmulatedGpu gpu({.path = CudaPath::kGraph, .hang_seconds = 0},
                        {.lacks_algorithm = look});
  backend = gpu.backend.get();
  const auto executable = MustCompile(*backend, QuadrotorShaped());
  EXPECT_OK(backend->health());
  EXPECT_EQ(executable->NewLane().status(), meanwhile);
  EXPECT_TRUE(
      IsError(meanwhile, StatusCode::kUnavailable, {"hangs", "a library"}));
}

TEST(EmulatedBackend, OurKernelTakesAProductThatHasNoAlgorithm) {
  const EmulatedGpu usual(CudaPath::kGraph, {}, 4);
  const EmulatedGpu lacking(CudaPath::kGraph,
                            {.lacks_algorithm = [](auto&) { return true; }}, 4);
  Random random(1);
  const Graph graph = QuadrotorShaped();
  const std::vector<Tensor> inputs = RandomInputs(graph, 1, 3, random);
  for (const auto& [precision, tolerance] : {std::pair{Precision::kFp32, 1e-5},
                                             {Precision::kBf16, 1e-3},
                                             {Precision::kFp16, 1e-4}}) {
    const auto ours = MustCompile(*lacking.backend, graph, precision);
    const auto theirs = MustCompile(*usual.backend, graph, precision);
    EXPECT_TRUE(AllNear(Must(RunSequences(*ours, inputs))[0].values,
                        Must(RunSequences(*theirs, inputs))[0].values,
                        tolerance));
    EXPECT_THAT(ours->notices(), testing::HasSubstr("product runs in our own"));
  }
  EXPECT_EQ(lacking.device->counters().products_run, 0);
}

TEST(EmulatedBackend, CublasLtGetsTheWorkspaceThatNvidiaAdvises) {
  for (const auto& [architecture, mebibytes] :
       {std::pair{75, 4}, {89, 4}, {90, 32}, {120, 32}}) {
    int64_t bytes = 0;
    const auto note = [&](const cuda::MatmulCall& call) {
      bytes = call.workspace.bytes;
      return false;
    };
    const EmulatedGpu gpu(
        CudaPath::kGraph,
        {.lacks_algorithm = note, .architecture = architecture}, 1);
    ASSERT_OK(MustCompile(*gpu.backend, QuadrotorShaped())->NewLane());
    EXPECT_EQ(bytes, mebibytes << 20) << architecture;
  }
}

TEST(EmulatedBackend, Tf32IsOffUnlessAskedFor) {
  const EmulatedGpu gpu(CudaPath::kGraph);
  const Graph graph = Chain({64}, {DenseLayer(64)});
  Random random(1);
  const std::vector<Tensor> inputs = RandomInputs(graph, 1, 8, random);
  const auto is_exact = [&](Precision precision) {
    return static_cast<bool>(
        AllNear(Must(RunSequences(*MustCompile(*gpu.backend, graph, precision),
                                  inputs))[0]
                    .values,
                RunReference(graph, inputs)[0].values, 1e-5));
  };
  EXPECT_TRUE(is_exact(Precision::kFp32));
  EXPECT_FALSE(is_exact(Precision::kTf32));
}

TEST(EmulatedBackend, TheFusedPathRefusesWhatItCannotRun) {
  const EmulatedGpu gpu(CudaPath::kFused);
  EXPECT_TRUE(IsInvalid(
      gpu.backend->Compile(Must(MakePlan(Chain({20'000}, {{"bound"}}))), {}),
      {"fused kernel"}));
  EXPECT_TRUE(IsInvalid(gpu.backend->Compile(Must(MakePlan(QuadrotorShaped())),
                                             {Precision::kBf16}),
                        {"fp32"}));
}

}  // namespace
}  // namespace reflexd
