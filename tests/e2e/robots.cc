// Robots on the C++ client, for the tests in tests/python. Each prints a line
// for each step: its id, the step's number, the observation and the action.
//
//   robots MODEL COUNT [TIMEOUT_MS]
//
// It ends on SIGINT, or with 1 on any error but the miss of a given timeout.

#include <atomic>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#include "reflexd/session.h"

namespace {

std::atomic<bool> stop = false;

void Check(const absl::Status& status) {
  if (status.ok()) return;
  std::fprintf(stderr, "%s\n", status.ToString().c_str());
  std::_Exit(1);
}

void Run(const reflexd::client::Client& client, const char* model, int robot,
         int timeout_ms) {
  const std::string id = "cpp-" + std::to_string(robot);
  reflexd::client::Session session(client, model, id,
                                   {.timeout = std::chrono::milliseconds(
                                        timeout_ms > 0 ? timeout_ms : 60'000)});
  std::vector<float> observation(22, static_cast<float>(robot) / 10);
  while (!stop) {
    const auto action = session.Step(observation);
    if (timeout_ms > 0 && absl::IsDeadlineExceeded(action.status())) continue;
    Check(action.status());
    std::string line = id + " " + std::to_string(session.info().step);
    for (const auto values : {absl::MakeConstSpan(observation), *action}) {
      for (const float value : values) {
        char text[32];
        std::snprintf(text, sizeof(text), " %.9g", value);
        line += text;
      }
    }
    std::printf("%s\n", line.c_str());
    for (size_t i = 0; i < observation.size(); ++i)
      observation[i] =
          std::sin(3 * observation[i] + (*action)[i % action->size()] +
                   static_cast<float>(i));
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) return 2;
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  std::signal(SIGINT, [](int) { stop = true; });
  const auto client = reflexd::client::Client::Connect({});
  Check(client.status());
  std::vector<std::jthread> robots;
  for (int robot = 0; robot < std::atoi(argv[2]); ++robot)
    robots.emplace_back(Run, *client, argv[1], robot,
                        argc > 3 ? std::atoi(argv[3]) : 0);
}
