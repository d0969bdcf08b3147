// What robots on a small policy notice of a large model that is kept busy on
// the same server.
//
//   neighbour_bench SMALL_MODEL LARGE_MODEL

#include <atomic>
#include <cstdio>
#include <thread>

#include "absl/strings/str_cat.h"
#include "client/load/load.h"
#include "core/graph/tensor.h"
#include "tests/bench/statistics.h"
#include "tests/e2e/harness.h"
#include "tests/e2e/model_client.h"

namespace reflexd {
namespace {

constexpr int kNeighbourRounds = 3;
constexpr std::chrono::seconds kRoundTime(3);

int64_t RowSize(const ModelClient& model) {
  return ElementCount(Must(model.Info()).inputs(0).shape());
}

// Of 64 robots at 100 Hz, in microseconds.
double StepP99(const Server& server) {
  const ModelClient small(server.address(), "small");
  const LoadReport report = Must(RunLoad(
      {.target = {.server = server.address()},
       .model = "small",
       .inputs = {{Must(small.Info()).inputs(0).name(), RowSize(small)}},
       .streams = 64,
       .connections = 64,
       .warmup = std::chrono::milliseconds(300),
       .duration = kRoundTime,
       .rate_hz = 100}));
  if (!report.errors.empty())
    throw std::runtime_error(report.errors.begin()->second.first_message);
  return std::chrono::duration<double, std::micro>(
             report.latency.Quantile(0.99))
      .count();
}

void MeasureBeside(const Server& server, bool by_steps) {
  Comparison p99;
  std::vector<double> rates;
  for (int round = 0; round < kNeighbourRounds; ++round) {
    p99.peer.push_back(StepP99(server));
    std::atomic<int> done = 0;
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::jthread> clients;
    for (unsigned i = 0; i < 2 * std::thread::hardware_concurrency(); ++i) {
      clients.emplace_back([&, i](const std::stop_token& stop) {
        const ModelClient large(server.address(), "large");
        const std::vector<float> row(RowSize(large), 1);
        for (; !stop.stop_requested(); ++done) {
          Must(by_steps ? large.Step({absl::StrCat(i)}, row).status()
                        : large.Evaluate(row).status());
        }
      });
    }
    p99.ours.push_back(StepP99(server));
    const std::chrono::duration<double> time =
        std::chrono::steady_clock::now() - start;
    rates.push_back(done / time.count());
  }
  absl::PrintF("| %s | %.0f | %.0f | %.0f | %.2f× |\n",
               by_steps ? "EvaluateStep" : "Evaluate", Median(rates),
               Median(p99.peer), Median(p99.ours), p99.Ratio());
  std::fflush(stdout);
}

}  // namespace
}  // namespace reflexd

int main(int argc, char** argv) {
  if (argc != 3) {
    std::fputs("usage: neighbour_bench SMALL_MODEL LARGE_MODEL\n", stderr);
    return 2;
  }
  const reflexd::Server server({"--device", "cpu", "--model",
                                absl::StrCat("small=", argv[1]), "--model",
                                absl::StrCat("large=", argv[2])});
  std::puts(
      "| the large model's calls | rows a second | small one's quiet p99, µs | "
      "its p99 meanwhile | ratio |\n"
      "| --- | --- | --- | --- | --- |");
  for (const bool by_steps : {false, true})
    reflexd::MeasureBeside(server, by_steps);
}
