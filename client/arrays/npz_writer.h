#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace reflexd::arrays {

struct RawArray {
  std::string type;  // As NumPy writes it, such as "<f4".
  std::vector<int64_t> shape;
  std::string bytes;
};

// Text as NumPy's own kind of string. It must be UTF-8.
absl::StatusOr<RawArray> TextArray(const std::vector<std::string>& texts);

// As numpy.savez writes it, except that no name becomes a path: see MemberName.
absl::StatusOr<std::string> WriteNpz(
    const std::map<std::string, RawArray>& arrays);

}  // namespace reflexd::arrays
