#pragma once

#include <optional>
#include <string>

namespace cartpole {

// `word` as a shell must be given it.
std::string ShellWord(const std::string& word);

// What to type to run `program`, if it is on the PATH or in `directory`.
std::optional<std::string> FindProgram(const std::string& program,
                                       const std::string& directory);

}  // namespace cartpole
