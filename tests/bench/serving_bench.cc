// Streamed steps through a real reflexd, beside bare gRPC echo servers under
// the same load generator, and the memory that sessions take.

#include <cstdio>
#include <fstream>
#include <thread>

#include "absl/strings/match.h"
#include "client/load/load.h"
#include "tests/bench/statistics.h"
#include "tests/e2e/client.h"
#include "tests/e2e/harness.h"
#include "tests/support/corpus.h"

namespace reflexd {
namespace {

constexpr int kRounds = 15;
constexpr int64_t kInputSize = 22;

struct Load {
  int streams;
  int connections;
  int sessions_per_message;
};

constexpr Load kLoads[] = {
    {1, 1, 1}, {64, 64, 1}, {64, 1, 1}, {1, 1, 256}, {4, 4, 256}};

std::vector<std::string> ServerFlags() {
  return {"--device", "cpu", "--model",
          "m=" + (HaveCorpus() ? ReadRltoolsCase("raptor").model_path
                               : QuadrotorPolicyPath())};
}

// A request for `count` sessions with ids as long as a UUID.
api::EvaluateStepRequest RequestFor(int first, int count, uint64_t step) {
  std::vector<std::string> ids(count);
  for (int i = 0; i < count; ++i) ids[i] = absl::StrFormat("%036d", first + i);
  auto request =
      StepRequestFor("m", ids, std::vector<float>(count * kInputSize, 0.5F),
                     std::vector<uint64_t>(count, step));
  request.mutable_resets()->Resize(count, true);
  return request;
}

class Echo {
 public:
  Echo(const std::vector<std::string>& kind, const std::string& reply)
      : name(kind[0] + (kind.size() > 1 ? " × " + kind[1] : "")),
        process_(CommandFor(kind, reply)) {
    Await("the echo server",
          [&] { return absl::EndsWith(process_.out(), "\n"); });
    address = "127.0.0.1:" + std::to_string(std::stoi(process_.out()));
  }

  std::string name;
  std::string address;

 private:
  static Command CommandFor(std::vector<std::string> kind,
                            const std::string& reply) {
    kind.insert(kind.begin(), ProgramPath("echo_server"));
    return {.arguments = kind, .input = reply};
  }

  Process process_;
};

double MessagesPerSecond(const std::string& address, const Load& load) {
  const LoadReport report =
      Must(RunLoad({.target = {.server = address},
                    .model = "m",
                    .inputs = {{"input", kInputSize}},
                    .streams = load.streams,
                    .sessions_per_message = load.sessions_per_message,
                    .connections = load.connections,
                    .warmup = std::chrono::milliseconds(100),
                    .duration = std::chrono::milliseconds(400),
                    .close_sessions = false}));
  if (!report.errors.empty()) {
    throw std::runtime_error(report.errors.begin()->second.first_message);
  }
  return report.messages_per_second;
}

std::unique_ptr<Echo> FastestEcho(const Load& load, const std::string& reply) {
  const std::string cores = std::to_string(std::thread::hardware_concurrency());
  std::unique_ptr<Echo> fastest;
  double best = 0;
  for (const std::vector<std::string>& kind :
       {std::vector<std::string>{"callback"},
        {"queue", "1"},
        {"queue", cores}}) {
    auto echo = std::make_unique<Echo>(kind, reply);
    std::vector<double> rates(3);
    for (double& rate : rates) rate = MessagesPerSecond(echo->address, load);
    if (Median(rates) < best) continue;
    best = Median(rates);
    fastest = std::move(echo);
  }
  return fastest;
}

void MeasureRate(const Load& load) {
  const Server server(ServerFlags());
  const auto echo = FastestEcho(
      load, Must(TestClient(server.address())
                     .Step(RequestFor(0, load.sessions_per_message, 1000)))
                .SerializeAsString());
  Comparison rates;
  for (int round = 0; round < kRounds; ++round) {
    rates.ours.push_back(MessagesPerSecond(server.address(), load));
    rates.peer.push_back(MessagesPerSecond(echo->address, load));
  }
  const double steps = Median(rates.ours) * load.sessions_per_message;
  absl::PrintF("| %d | %d | %d | %.0f | %.0f | %.0f (%s) | %.2f× | %s |\n",
               load.streams, load.connections, load.sessions_per_message, steps,
               Median(rates.ours), Median(rates.peer), echo->name,
               rates.Ratio(),
               load.sessions_per_message == 1
                   ? absl::StrFormat("0.85× %s", Verdict(rates.Ratio() >= 0.85))
                   : absl::StrFormat("1M steps/s %s", Verdict(steps >= 1e6)));
  std::fflush(stdout);
}

double ResidentMebibytes(pid_t pid) {
  std::ifstream statm(absl::StrFormat("/proc/%d/statm", pid));
  double pages = 0;
  statm >> pages >> pages;
  return pages * static_cast<double>(sysconf(_SC_PAGESIZE)) / (1 << 20);
}

void MeasureMemory() {
  constexpr int kSessions = 100'000;
  constexpr int kPerMessage = 250;
  Server server(ServerFlags());
  const TestClient client(server.address());
  const double idle = ResidentMebibytes(server.process().pid());
  for (const uint64_t step : {0, 1}) {  // Touches both of a session's slots.
    for (int first = 0; first < kSessions; first += kPerMessage) {
      Must(client.Step(RequestFor(first, kPerMessage, step)));
    }
  }
  const double added = ResidentMebibytes(server.process().pid()) - idle;
  absl::PrintF(
      "\n%d open sessions add %.1f MiB to an idle %.1f MiB (target 64: %s).\n",
      Must(client.GetModel("m")).sessions(), added, idle, Verdict(added < 64));
}

}  // namespace
}  // namespace reflexd

int main() {
  absl::PrintF(
      "Policy: %s\n\n"
      "| streams | connections | sessions a message | steps/s | messages/s | "
      "fastest echo, messages/s | ratio | target |\n"
      "| --- | --- | --- | --- | --- | --- | --- | --- |\n",
      reflexd::HaveCorpus() ? "RAPTOR" : "random weights in RAPTOR's shape");
  for (const auto& load : reflexd::kLoads) reflexd::MeasureRate(load);
  reflexd::MeasureMemory();
}
