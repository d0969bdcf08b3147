// What robots notice of uploads and normalization updates, and the memory that
// a large checkpoint takes on its way up and down.
//
// Given a server's address, it only makes the changes, and prints their time.

#include <chrono>
#include <cstdio>
#include <fstream>
#include <future>
#include <thread>

#include "absl/strings/str_cat.h"
#include "client/load/load.h"
#include "core/formats/native.h"
#include "tests/bench/statistics.h"
#include "tests/e2e/harness.h"
#include "tests/e2e/model_client.h"
#include "tests/support/graphs.h"

namespace reflexd {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kRounds = 5;
constexpr int kRobots = 64;
constexpr int kUploads = 100;
constexpr int kUpdatesPerUpload = 10;
constexpr int64_t kInputSize = 22;
constexpr int64_t kRowsPerUpdate = 64;
constexpr std::chrono::milliseconds kWarmup(300);
// The changes are spread evenly over this, if the server keeps up.
constexpr std::chrono::milliseconds kWindow(5000);

double Seconds(Clock::duration time) {
  return std::chrono::duration<double>(time).count();
}

// The quadrotor's shape, behind a normalizer.
std::string PolicyFile(uint64_t seed) {
  return WriteNative(Chain({kInputSize},
                           {{"standardize"},
                            DenseLayer(16),
                            ActivationLayer("relu"),
                            GruLayer(16),
                            DenseLayer(4)},
                           seed));
}

// The robots never reset, so this is where an update reaches them.
uint64_t BusiestVersion(const ModelClient& model) {
  const api::ModelInfo info = Must(model.Info());
  return std::ranges::max(info.versions(), {}, &api::VersionInfo::sessions)
      .version();
}

// Returns the seconds that it took.
double Change(const std::string& address) {
  const ModelClient model(address);
  std::vector<std::string> files(kUploads);
  for (int i = 0; i < kUploads; ++i) files[i] = PolicyFile(i + 2);
  const auto period =
      Clock::duration(kWindow) / (kUploads * (kUpdatesPerUpload + 1) + 50);
  const Clock::time_point start = Clock::now() + kWarmup;
  Clock::time_point due = start;
  Random random(1);
  for (const std::string& file : files) {
    std::this_thread::sleep_until(due += period);
    const uint64_t version = Must(model.Upload(file, "hold: true")).version();
    Must(model.Activate(absl::StrCat("version: ", version)));
    const std::string fields =
        absl::StrCat("prior_count: 1000 version: ", BusiestVersion(model));
    for (int update = 0; update < kUpdatesPerUpload; ++update) {
      std::this_thread::sleep_until(due += period);
      Must(model.Normalize(
          RandomTensor({kRowsPerUpdate, kInputSize}, random).values, fields));
    }
  }
  return Seconds(Clock::now() - start);
}

// In the robots' process, the operator's calls share gRPC's one poller with
// them, which delays their replies whatever the server does.
double ChangeFromAnotherProcess(const std::string& address) {
  const Finished outcome =
      RunCommand({{ProgramPath("lifecycle_bench"), address}});
  if (outcome.exit_code != 0) throw std::runtime_error(outcome.err);
  return std::stod(outcome.out);
}

LatencyHistogram StepFor(Clock::duration duration, const std::string& address,
                         double rate_hz) {
  const LoadReport report = Must(RunLoad({.target = {.server = address},
                                          .model = "m",
                                          .inputs = {{"input", kInputSize}},
                                          .streams = kRobots,
                                          .connections = kRobots,
                                          .warmup = kWarmup,
                                          .duration = duration,
                                          .rate_hz = rate_hz}));
  if (!report.errors.empty()) {
    throw std::runtime_error(report.errors.begin()->second.first_message);
  }
  return report.latency;
}

double P99Microseconds(const LatencyHistogram& latency) {
  return Seconds(latency.Quantile(0.99)) * 1e6;
}

void MeasureLatency(double rate_hz, bool apart) {
  Comparison p99;
  std::vector<double> seconds;
  for (int round = 0; round < kRounds; ++round) {
    const Server server({"--device", "cpu"});
    const ModelClient model(server.address());
    Must(model.Upload(PolicyFile(1)));
    p99.peer.push_back(
        P99Microseconds(StepFor(kWindow, server.address(), rate_hz)));
    auto changes =
        std::async(std::launch::async,
                   apart ? ChangeFromAnotherProcess : Change, server.address());
    LatencyHistogram latency = StepFor(kWindow, server.address(), rate_hz);
    // If the changes fall behind, the robots go on until they are done.
    while (changes.wait_for(Clock::duration()) != std::future_status::ready) {
      latency.Merge(StepFor(kWindow / 3, server.address(), rate_hz));
    }
    p99.ours.push_back(P99Microseconds(latency));
    seconds.push_back(changes.get());
  }
  absl::PrintF(
      "| %s | %s | %.0f | %.0f | %.2f× | %.1f | 2× %s |\n",
      rate_hz > 0 ? absl::StrFormat("%.0f Hz", rate_hz) : "closed loop",
      apart ? "its own" : "the robots'", Median(p99.peer), Median(p99.ours),
      p99.Ratio(), Median(seconds), Verdict(p99.Ratio() <= 2));
  std::fflush(stdout);
}

double PeakBytes(Server& server) {
  std::ifstream status(
      absl::StrCat("/proc/", server.process().pid(), "/status"));
  for (std::string word; status >> word;) {
    if (double kibibytes = 0; word == "VmHWM:" && status >> kibibytes) {
      return kibibytes * 1024;
    }
  }
  throw std::runtime_error("the server's status has no VmHWM");
}

void MeasureLargeCheckpoint() {
  const std::string file =
      WriteNative(Chain({8192}, {{"standardize"}, DenseLayer(8192)}));
  const auto size = static_cast<double>(file.size());
  absl::PrintF(
      "\n| a checkpoint of %.0f MiB | seconds | server's peak so far | target "
      "|\n"
      "| --- | --- | --- | --- |\n",
      size / (1 << 20));
  Server server({"--device", "cpu"});
  const ModelClient model(server.address());
  const auto measure = [&](const char* what, const auto& action) {
    const Clock::time_point start = Clock::now();
    action();
    const double multiple = PeakBytes(server) / size;
    absl::PrintF("| %s | %.1f | %.2f× its size | 4× %s |\n", what,
                 Seconds(Clock::now() - start), multiple,
                 Verdict(multiple < 4));
  };
  measure("up", [&] { Must(model.Upload(file)); });
  measure("down, unchanged", [&] {
    if (Must(model.Download()).data() != file) {
      throw std::runtime_error("the checkpoint came down changed");
    }
  });
  Must(model.Normalize(std::vector<float>(8192, 1), "prior_count: 1000"));
  measure("down, with new statistics", [&] { Must(model.Download()); });
}

}  // namespace
}  // namespace reflexd

int main(int argc, char** argv) {
  if (argc == 2) {
    absl::PrintF("%f\n", reflexd::Change(argv[1]));
    return 0;
  }
  absl::PrintF(
      "| 64 robots | the operator's process | quiet p99, µs | p99 during 100 "
      "uploads and 1,000 updates | ratio | seconds that they took | target |\n"
      "| --- | --- | --- | --- | --- | --- | --- |\n");
  reflexd::MeasureLatency(100, /*apart=*/true);
  for (const double rate_hz : {100, 0})
    reflexd::MeasureLatency(rate_hz, /*apart=*/false);
  reflexd::MeasureLargeCheckpoint();
}
