#include "client/cli/values.h"

#include <cmath>

#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd::cli {

absl::StatusOr<std::vector<NamedValues>> ParseValues(absl::string_view text) {
  if (!IsUtf8(text)) return Invalid("the values are not UTF-8 text");
  // A byte-order mark, a no-break space and a typeset minus come with pasting.
  const std::string plain = absl::StrReplaceAll(
      text, {{"\uFEFF", ""}, {"\u00A0", " "}, {"\u2212", "-"}, {"=", " = "}});
  const std::vector<absl::string_view> words = absl::StrSplit(
      plain, absl::ByAnyChar(" \t\r\n,;[]()"), absl::SkipEmpty());

  std::vector<NamedValues> inputs;
  for (size_t i = 0; i < words.size(); ++i) {
    if (i + 1 < words.size() && words[i + 1] == "=") {
      if (!inputs.empty() && inputs.front().name.empty()) {
        return Invalid("the values before %s have no port; name every input",
                       Quote(words[i]));
      }
      inputs.push_back({.name = std::string(words[i++])});
      continue;
    }
    float value = 0;
    if (!absl::SimpleAtof(words[i], &value) || !std::isfinite(value)) {
      return Invalid(
          "%s is not a finite 32-bit number; write values as 0.5,-1,2e-3, or "
          "as PORT=0.5,-1 for each of several inputs",
          Quote(words[i]));
    }
    if (inputs.empty()) inputs.emplace_back();
    inputs.back().values.push_back(value);
  }
  if (inputs.empty()) {
    return Invalid(
        "no values were given; put them after the model's name, or pipe them "
        "in");
  }
  return inputs;
}

}  // namespace reflexd::cli
