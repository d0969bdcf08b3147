#pragma once

// The text of a CSV file: its encoding, lines, quotes and comments.

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace reflexd::arrays {

// From UTF-16 with a byte-order mark, or from UTF-8 or another superset of
// ASCII, to text whose lines end in '\n', with no byte-order marks and with
// plain spaces and minus signs.
absl::StatusOr<std::string> DecodeText(std::string bytes);

struct Record {
  int64_t line = 0;
  // Without their quotes and padding, and without empty ones at the end.
  std::vector<absl::string_view> cells;
  size_t width = 0;  // With those empty ones.
};

// Splits decoded text, which must outlive it and its records.
class RecordReader {
 public:
  // A `separator` of ' ' stands for any run of spaces and tabs.
  RecordReader(absl::string_view text, char separator)
      : rest_(text), separator_(separator) {}

  // Passes over blank lines and comments. False at the end.
  absl::StatusOr<bool> Next(Record& record);

 private:
  void SkipPadding();
  bool AtCellEnd(size_t at) const;
  absl::StatusOr<absl::string_view> ReadCell();

  absl::string_view rest_;
  const char separator_;
  int64_t line_ = 1;
};

}  // namespace reflexd::arrays
