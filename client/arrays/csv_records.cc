#include "client/arrays/csv_records.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd::arrays {
namespace {

constexpr size_t kMaxColumns = size_t{1} << 24;

// A spreadsheet's error also starts with '#', and its row must not vanish.
bool IsComment(absl::string_view line) {
  if (!absl::StartsWith(line, "#")) return false;
  const absl::string_view word = line.substr(0, line.find_first_of(",;|\t \n"));
  const bool error = word == "#N/A" || word == "#NV" ||
                     (word.size() > 2 && absl::ascii_isupper(word[1]) &&
                      (word.back() == '!' || word.back() == '?'));
  return !error;
}

}  // namespace

absl::StatusOr<std::string> DecodeText(std::string bytes) {
  if (bytes.starts_with("\xfe\xff") || bytes.starts_with("\xff\xfe")) {
    absl::StatusOr<std::string> text = Recode(bytes, "UTF-16", "UTF-8");
    if (!text.ok())
      return Invalid("%s; save it as UTF-8", text.status().message());
    bytes = *std::move(text);
  }
  if (bytes.find('\0') != bytes.npos) {
    return Invalid(
        "it is not .npy, .npz, or CSV text in UTF-8 or in UTF-16 with a "
        "byte-order mark; save it as one of those");
  }
  absl::StrReplaceAll({{"\r\r\n", "\n"},
                       {"\r\n", "\n"},
                       {"\r", "\n"},
                       {"\uFEFF", ""},
                       {"\u00A0", " "},
                       {"\u2212", "-"}},
                      &bytes);
  if (absl::EndsWith(bytes, "\x1a")) bytes.pop_back();  // DOS's end of file.
  return bytes;
}

void RecordReader::SkipPadding() {
  while (!rest_.empty() &&
         (rest_[0] == ' ' || (rest_[0] == '\t' && separator_ != '\t'))) {
    rest_.remove_prefix(1);
  }
}

bool RecordReader::AtCellEnd(size_t at) const {
  return at == rest_.size() || rest_[at] == '\n' || rest_[at] == separator_ ||
         (rest_[at] == '\t' && separator_ == ' ');
}

absl::StatusOr<absl::string_view> RecordReader::ReadCell() {
  size_t end = 0;
  if (!absl::ConsumePrefix(&rest_, "\"")) {
    while (!AtCellEnd(end)) ++end;
    const absl::string_view cell = rest_.substr(0, end);
    rest_.remove_prefix(end);
    return cell;
  }
  end = rest_.find('"');
  while (end != rest_.npos && absl::StartsWith(rest_.substr(end), "\"\""))
    end = rest_.find('"', end + 2);
  if (end == rest_.npos) return Invalid("a quote is never closed");
  const absl::string_view cell = rest_.substr(0, end);
  line_ += std::ranges::count(cell, '\n');
  rest_.remove_prefix(end + 1);
  if (separator_ != ' ') SkipPadding();
  if (!AtCellEnd(0)) return Invalid("text follows a closing quote");
  return cell;
}

absl::StatusOr<bool> RecordReader::Next(Record& record) {
  for (record.cells.clear(); record.cells.empty(); ++line_) {
    SkipPadding();
    if (rest_.empty()) return false;
    record.line = line_;
    if (IsComment(rest_))
      rest_.remove_prefix(std::min(rest_.find('\n'), rest_.size()));
    while (!rest_.empty() && rest_[0] != '\n') {
      const absl::StatusOr<absl::string_view> cell = ReadCell();
      if (!cell.ok()) {
        return Within(absl::StrFormat("line %d, column %d", record.line,
                                      record.cells.size() + 1),
                      cell.status());
      }
      if (record.cells.size() == kMaxColumns)
        return Invalid("line %d has over %d columns", line_, kMaxColumns);
      record.cells.push_back(absl::StripAsciiWhitespace(*cell));
      const bool separated = !rest_.empty() && rest_[0] == separator_;
      if (separated) rest_.remove_prefix(1);
      record.width = record.cells.size() + (separated && separator_ != ' ');
      SkipPadding();
    }
    absl::ConsumePrefix(&rest_, "\n");
    while (!record.cells.empty() && record.cells.back().empty())
      record.cells.pop_back();
  }
  return true;
}

}  // namespace reflexd::arrays
