#include <archive.h>
#include <archive_entry.h>

#include <algorithm>
#include <array>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "client/arrays/readers.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd::arrays {
namespace {

constexpr int kMaxMembers = 100'000;

absl::Status Damaged(archive* zip) {
  const char* cause = archive_error_string(zip);
  return Invalid("the .npz is cut short or damaged (%s); copy it again",
                 Printable(cause != nullptr ? cause : "no directory"));
}

// Takes the member's size from `budget`.
absl::StatusOr<Array> Unpack(archive* zip, int64_t size, int64_t& budget,
                             bool allows_text) {
  if (size < 0 || size > budget) {
    return Invalid("it unpacks to more than the limit of %s; split the file",
                   FormatBytes(kMaxBytes));
  }
  budget -= size;
  std::string bytes;
  std::array<char, 1 << 16> block;
  while (const la_ssize_t count =
             archive_read_data(zip, block.data(), block.size())) {
    if (count < 0 || std::ssize(bytes) + count > size) return Damaged(zip);
    bytes.append(block.data(), count);
  }
  return ReadNpy(std::move(bytes), allows_text);
}

// A recording's file has format 1 unless a single number of this name says
// more. A port of that name has an array with axes, and the number then gets a
// suffix.
constexpr char kRecordingFormatName[] = "reflexd_recording";

absl::Status CheckRecordingFormat(const absl::StatusOr<Array>& member) {
  if (!member.ok() || !member->shape.empty() || !member->type.IsSupported())
    return absl::OkStatus();
  double format = 0;
  member->Read(0, {&format, 1});
  if (format <= 1) return absl::OkStatus();
  return Invalid(
      "it is a recording of format version %g, and this program reads up to 1; "
      "upgrade it",
      format);
}

}  // namespace

std::string MemberName(absl::string_view array) {
  std::string member;
  for (size_t i = 0; i < array.size(); ++i) {
    const absl::string_view rest = array.substr(i);
    const char c = rest[0];
    const bool dots = c == '.' && (i == 0 || array[i - 1] == '.' ||
                                   absl::StartsWith(rest, ".."));
    const bool drive = c == ':' && i == 1 && absl::ascii_isalpha(array[0]);
    const bool escape = c == '%' && rest.size() > 2 &&
                        absl::ascii_isxdigit(rest[1]) &&
                        absl::ascii_isxdigit(rest[2]);
    if (c == '/' || c == '\\' || dots || drive || escape) {
      absl::StrAppendFormat(&member, "%%%02X", c);
    } else {
      member += c;
    }
  }
  return member;
}

std::string ArrayName(absl::string_view member) {
  std::string array;
  for (size_t i = 0; i < member.size(); ++i) {
    const absl::string_view digits = member.substr(i + 1, 2);
    const bool escaped = member[i] == '%' && digits.size() == 2 &&
                         std::ranges::all_of(digits, absl::ascii_isxdigit);
    array +=
        escaped ? static_cast<char>(std::stoi(std::string(digits), nullptr, 16))
                : member[i];
    if (escaped) i += 2;
  }
  return array;
}

absl::StatusOr<File> ReadNpz(absl::string_view bytes, const Options& options) {
  const std::vector<std::string>& names = options.names;
  const Utf8Names utf8;
  const std::unique_ptr<archive, int (*)(archive*)> zip(archive_read_new(),
                                                        archive_read_free);
  archive_read_support_format_zip_seekable(zip.get());
  if (archive_read_open_memory(zip.get(), bytes.data(), bytes.size()) !=
      ARCHIVE_OK) {
    return Damaged(zip.get());
  }
  // NumPy writes a name as it is, and WriteNpz escapes it.
  std::map<std::string, absl::string_view> names_by_member;
  for (const std::string& name : names) names_by_member[name] = name;
  for (const std::string& name : names)
    names_by_member[MemberName(name)] = name;
  File file;
  int64_t budget = kMaxBytes;
  for (int members = 0;; ++members) {
    archive_entry* entry = nullptr;
    const int result = archive_read_next_header(zip.get(), &entry);
    if (result == ARCHIVE_EOF) break;
    if (result != ARCHIVE_OK || archive_entry_pathname(entry) == nullptr)
      return Damaged(zip.get());
    if (members == kMaxMembers)
      return Invalid("it has over %d members; split the file", kMaxMembers);
    absl::string_view path = archive_entry_pathname(entry);
    if (!absl::ConsumeSuffix(&path, ".npy") ||
        absl::StartsWith(path, "__MACOSX/"))
      continue;
    const auto asked = names_by_member.find(std::string(path));
    const std::string name(asked == names_by_member.end() ? path
                                                          : asked->second);
    const bool may_be_format = absl::StartsWith(path, kRecordingFormatName);
    if (names.empty() || asked != names_by_member.end() || may_be_format) {
      file.arrays[name] = Unpack(zip.get(), archive_entry_size(entry), budget,
                                 options.allows_text);
      if (may_be_format)
        RETURN_IF_ERROR(CheckRecordingFormat(file.arrays[name]));
    } else {
      file.arrays[name] = absl::FailedPreconditionError("it was not asked for");
    }
  }
  if (file.arrays.empty()) {
    return Invalid(
        "it is a zip file with no NumPy array, such as a spreadsheet or what "
        "torch.save writes; use numpy.savez, or save it as CSV");
  }
  return file;
}

}  // namespace reflexd::arrays
