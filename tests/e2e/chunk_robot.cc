// One robot on the C++ client's ChunkSession, for the tests in tests/python.
// Each line of its input is a command:
//
//   step OBSERVATION...   prints the action, or the error's code and message
//   frame PATH            the same for a picture, as BGR from 0 to 1
//   info                  prints the tick and the version
//   close                 prints its code
//   reset
//
// Usage: chunk_robot MODEL RATE|none blend|cut [JOINT...]

#include <fstream>
#include <iostream>
#include <iterator>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "reflexd/chunk_session.h"

namespace {

void Print(const absl::StatusOr<absl::Span<const float>>& action) {
  if (!action.ok()) std::cout << action.status();
  for (const float value : action.value_or(absl::Span<const float>()))
    std::cout << value << ' ';
  std::cout << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv, argv + argc);
  const auto client = reflexd::client::Client::Connect({});
  if (argc < 4 || !client.ok()) return 2;
  std::optional<double> rate;
  if (arguments[2] != "none") rate = std::stod(arguments[2]);
  reflexd::client::ChunkSession session(
      *client, arguments[1], "r", rate,
      {.blend = arguments[3] == "blend",
       .timeout = std::chrono::minutes(1),
       .joints = {arguments.begin() + 4, arguments.end()}});
  std::cout.precision(9);
  for (std::string line; std::getline(std::cin, line); std::cout.flush()) {
    std::istringstream words(line);
    std::string command;
    words >> command;
    if (command == "step") {
      std::vector<float> observation;
      for (std::string word; words >> word;)
        observation.push_back(std::stof(word));
      Print(session.Step(observation));
    }
    if (std::string path; command == "frame" && words >> path) {
      std::ifstream file(path, std::ios::binary);
      const std::vector<uint8_t> bytes(std::istreambuf_iterator<char>(file),
                                       {});
      Print(session.StepInputs(
          {{.frames = {.files = {bytes}, .bgr = true, .range = {{0, 1}}}}}));
    }
    if (command == "info")
      std::cout << session.info().tick << ' ' << session.info().version << '\n';
    if (command == "close") std::cout << session.Close() << '\n';
    if (command == "reset") session.Reset();
  }
}
