#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace reflexd::cli {

struct NamedValues {
  std::string name;  // Empty if none was given.
  std::vector<float> values;

  bool operator==(const NamedValues&) const = default;
};

// Reads numbers as people type and paste them: "1,-2", "[1 -2]", "(1; -2)", or
// for several ports "position=1,2 goal=[3]". Brackets carry no shape.
absl::StatusOr<std::vector<NamedValues>> ParseValues(absl::string_view text);

}  // namespace reflexd::cli
