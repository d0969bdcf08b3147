#pragma once

// Values as people type them, for the server's flags and for reflexctl.

#include <chrono>
#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace reflexd {

absl::Status ParseUnsigned(absl::string_view text, uint64_t& target);
absl::Status ParseFinite(absl::string_view text, double& target);
// Protobuf refuses other bytes in a string, with no hint of the cause.
absl::Status CheckUtf8(absl::string_view text);

absl::StatusOr<bool> ParseBool(absl::string_view text);
absl::StatusOr<int64_t> ParseCount(absl::string_view text, int64_t least,
                                   int64_t most);
absl::StatusOr<int64_t> ParseBytes(absl::string_view text, int64_t most);
absl::StatusOr<std::chrono::nanoseconds> ParseDuration(absl::string_view text);

}  // namespace reflexd
