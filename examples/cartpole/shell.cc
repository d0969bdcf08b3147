#include "examples/cartpole/shell.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"

namespace cartpole {

std::string ShellWord(const std::string& word) {
  const bool plain = std::ranges::all_of(word, [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("/.-_=:", c);
  });
  if (plain) return word;
  return absl::StrCat("'", absl::StrReplaceAll(word, {{"'", "'\\''"}}), "'");
}

std::optional<std::string> FindProgram(const std::string& program,
                                       const std::string& directory) {
  const auto is_in = [&](absl::string_view folder) {
    return access(absl::StrCat(folder, "/", program).c_str(), X_OK) == 0;
  };
  const absl::string_view path = absl::NullSafeStringView(std::getenv("PATH"));
  for (const absl::string_view folder : absl::StrSplit(path, ':')) {
    if (is_in(folder)) return program;
  }
  if (is_in(directory)) return ShellWord(absl::StrCat(directory, "/", program));
  return std::nullopt;
}

}  // namespace cartpole
