// One robot on the C++ client, for the tests in tests/python. Each line of its
// input is a command:
//
//   step TIMEOUT_MS OBSERVATION...    prints the action, or the error's code
//   files TIMEOUT_MS (KIND PORT PATH)...
//                                     the same, from files. KIND is raw, frame,
//                                     or bgr for a frame from 0 to 1.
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
#include <deque>
#include <fstream>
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

auto ReadDeadline(std::istream& words) {
  int timeout_ms = 0;
  words >> timeout_ms;
  return std::chrono::steady_clock::now() +
         std::chrono::milliseconds(timeout_ms);
}

void PrintAction(const absl::StatusOr<absl::Span<const float>>& action) {
  if (!action.ok()) return PrintCode(action.status());
  for (const float value : *action) std::printf("%.9g ", value);
  std::printf("\n");
}

void Step(Session& session, std::istream& words) {
  const auto deadline = ReadDeadline(words);
  PrintAction(session.Step(Rest(words), deadline));
}

void StepOnFiles(Session& session, std::istream& words) {
  const auto deadline = ReadDeadline(words);
  std::deque<std::vector<uint8_t>> files;
  std::vector<reflexd::client::Input> inputs;
  for (std::string kind, port, path; words >> kind >> port >> path;) {
    std::ifstream file(path, std::ios::binary);
    files.emplace_back(std::istreambuf_iterator<char>(file),
                       std::istreambuf_iterator<char>());
    reflexd::client::Input& input = inputs.emplace_back();
    input.name = port;
    if (kind == "raw") {
      input.bytes = files.back();
    } else {
      input.frames.files = {files.back()};
    }
    if (kind == "bgr") {
      input.frames.bgr = true;
      input.frames.range = {0, 1};
    }
  }
  PrintAction(session.StepInputs(inputs, deadline));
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
    if (command == "files") StepOnFiles(session, words);
    if (command == "report") Report(session, words);
    if (command == "close") PrintCode(session.Close());
    if (command == "reset") session.Reset();
    if (command == "shared")
      std::printf("%d\n", session.uses_shared_memory() ? 1 : 0);
    if (command == "clamped") std::printf("%u\n", session.info().clamped);
  }
}
