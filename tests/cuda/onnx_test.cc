// Imported ONNX models, against ONNX Runtime's recorded results.

#include "core/cpu/cpu_backend.h"
#include "core/devices/self_check.h"
#include "core/formats/checkpoint.h"
#include "core/plan/sequence.h"
#include "tests/cuda/devices.h"
#include "tests/support/corpus.h"

namespace reflexd {
namespace {

std::unique_ptr<Executable> ExpectServesAsRecorded(Backend& backend,
                                                   const std::string& name) {
  const RecordedCase c = ReadOnnxCase(name);
  const Graph graph = Must(LoadCheckpoint(c.model_path)).graph;
  std::vector<Tensor> inputs;
  for (const Port& port : graph.inputs()) {
    inputs.push_back(c.inputs.at(port.name));
  }
  auto executable = MustCompile(backend, graph);
  const std::vector<Tensor> outputs = Must(RunSequences(*executable, inputs));
  for (size_t i = 0; i < outputs.size(); ++i) {
    const std::string& port = graph.outputs()[i].name;
    EXPECT_TRUE(
        AllNear(outputs[i].values, c.outputs.at(port).values, c.tolerance))
        << port;
  }
  return executable;
}

class OnnxOnCudaTest : public BackendTest {};
INSTANTIATE_TEST_SUITE_P(Emulated, OnnxOnCudaTest,
                         testing::Values(Emulated("graph", CudaPath::kGraph, 1,
                                                  4)),
                         BackendTest::Name);
INSTANTIATE_TEST_SUITE_P(Gpu, OnnxOnCudaTest,
                         testing::Values(Gpu("auto", CudaPath::kAuto),
                                         Gpu("graph", CudaPath::kGraph)),
                         BackendTest::Name);

TEST_P(OnnxOnCudaTest, TheCorpusMatches) {
  SKIP_WITHOUT_CORPUS();
  for (const std::string& name : OnnxCorpusCases()) {
    SCOPED_TRACE(name);
    ExpectServesAsRecorded(*backend_, name);
  }
}

TEST_P(OnnxOnCudaTest, ACorpusModelWithMasksAndArgmaxPassesInBf16) {
  SKIP_WITHOUT_CORPUS();
  const std::string path = ReadOnnxCase("mlagents_sorter_attention").model_path;
  const auto executable = MustCompile(
      *backend_, Must(LoadCheckpoint(path)).graph, Precision::kBf16);
  EXPECT_THAT(executable->notices(), testing::HasSubstr("masked or causal"));
  EXPECT_OK(
      SelfCheck(*executable, *Must(NewCpuBackend()), Precision::kBf16, 1));
}

// These have every operator between them. The GPU bundle lacks their files.
TEST(EmulatedOnnx, TheFixturesMatchOnBothPaths) {
  for (const CudaPath path : {CudaPath::kAuto, CudaPath::kGraph}) {
    const EmulatedGpu gpu(path, {}, 4);
    for (const std::string& name : OnnxFixtures()) {
      SCOPED_TRACE(name);
      EXPECT_EQ(ExpectServesAsRecorded(*gpu.backend, name)->notices(), "");
    }
  }
}

// The CPU stands in for a correct GPU, as the emulator would take minutes.
TEST(SelfCheck, AcceptsEveryOnnxModelOfTheCorpus) {
  SKIP_WITHOUT_CORPUS();
  const auto cpu = Must(NewCpuBackend());
  for (const std::string& name : OnnxCorpusCases()) {
    const Graph graph =
        Must(LoadCheckpoint(ReadOnnxCase(name).model_path)).graph;
    EXPECT_OK(SelfCheck(*MustCompile(*cpu, graph), *cpu, Precision::kFp32, 1))
        << name;
  }
}

}  // namespace
}  // namespace reflexd
