#pragma once

// The formats behind arrays.h.

#include <clocale>

#include "absl/strings/string_view.h"
#include "client/arrays/arrays.h"

namespace reflexd::arrays {

inline constexpr absl::string_view kNpyMagic = "\x93NUMPY";

// libarchive converts names through the thread's locale, and drops what won't
// fit. This makes that UTF-8 while it lives.
class Utf8Names {
 public:
  Utf8Names() = default;
  Utf8Names(const Utf8Names&) = delete;
  ~Utf8Names() {
    uselocale(before_);
    if (utf8_ != nullptr) freelocale(utf8_);
  }

 private:
  const locale_t utf8_ = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  const locale_t before_ = uselocale(utf8_);
};

// An array's name as the name of a file in an .npz, without ".npy". Whatever
// would make it a path is percent-encoded, as in a URL.
std::string MemberName(absl::string_view array);

absl::StatusOr<Array> ReadNpy(std::string bytes, bool allows_text = false);
absl::StatusOr<File> ReadNpz(absl::string_view bytes, const Options& options);
// Its array is [rows, columns], or it has one for each port that it names.
absl::StatusOr<File> ReadCsv(std::string bytes, const CsvOptions& options);

}  // namespace reflexd::arrays
