#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "server/access/roles.h"

namespace reflexd {

// The bearer tokens that a server accepts. No error repeats a token.
class Tokens {
 public:
  // Lines of "NAME ROLE TOKEN".
  static absl::StatusOr<Tokens> Parse(absl::string_view text);

  // `authorization` is that header's value.
  absl::StatusOr<Caller> Identify(absl::string_view authorization) const;

  absl::Status CheckNotEmpty() const;

 private:
  absl::Status Add(absl::string_view line);

  // By digest, so that the time of a look-up says nothing of a token.
  std::map<std::string, Caller> callers_;
};

}  // namespace reflexd
