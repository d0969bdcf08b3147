// Training beside PyTorch on the same number of threads, and what robots notice
// of a job.
//
//   training_bench [PYTHON_WITH_TORCH]

#include <cstdio>
#include <thread>

#include "absl/strings/str_cat.h"
#include "client/load/load.h"
#include "core/formats/checkpoint.h"
#include "tests/bench/statistics.h"
#include "tests/e2e/harness.h"
#include "tests/e2e/training_client.h"
#include "tests/support/graphs.h"

namespace reflexd {
namespace {

constexpr int kTrainingRounds = 3;
constexpr std::chrono::seconds kTrainingTime(2);

struct Workload {
  const char* policy;
  int64_t steps;
  int64_t batch;
  double target;

  std::string path() const {
    return SourcePath(absl::StrCat("tests/bench/policies/", policy, ".json"));
  }
};
constexpr Workload kWorkloads[] = {{"quadrotor", 64, 64, 3},
                                   {"legged", 1, 256, 1.2}};

// Endless, with Adam and a mean squared error, on sixteen batches of data.
api::Job StartJob(const TrainingClient& training, const Workload& work) {
  const Graph graph = Must(LoadCheckpoint(work.path())).graph;
  Random random(1);
  const auto array = [&](const Port& port) {
    return RandomTensor({work.steps, 16 * work.batch, graph.size(port.value)},
                        random);
  };
  return Must(
      training.Start({{"input", array(graph.inputs()[0])},
                      {"output", array(graph.outputs()[0])}},
                     absl::StrCat("epochs: 1000000 batch_size: ", work.batch)));
}

// Over a whole job on a real server, from its start to the end of its cancel.
double OurRate(const Workload& work, int threads) {
  const Server server({"--device", "cpu", "--threads", absl::StrCat(threads),
                       "--model", "m=" + work.path()});
  const TrainingClient training(server.address());
  const api::Job job = StartJob(training, work);
  const auto start = std::chrono::steady_clock::now();
  std::this_thread::sleep_for(kTrainingTime);
  const api::Job stopped =
      Must(training.Call<api::CancelJobRequest>(TrainingClient::Naming(job)));
  const std::chrono::duration<double> time =
      std::chrono::steady_clock::now() - start;
  return static_cast<double>(stopped.progress().step() * work.steps *
                             work.batch) /
         time.count();
}

double TorchRate(const std::string& python, const Workload& work, int threads) {
  const Finished outcome = RunCommand(
      {{python, SourcePath("tests/bench/torch_training.py"), work.path(),
        absl::StrCat(work.steps), absl::StrCat(work.batch),
        absl::StrCat(threads), absl::StrCat(kTrainingTime.count())}});
  if (outcome.exit_code != 0) throw std::runtime_error(outcome.err);
  return std::stod(outcome.out);
}

void MeasureRate(const std::string& python, const Workload& work, int threads) {
  Comparison rates;
  for (int round = 0; round < kTrainingRounds; ++round) {
    rates.ours.push_back(OurRate(work, threads));
    rates.peer.push_back(TorchRate(python, work, threads));
  }
  absl::PrintF("| %s, %d × %d | %d | %.0f | %.0f | %.2f× | %g× %s |\n",
               work.policy, work.steps, work.batch, threads, Median(rates.ours),
               Median(rates.peer), rates.Ratio(), work.target,
               Verdict(rates.Ratio() >= work.target));
  std::fflush(stdout);
}

double RobotsP99(const Server& server, double rate_hz) {
  const LoadReport report =
      Must(RunLoad({.target = {.server = server.address()},
                    .model = "robots",
                    .inputs = {{"input", 22}},
                    .streams = 64,
                    .connections = 64,
                    .warmup = std::chrono::milliseconds(300),
                    .duration = kTrainingTime,
                    .rate_hz = rate_hz}));
  if (!report.errors.empty())
    throw std::runtime_error(report.errors.begin()->second.first_message);
  return std::chrono::duration<double, std::micro>(
             report.latency.Quantile(0.99))
      .count();
}

void MeasureDisturbance(double rate_hz) {
  const Workload& work = kWorkloads[1];
  const Server server({"--device", "cpu", "--model", "m=" + work.path(),
                       "--model", "robots=" + QuadrotorPolicyPath()});
  const TrainingClient training(server.address());
  Comparison p99;
  std::vector<double> rates;
  for (int round = 0; round < 2 * kTrainingRounds - 1; ++round) {
    p99.peer.push_back(RobotsP99(server, rate_hz));
    const api::Job job = StartJob(training, work);
    p99.ours.push_back(RobotsP99(server, rate_hz));
    rates.push_back(training.Get(job).progress().rows_per_second());
    Must(training.Call<api::CancelJobRequest>(TrainingClient::Naming(job)));
  }
  absl::PrintF(
      "| %s | %.0f | %.0f | %.2f× | %.0f | 2× %s |\n",
      rate_hz > 0 ? absl::StrFormat("%.0f Hz", rate_hz) : "closed loop",
      Median(p99.peer), Median(p99.ours), p99.Ratio(), Median(rates),
      Verdict(p99.Ratio() <= 2));
  std::fflush(stdout);
}

}  // namespace
}  // namespace reflexd

int main(int argc, char** argv) {
  if (argc > 1) {
    std::puts(
        "| policy, steps × batch | threads | Reflexd, rows a second | PyTorch "
        "| speed-up | target |\n| --- | --- | --- | --- | --- | --- |");
    for (const int threads :
         {1, static_cast<int>(std::thread::hardware_concurrency())}) {
      for (const auto& work : reflexd::kWorkloads)
        reflexd::MeasureRate(argv[1], work, threads);
    }
  }
  std::puts(
      "\n| 64 robots | quiet p99, µs | p99 while a job runs | ratio | its rows "
      "a second | target |\n| --- | --- | --- | --- | --- | --- |");
  for (const double rate_hz : {100, 0}) reflexd::MeasureDisturbance(rate_hz);
}
