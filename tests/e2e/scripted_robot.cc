// One robot on the C++ client, for the tests in tests/python. Each line of its
// input is a command:
//
//   step TIMEOUT_MS OBSERVATION...    prints the action, or the error's code
//   report REWARD FLAGS EXECUTED...   prints its code. FLAGS is the sum of 1
//   for
//                                     terminated and 2 for truncated.
//   close                             prints its code
//   shared, clamped                   print that fact of the last step
//   reset
//
// Usage: scripted_robot [--explore] MODEL ID [JOINT...]

#include <chrono>
#include <cstdio>
#include <iostream>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

#include "reflexd/session.h"

namespace {

using reflexd::client::Session;

void PrintCode(const absl::Status& status) {
  std::printf("%s\n", absl::StatusCodeToString(status.code()).c_str());
}

std::vector<float> Rest(std::istream& words) {
  return {std::istream_iterator<float>(words), {}};
}

void Step(Session& session, std::istream& words) {
  int timeout_ms = 0;
  words >> timeout_ms;
  const auto action =
      session.Step(Rest(words), std::chrono::steady_clock::now() +
                                    std::chrono::milliseconds(timeout_ms));
  if (!action.ok()) return PrintCode(action.status());
  for (const float value : *action) std::printf("%.9g ", value);
  std::printf("\n");
}

void Report(Session& session, std::istream& words) {
  std::string reward;  // A stream would not read "nan".
  int flags = 0;
  words >> reward >> flags;
  const std::vector<float> executed = Rest(words);
  PrintCode(session.Report({.reward = std::stof(reward),
                            .terminated = (flags & 1) != 0,
                            .truncated = (flags & 2) != 0,
                            .executed = executed}));
}

}  // namespace

int main(int argc, char** argv) {
  const auto client = reflexd::client::Client::Connect({});
  const bool explore = argc > 1 && std::string(argv[1]) == "--explore";
  const std::vector<std::string> given(argv + (explore ? 2 : 1), argv + argc);
  if (given.size() < 2 || !client.ok()) return 2;
  Session session(
      *client, given[0], given[1],
      {.joints = {given.begin() + 2, given.end()}, .explore = explore});
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    std::string command;
    words >> command;
    if (command == "step") Step(session, words);
    if (command == "report") Report(session, words);
    if (command == "close") PrintCode(session.Close());
    if (command == "reset") session.Reset();
    if (command == "shared")
      std::printf("%d\n", session.uses_shared_memory() ? 1 : 0);
    if (command == "clamped") std::printf("%u\n", session.info().clamped);
  }
}
