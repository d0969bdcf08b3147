// One robot on the C++ client, for the tests in tests/python. Each line of its
// input is "reset", "shared", or "step", a timeout in milliseconds and the
// observation. For a step it prints the action, or the code of the error, and
// for "shared" whether it uses shared memory.
//
//   scripted_robot MODEL ID

#include <chrono>
#include <cstdio>
#include <iostream>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

#include "reflexd/session.h"

int main(int argc, char** argv) {
  const auto client = reflexd::client::Client::Connect({});
  if (argc != 3 || !client.ok()) return 2;
  reflexd::client::Session session(*client, argv[1], argv[2]);
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    std::string command;
    int timeout_ms = 0;
    words >> command >> timeout_ms;
    if (command == "reset") {
      session.Reset();
      continue;
    }
    if (command == "shared") {
      std::printf("%d\n", session.uses_shared_memory() ? 1 : 0);
      continue;
    }
    const std::vector<float> observation(std::istream_iterator<float>(words),
                                         {});
    const auto action =
        session.Step(observation, std::chrono::steady_clock::now() +
                                      std::chrono::milliseconds(timeout_ms));
    if (action.ok()) {
      for (const float value : *action) std::printf("%.9g ", value);
      std::printf("\n");
    } else {
      std::printf("%s\n",
                  absl::StatusCodeToString(action.status().code()).c_str());
    }
  }
}
