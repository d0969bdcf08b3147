#pragma once

// The formats behind arrays.h.

#include "absl/strings/string_view.h"
#include "client/arrays/arrays.h"

namespace reflexd::arrays {

inline constexpr absl::string_view kNpyMagic = "\x93NUMPY";

absl::StatusOr<Array> ReadNpy(std::string bytes);
absl::StatusOr<File> ReadNpz(absl::string_view bytes,
                             const std::vector<std::string>& names);
// The array is [rows, columns].
absl::StatusOr<File> ReadCsv(std::string bytes, const CsvOptions& options);

}  // namespace reflexd::arrays
