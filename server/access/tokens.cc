#include "server/access/tokens.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/base/sha256.h"
#include "core/base/status.h"

namespace reflexd {
namespace {

constexpr size_t kMaxTokenNameBytes = 128;
constexpr size_t kMinTokenBytes = 16;
constexpr size_t kMaxTokenBytes = 4096;  // Headers may have 8 KiB in all.

bool IsVisibleAscii(absl::string_view text) {
  return std::ranges::all_of(text, absl::ascii_isgraph);
}

}  // namespace

absl::StatusOr<Tokens> Tokens::Parse(absl::string_view text) {
  absl::ConsumePrefix(&text, "\xEF\xBB\xBF");
  // As `command > file` leaves it, while the command runs or after it has
  // failed.
  if (text.empty()) return Tokens().CheckNotEmpty();
  if (absl::StrContains(text, '\0'))
    return Invalid("it is not plain text; save it as UTF-8");
  Tokens tokens;
  int number = 0;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    RETURN_IF_ERROR(
        Within(absl::StrFormat("line %d", ++number), tokens.Add(line)));
  }
  return tokens;
}

absl::Status Tokens::CheckNotEmpty() const {
  if (!callers_.empty()) return absl::OkStatus();
  return Invalid("it has no token; write lines of NAME ROLE TOKEN");
}

absl::Status Tokens::Add(absl::string_view line) {
  std::vector<absl::string_view> words =
      absl::StrSplit(line, absl::ByAnyChar(" \t\r"), absl::SkipEmpty());
  words.erase(std::ranges::find(words, '#', &absl::string_view::front),
              words.end());
  if (words.empty()) return absl::OkStatus();
  if (words.size() != 3) {
    return Invalid("it has %d words where NAME ROLE TOKEN are three",
                   words.size());
  }
  const std::string role = absl::AsciiStrToLower(words[1]);
  if (role != "robot" && role != "operator")
    return Invalid("its second word, the role, must be robot or operator");
  if (words[0].size() > kMaxTokenNameBytes || !IsVisibleAscii(words[0])) {
    return Invalid("its name must be at most %d ASCII characters",
                   kMaxTokenNameBytes);
  }
  const absl::string_view token = words[2];
  if (token.size() < kMinTokenBytes || token.size() > kMaxTokenBytes ||
      !IsVisibleAscii(token)) {
    return Invalid(
        "its token must be %d to %d ASCII characters; `openssl rand -hex 24` "
        "makes one",
        kMinTokenBytes, kMaxTokenBytes);
  }
  if (token.front() == token.back() && absl::StrContains("\"'", token.front()))
    return Invalid("its token is in quotes; leave them out");
  const Caller caller{std::string(words[0]),
                      role == "robot" ? Role::kRobot : Role::kOperator};
  if (callers_.emplace(Sha256Hex(token), caller).second)
    return absl::OkStatus();
  return Invalid("an earlier line has the same token; give each its own");
}

absl::StatusOr<Caller> Tokens::Identify(absl::string_view authorization) const {
  constexpr absl::string_view kScheme = "bearer ";
  // perf_analyzer sends all that follows the colon of its -H.
  authorization = absl::StripLeadingAsciiWhitespace(authorization);
  if (!absl::StartsWithIgnoreCase(authorization, kScheme)) {
    return absl::UnauthenticatedError(
        "this server needs a token; send the header 'authorization: Bearer "
        "TOKEN'");
  }
  const auto found = callers_.find(Sha256Hex(
      absl::StripAsciiWhitespace(authorization.substr(kScheme.size()))));
  if (found != callers_.end()) return found->second;
  return absl::UnauthenticatedError(
      "this server does not know the token; check it against the --tokens "
      "file");
}

}  // namespace reflexd
