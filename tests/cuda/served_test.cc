// The real server, with the emulated module in place of the real one.

#include "core/devices/cuda_module.h"
#include "core/formats/checkpoint.h"
#include "tests/cuda/modules.h"
#include "tests/e2e/client.h"
#include "tests/e2e/harness.h"
#include "tests/support/graphs.h"

namespace reflexd {
namespace {

using absl::StatusCode;
using testing::AllOf;
using testing::HasSubstr;

const std::vector<float> kObservation(22, 0.5F);

Finished StartAndFail(const std::vector<std::string>& environment) {
  const TempDir data;
  return RunCommand(
      {{ProgramPath("reflexd"), "--listen", "127.0.0.1:0", "--metrics-listen",
        "off", "--data-dir", data.path(), "--device", "cuda", "--model",
        "q=" + QuadrotorPolicyPath()},
       environment});
}

std::vector<std::string> Robots(int count) {
  std::vector<std::string> names;
  for (int i = 0; i < count; ++i) names.push_back("robot-" + std::to_string(i));
  return names;
}

class EmulatedServer : public testing::Test {
 protected:
  void Start(std::vector<std::string> flags) {
    flags.insert(flags.end(), {"--model", "q=" + QuadrotorPolicyPath()});
    server_.emplace(flags, environment_);
    client_.emplace(server_->address());
  }

  const TempDir faults_;
  const std::vector<std::string> environment_ = {
      "REFLEXD_CUDA_MODULE=" + EmulatedModule(),
      "REFLEXD_EMULATOR_FAULTS=" + faults_.path()};
  std::optional<Server> server_;
  std::optional<TestClient> client_;
};

TEST_F(EmulatedServer, StepsSessionsOnEachPathAndShowsThePlacement) {
  Start({"--device", "cuda", "--model", "half=" + QuadrotorPolicyPath(),
         "--model-option", "half:precision=bf16"});
  const Graph graph = Must(LoadCheckpoint(QuadrotorPolicyPath())).graph;
  Random random(1);
  const std::vector<Tensor> inputs = RandomInputs(graph, 4, 70, random);
  const std::vector<float> expected = RunReference(graph, inputs)[0].values;
  for (const auto& [model, precision, tolerance] :
       {std::tuple{"q", "fp32", 1e-5}, {"half", "bf16", 2e-2}}) {
    std::vector<float> actual;
    for (int64_t step = 0; step < 4; ++step) {
      const auto reply = Must(client_->Step(StepRequestFor(
          model, Robots(70), {&inputs[0].values[step * 70 * 22], 70 * 22},
          std::vector<uint64_t>(70, step))));
      const auto& values = reply.outputs(0).values();
      actual.insert(actual.end(), values.begin(), values.end());
    }
    EXPECT_TRUE(AllNear(actual, expected, tolerance));

    const api::Placement placement = Must(client_->GetModel(model)).placement();
    EXPECT_EQ(placement.device(), "cuda");
    EXPECT_THAT(placement.description(), HasSubstr("emulated"));
    EXPECT_EQ(placement.reason(), "asked for");
    EXPECT_EQ(placement.precision(), precision);
    EXPECT_THAT(placement.measured_error(),
                AllOf(testing::Gt(tolerance / 1e4), testing::Lt(tolerance)));
    EXPECT_GT(placement.memory_bytes(), graph.ParameterCount() * 4);
  }
  EXPECT_THAT(
      server_->Metrics(),
      testing::ContainsRegex("reflexd_version_memory_bytes\\{[^}]*cuda"));
}

TEST_F(EmulatedServer, ANonFiniteStepLeavesTheStateAsItWas) {
  // A huge input makes infinity minus infinity, which the GRU takes in.
  const std::string model = faults_.Write("model.json", R"({
    "inputs": [{"name": "x", "shape": [1]}], "seed": 1,
    "layers": [{"type": "combination", "out": 2, "activation": "relu",
                "parameters": {"weights": [[4], [4]], "bias": [0, 0]}},
               {"type": "combination", "out": 1,
                "parameters": {"weights": [[1, -0.5]], "bias": [0]}},
               {"type": "gru", "hidden": 5}]})");
  Start({"--device", "cuda", "--model", "m=" + model});
  const auto step = [&](const char* robot, uint64_t number, float value) {
    return client_->Step(StepRequestFor("m", {robot}, {value}, {number}));
  };
  ASSERT_OK(step("hit", 0, 0.5F));
  ASSERT_OK(step("spared", 0, 0.5F));
  EXPECT_THAT(step("hit", 1, 3e38F).status().ToString(), HasSubstr("finite"));
  EXPECT_TRUE(SameBits(Must(step("hit", 1, 0.5F)).outputs(0).values(),
                       Must(step("spared", 1, 0.5F)).outputs(0).values()));
}

TEST_F(EmulatedServer, OutOfMemoryRefusesNewSessionsAndNothingElse) {
  Start({"--device", "cuda"});
  ASSERT_OK(client_->Step(StepRequestFor("q", {"old"}, kObservation, {0})));
  const auto crowd =
      StepRequestFor("q", Robots(1500), std::vector<float>(1500 * 22),
                     std::vector<uint64_t>(1500));
  const std::string fault = faults_.Write("out-of-memory", "");
  EXPECT_TRUE(IsError(client_->Step(crowd).status(),
                      StatusCode::kResourceExhausted, {"out of memory"}));
  EXPECT_OK(client_->Step(StepRequestFor("q", {"old"}, kObservation, {1})));
  EXPECT_EQ(Must(client_->Health()), "SERVING");
  std::filesystem::remove(fault);
  EXPECT_OK(client_->Step(crowd));
}

TEST_F(EmulatedServer, AModelThatDoesNotFitIsRefusedOrLeftOnTheCpu) {
  faults_.Write("out-of-memory", "");
  const Finished forced = StartAndFail(environment_);
  EXPECT_EQ(forced.exit_code, 1);
  EXPECT_THAT(forced.err, HasSubstr("out of memory"));

  Start({"--device", "auto"});
  const api::Placement placement = Must(client_->GetModel("q")).placement();
  EXPECT_EQ(placement.device(), "cpu");
  EXPECT_THAT(placement.reason(), HasSubstr("out of memory"));
  EXPECT_OK(client_->Step(StepRequestFor("q", {"r"}, kObservation, {0})));
}

struct GpuFault {
  const char* file;
  const char* words;
};

class FailingGpu : public EmulatedServer,
                   public testing::WithParamInterface<GpuFault> {
 protected:
  void AwaitTheLogLine(const char* effect) {
    Await("device_failed",
          [&] { return server_->log().find(effect) != std::string::npos; });
    EXPECT_THAT(server_->log(), testing::ContainsRegex(absl::StrFormat(
                                    "device_failed.*%s", GetParam().words)));
  }
};
INSTANTIATE_TEST_SUITE_P(
    Emulated, FailingGpu,
    testing::Values(GpuFault{"hardware-fault", "ECC error"},
                    GpuFault{"hang", "hangs"}),
    [](const auto& info) { return info.index == 0 ? "sticky_error" : "hang"; });

TEST_P(FailingGpu, WithAModelOnItFailsHealthWhileTheCpuServesOn) {
  Start({"--device", "auto", "--model-option", "q:device=cuda", "--model",
         "c=" + QuadrotorPolicyPath(), "--model-option", "c:device=cpu"});
  EXPECT_EQ(Must(client_->Health("liveness")), "SERVING");
  faults_.Write(GetParam().file, "");
  // Had the first step counted, the second would be refused as a conflict.
  for (const float value : {0.5F, 0.25F}) {
    EXPECT_TRUE(IsError(
        client_->Step(StepRequestFor("q", {"r"}, std::vector(22, value), {0}))
            .status(),
        StatusCode::kUnavailable, {GetParam().words}));
  }
  Await("health to fail", [&] {
    return Must(client_->Health()) == "NOT_SERVING" &&
           Must(client_->Health("liveness")) == "NOT_SERVING";
  });
  AwaitTheLogLine("liveness fails");
  EXPECT_OK(client_->Step(StepRequestFor("c", {"r"}, kObservation, {0})));
}

TEST_P(FailingGpu, WithNoModelOnItLeavesTheServerHealthy) {
  faults_.Write(GetParam().file, "");
  Start({"--device", "auto"});
  const api::Placement placement = Must(client_->GetModel("q")).placement();
  EXPECT_EQ(placement.device(), "cpu");
  EXPECT_THAT(placement.reason(), HasSubstr(GetParam().words));
  AwaitTheLogLine("the server goes on");
  EXPECT_OK(client_->Step(StepRequestFor("q", {"r"}, kObservation, {0})));
  EXPECT_EQ(Must(client_->Health()), "SERVING");
  EXPECT_EQ(Must(client_->Health("liveness")), "SERVING");
}

TEST(ServerWithoutAGpu, ServesOnTheCpuAndRefusesCudaWithTheCause) {
  if (GpuSeemsPresent()) GTEST_SKIP() << "this machine has a driver";
  Server server({"--model", "q=" + QuadrotorPolicyPath()});
  const TestClient client(server.address());
  EXPECT_OK(client.Step(StepRequestFor("q", {"r"}, kObservation, {0})));
  EXPECT_EQ(Must(client.GetModel("q")).placement().reason(),
            "no GPU was found");
  const Finished maps = RunCommand(
      {{"/bin/cat", absl::StrFormat("/proc/%d/maps", server.process().pid())}});
  EXPECT_THAT(
      maps.out,
      AllOf(HasSubstr("libgrpc"),
            Not(testing::ContainsRegex("lib(cuda|cublas|reflexd_cuda)"))));

  const Finished forced = StartAndFail({});
  EXPECT_EQ(forced.exit_code, 1);
  EXPECT_THAT(forced.err, AllOf(HasSubstr("'cpu'"),
                                HasSubstr(std::filesystem::exists(RealModule())
                                              ? "NVIDIA driver"
                                              : "build with CUDA")));
}

}  // namespace
}  // namespace reflexd
