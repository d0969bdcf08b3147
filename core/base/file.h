#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace reflexd {

// Reads a whole file or pipe of at most `max_bytes`. Errors name the path.
absl::StatusOr<std::string> ReadFile(const std::string& path,
                                     int64_t max_bytes);

// Replaces `path` in one step: a reader, or a crash, sees the old contents or
// the new ones. A file that exists keeps its permissions.
absl::Status WriteFile(const std::string& path, absl::string_view contents);

}  // namespace reflexd
