#pragma once

#include <string>
#include <vector>

#include "tests/e2e/harness.h"

namespace reflexd {

using Words = std::vector<std::string>;

inline std::string CartPolePath() {
  return SourcePath("tests/data/cartpole.json");
}

inline Finished Reflexctl(Words words, const std::string& input = "",
                          const Words& environment = {}) {
  words.insert(words.begin(), ProgramPath("reflexctl"));
  return RunCommand({words, environment, input});
}

inline std::string Output(const Finished& outcome) {
  EXPECT_EQ(outcome.exit_code, 0) << outcome.err;
  return outcome.out;
}

inline testing::AssertionResult Fails(const Finished& outcome, int exit_code,
                                      const std::string& words) {
  if (outcome.exit_code == exit_code && outcome.out.empty() &&
      outcome.err.find(words) != std::string::npos &&
      outcome.err.find('\n') + 1 == outcome.err.size()) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "exit code " << outcome.exit_code
                                     << ": " << outcome.out << outcome.err;
}

}  // namespace reflexd
