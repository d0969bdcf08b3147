// Round trips through the C++ client, as a robot makes them.

#include <cmath>

#include "reflexd/session.h"
#include "tests/bench/gpu/gpu_bench.h"

namespace reflexd {
namespace {

absl::Status RunClientCase(const client::Client& server,
                           const std::string& policy, int64_t width,
                           int64_t rows) {
  std::vector<std::string> ids;
  for (int64_t i = 0; i < rows; ++i) ids.push_back("cpp-" + std::to_string(i));
  std::vector<float> observations(rows * width);
  for (size_t i = 0; i < observations.size(); ++i) {
    observations[i] = std::sin(static_cast<float>(i));
  }
  const client::SessionOptions options{.timeout = std::chrono::minutes(1)};
  client::VectorSession on_gpu(server, policy, ids, options);
  client::VectorSession on_cpu(server, "cpu-" + policy, ids, options);
  for (int step = 0; step < 2; ++step) {
    ASSIGN_OR_RETURN(const auto actual, on_gpu.Step(observations));
    ASSIGN_OR_RETURN(const auto expected, on_cpu.Step(observations));
    if (!std::ranges::equal(actual, expected, [](float a, float b) {
          return std::abs(a - b) <= kTolerance;
        })) {
      return absl::InternalError(absl::StrFormat(
          "%s at %d rows: the GPU disagrees with the CPU", policy, rows));
    }
  }
  const auto time = [&](client::VectorSession& robots) {
    return TimeFor(kMeasuredSeconds / 2,
                   [&] { return robots.Step(observations).status(); });
  };
  ASSIGN_OR_RETURN(const Times gpu, time(on_gpu));
  ASSIGN_OR_RETURN(const Times cpu, time(on_cpu));
  absl::PrintF("| C++ | %s | %s | %d | %.1f | %.1f | %.1f |\n",
               on_gpu.uses_shared_memory() ? "shared memory" : "gRPC", policy,
               rows, gpu.median, gpu.p99, cpu.median);
  RETURN_IF_ERROR(on_gpu.Close());
  return on_cpu.Close();
}

}  // namespace

absl::Status BenchClient(const Bench& bench, const std::string& address) {
  ASSIGN_OR_RETURN(const client::Client server,
                   client::Client::Connect({.server = address}));
  absl::PrintF(
      "| client | transport | policy | rows | median | p99 | median on the CPU "
      "|\n"
      "| --- | --- | --- | --- | --- | --- | --- |\n");
  for (const char* policy : kPolicies) {
    ASSIGN_OR_RETURN(const Graph graph, bench.Policy(policy));
    const int64_t width = ElementCount(graph.shape(graph.inputs()[0].value));
    for (const int64_t rows : bench.Sizes({1, 64, 4096})) {
      RETURN_IF_ERROR(RunClientCase(server, policy, width, rows));
    }
  }
  return absl::OkStatus();
}

}  // namespace reflexd
