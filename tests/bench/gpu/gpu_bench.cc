// The GPU bundle's benchmarks, on the module that REFLEXD_CUDA_MODULE names.

#include "tests/bench/gpu/gpu_bench.h"

#include <cstdio>
#include <fstream>

#include "core/formats/checkpoint.h"

namespace reflexd {

absl::StatusOr<Graph> Bench::Policy(const std::string& name) const {
  ASSIGN_OR_RETURN(Checkpoint checkpoint,
                   LoadCheckpoint(policies + "/" + name + ".json"));
  return std::move(checkpoint.graph);
}

namespace {

constexpr int kNoGpuExitCode = 3;
constexpr const char* kUsage = R"(usage: gpu_bench POLICY_DIR COMMAND
  device             names the GPU, or exits with 3 if there is none
  steps RESULTS      times steps, and writes JSON lines for peers.py
  training RESULTS   times training, and writes those for training_peer.py
  client ADDRESS     times round trips to a server through the C++ client
  sweep              times both sides of each estimated threshold
With --rehearse in front, each takes only small sizes.
)";

int Report(const absl::Status& status) {
  if (status.ok()) return 0;
  absl::FPrintF(stderr, "%s\n", status.message());
  return 1;
}

int Main(absl::Span<const std::string> words) {
  Bench bench{.rehearsal = !words.empty() && words[0] == "--rehearse"};
  words.remove_prefix(bench.rehearsal ? 1 : 0);
  const auto is = [&](const char* command, size_t arguments) {
    return words.size() == 2 + arguments && words[1] == command;
  };
  if (!words.empty()) bench.policies = words[0];
  if (is("device", 0)) {
    const auto gpu = bench.OpenGpu();
    if (gpu.ok()) absl::PrintF("%s\n", (*gpu)->description());
    const int code = Report(gpu.status());
    return absl::IsUnavailable(gpu.status()) ? kNoGpuExitCode : code;
  }
  if (is("sweep", 0)) return Report(Sweep(bench));
  if (is("client", 1)) return Report(BenchClient(bench, words[2]));
  if (is("steps", 1) || is("training", 1)) {
    std::ofstream results(words[2]);
    absl::Status status = is("steps", 1) ? BenchSteps(bench, results)
                                         : BenchTraining(bench, results);
    if (!results)
      status.Update(absl::InternalError("cannot write " + words[2]));
    return Report(status);
  }
  absl::FPrintF(stderr, "%s", kUsage);
  return 2;
}

}  // namespace
}  // namespace reflexd

int main(int argc, char** argv) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  return reflexd::Main(std::vector<std::string>(argv + 1, argv + argc));
}
