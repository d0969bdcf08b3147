#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace reflexd {

// A user's text, made safe for a message or a log: in single quotes, with
// control and non-UTF-8 bytes escaped, and cut short when it is very long.
std::string Quote(absl::string_view text);

// `text` with control characters and bytes that are not UTF-8 written as \xNN.
std::string Printable(absl::string_view text);

bool IsUtf8(absl::string_view text);

// Converts between encodings, which have iconv's names. Malformed text is
// INVALID_ARGUMENT.
absl::StatusOr<std::string> Recode(absl::string_view text, const char* from,
                                   const char* to);

// "512 B", "1.5 KiB", "2.0 GiB".
std::string FormatBytes(int64_t bytes);

}  // namespace reflexd
