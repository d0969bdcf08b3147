#include "client/arrays/arrays.h"

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "client/arrays/readers.h"
#include "core/base/file.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd::arrays {
namespace {

constexpr struct {
  const char* magic;
  const char* what;
} kForeignFormats[] = {
    {"\x80", "a pickle, which is never loaded"},
    {"\x1f\x8b", "compressed with gzip"},
    {"\x89HDF", "an HDF5 file"},
    {"PAR1", "a Parquet file"},
    {"\xd0\xcf\x11\xe0", "a spreadsheet"},
};

}  // namespace

absl::StatusOr<const Array*> File::Find(const std::string& name) const {
  const auto found =
      name.empty() && arrays.size() == 1 ? arrays.begin() : arrays.find(name);
  if (found != arrays.end()) {
    if (found->second.ok()) return &*found->second;
    return Within("array " + Quote(found->first), found->second.status());
  }
  if (arrays.contains(""))
    return Invalid("its one array has no name; leave out --array");
  return Invalid(
      "it has %s; choose one of %s with --array",
      name.empty() ? "several arrays" : "no array " + Quote(name),
      absl::StrJoin(arrays, ", ", [](std::string* out, const auto& entry) {
        *out += Quote(entry.first);
      }));
}

absl::StatusOr<File> Parse(std::string bytes, const Options& options) {
  for (const auto& [magic, what] : kForeignFormats) {
    if (absl::StartsWith(bytes, magic)) {
      return Invalid("it is %s; save the numbers as .npy, .npz or plain CSV",
                     what);
    }
  }
  const bool zip =
      absl::StartsWith(bytes, "PK\3\4") || absl::StartsWith(bytes, "PK\5\6");
  if (!zip && !absl::StartsWith(bytes, kNpyMagic))
    return ReadCsv(std::move(bytes), options.csv);
  if (!options.csv.columns.empty()) {
    return Invalid(
        "it is not CSV, so --columns does not apply; save only the columns "
        "that you need");
  }
  if (zip) return ReadNpz(bytes, options);
  File file{.is_table = true};
  ASSIGN_OR_RETURN(file.arrays[""], ReadNpy(std::move(bytes)));
  return file;
}

absl::StatusOr<File> Load(const std::string& path, const Options& options) {
  ASSIGN_OR_RETURN(std::string bytes, ReadFile(path, kMaxBytes));
  return Within(Quote(path), Parse(std::move(bytes), options));
}

}  // namespace reflexd::arrays
