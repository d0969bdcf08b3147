#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "client/arrays/csv_records.h"
#include "client/arrays/readers.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd::arrays {
namespace {

// How many records decide the separator, and may come before the numbers.
constexpr int kLeadingRecords = 50;

// With either decimal mark. NaN and infinity count.
std::optional<double> ParseNumber(absl::string_view cell) {
  std::string with_point;
  if (const size_t comma = cell.find(','); comma != cell.npos) {
    if (cell.back() == ',') return std::nullopt;
    with_point = std::string(cell);
    with_point[comma] = '.';
    cell = with_point;
  }
  if (!absl::StartsWith(cell, "+-")) absl::ConsumePrefix(&cell, "+");
  double value = 0;
  const auto [end, error] = std::from_chars(cell.begin(), cell.end(), value);
  if (end != cell.end() || error != std::errc()) return std::nullopt;
  return value;
}

// Whether it could be a column's name, rather than a value, good or bad.
bool IsText(absl::string_view cell) {
  for (const char* missing : {"NA", "N/A", "#N/A", "<NA>", "null", "None"}) {
    if (absl::EqualsIgnoreCase(cell, missing)) return false;
  }
  return !ParseNumber(cell);
}

// The "(m/s)" of "speed (m/s)", once spaces have split it off.
bool IsUnit(absl::string_view cell) {
  return absl::StartsWith(cell, "(") || absl::StartsWith(cell, "[");
}

// "1,234" or "1.234", where the mark might group thousands.
bool LooksGrouped(absl::string_view cell) {
  absl::ConsumePrefix(&cell, "-");
  const size_t mark = cell.find_first_not_of("0123456789");
  return mark >= 1 && mark <= 3 && cell[0] != '0' && cell.size() == mark + 4 &&
         std::ranges::all_of(cell.substr(mark + 1), absl::ascii_isdigit);
}

// What a separator makes of the first records.
struct Trial {
  bool splits = false;
  // In the records that it splits and that hold a number.
  int64_t numbers = 0;
  int64_t texts = 0;
};

Trial TrySeparator(absl::string_view text, char separator) {
  RecordReader reader(text, separator);
  Record record;
  Trial trial;
  for (int i = 0; i < kLeadingRecords && reader.Next(record).value_or(false);
       ++i) {
    if (record.width < 2) continue;
    trial.splits = true;
    const int64_t texts = std::ranges::count_if(record.cells, IsText);
    if (texts == std::ssize(record.cells)) continue;
    trial.texts += texts;
    trial.numbers += std::ssize(record.cells) - texts;
  }
  return trial;
}

// The first separator that yields the most numbers.
char DetectSeparator(absl::string_view text, const CsvOptions& options) {
  char chosen = '|';  // With one column, it leaves each line whole.
  Trial best;
  for (const char separator : {';', '\t', '|', ',', ' '}) {
    if (separator == ',' && options.decimal_mark == ',' &&
        !absl::StrContains(text, "\",\""))
      continue;
    const Trial trial = TrySeparator(text, separator);
    // "1,5 2,5" has two numbers either way, but commas leave "5 2" over.
    const bool cleaner = separator == ' ' && trial.numbers == best.numbers &&
                         trial.texts < best.texts;
    if (trial.numbers > best.numbers || cleaner ||
        (trial.splits && !best.splits)) {
      chosen = separator;
      best = trial;
    }
  }
  return chosen;
}

// Excel reads and writes a first line such as "sep=;". It becomes a comment.
std::optional<char> TakeDeclaredSeparator(std::string& text) {
  if (!absl::StartsWith(text, "sep=") || text.find('\n') != 5)
    return std::nullopt;
  text[0] = '#';
  return text[4];
}

// Whether the cells are 0, 1, 2, ..., as pandas names columns by default.
bool CountsFromZero(absl::Span<const absl::string_view> cells) {
  for (size_t i = 0; i < cells.size(); ++i) {
    if (cells[i] != absl::StrCat(i)) return false;
  }
  return true;
}

class CsvReader {
 public:
  CsvReader(absl::string_view text, char separator, const CsvOptions& options)
      : text_(text),
        records_(text, separator),
        separator_(separator),
        options_(options) {}

  absl::StatusOr<File> Read() && {
    RETURN_IF_ERROR(ReadHeader());
    FindNamesAboveSamples();
    RETURN_IF_ERROR(ChooseColumns());
    std::vector<Array> arrays(groups_.size());
    int64_t rows = 0;
    for (bool more = true; more; ++rows) {
      RETURN_IF_ERROR(AddRow(arrays));
      ASSIGN_OR_RETURN(more, records_.Next(row_));
    }
    RETURN_IF_ERROR(CheckDecimalMarks());
    for (size_t i = 0; i < groups_.size(); ++i) {
      arrays[i].shape = groups_[i].row_shape;
      arrays[i].shape.insert(arrays[i].shape.begin(), rows);
      file_.arrays[groups_[i].array] = std::move(arrays[i]);
    }
    return std::move(file_);
  }

 private:
  // The first value with a decimal mark of one kind.
  struct Sighting {
    std::string place;
    bool may_all_be_grouped = true;
  };

  absl::StatusOr<bool> IsHeading(bool first) const {
    const auto cells = absl::MakeConstSpan(row_.cells);
    if (options_.header) return first && *options_.header;
    if (first && CountsFromZero(cells)) {
      return Invalid(
          "line %d counts from 0, so it may be a pandas header or a sample; "
          "say which with --header or --header=false",
          row_.line);
    }
    if (first && cells[0].empty() && CountsFromZero(cells.subspan(1)))
      return true;
    return std::ranges::all_of(cells, IsText);
  }

  // Leaves the first sample in `row_`. Titles or units may surround the header.
  absl::Status ReadHeader() {
    std::vector<Record> headings;
    while (true) {
      ASSIGN_OR_RETURN(const bool more, records_.Next(row_));
      if (!more || headings.size() == kLeadingRecords) {
        if (headings.empty()) return Invalid("it has no samples");
        return Invalid("it has no row of numbers; line %d, column 1 is %s",
                       headings.back().line, Quote(headings.back().cells[0]));
      }
      ASSIGN_OR_RETURN(const bool heading, IsHeading(headings.empty()));
      if (!heading) break;
      headings.push_back(row_);
    }
    const auto header = std::ranges::max_element(
        headings, {}, [](const Record& r) { return r.cells.size(); });
    for (const Record& other : headings) {
      if (&other == &*header) continue;
      file_.notices.push_back(
          absl::StrFormat("Left out line %d, which is text: %s.", other.line,
                          Quote(other.cells[0])));
    }
    if (header != headings.end()) names_ = header->cells;
    // Names may hold spaces, and a title is not a header.
    if (names_.size() != row_.cells.size() && !names_.empty() &&
        (separator_ == ' ' || names_.size() == 1)) {
      file_.notices.push_back(
          absl::StrFormat("Left out line %d, which is text: %s.", header->line,
                          Quote(names_[0])));
      names_.clear();
    }
    width_line_ = names_.empty() ? row_.line : header->line;
    width_ = names_.empty() ? row_.cells.size() : names_.size();
    return absl::OkStatus();
  }

  // The ports may be named by a line that was not taken for the header: a
  // comment, as numpy.savetxt writes it, a line with another separator, or one
  // below a title that has as many cells.
  void FindNamesAboveSamples() {
    if (options_.header == false || options_.ports.empty()) return;
    const int64_t first =
        names_.empty() ? row_.line - kLeadingRecords : width_line_ + 1;
    int64_t most = CountNamedPorts(names_, options_.ports);
    int64_t number = 0;
    for (absl::string_view line : absl::StrSplit(text_, '\n')) {
      if (++number == row_.line) return;
      if (number < first) continue;
      line.remove_prefix(std::min(line.find_first_not_of("#% "), line.size()));
      for (const char separator : {separator_, ',', ';', '\t', ' '}) {
        Record record;
        if (!RecordReader(line, separator).Next(record).value_or(false))
          continue;
        if (separator == ' ') std::erase_if(record.cells, IsUnit);
        if (record.cells.size() != width_) continue;
        const int64_t named = CountNamedPorts(record.cells, options_.ports);
        if (named <= most) continue;
        most = named;
        names_ = record.cells;
      }
    }
  }

  absl::Status ChooseColumns() {
    for (const std::string& choice : options_.columns)
      RETURN_IF_ERROR(Choose(absl::StripAsciiWhitespace(choice)));
    if (columns_.empty()) ChooseAllButAnIndex();
    // A list of columns is an order, and the user's word. A range only selects.
    if (options_.columns.size() <= 1) {
      const absl::Status status = GroupByName();
      if (options_.columns.empty()) RETURN_IF_ERROR(status);
    }
    if (groups_.empty()) groups_ = {{"", {std::ssize(columns_)}, columns_}};
    return absl::OkStatus();
  }

  void ChooseAllButAnIndex() {
    size_t first = 0;
    while (first + 1 < names_.size() &&
           (names_[first].empty() ||
            absl::StartsWith(names_[first], "Unnamed: "))) {
      file_.notices.push_back(absl::StrFormat(
          "Left out column %d, an index with no name.", ++first));
    }
    for (size_t column = first; column < width_; ++column)
      columns_.push_back(column);
  }

  // Leaves `groups_` empty if the columns are to be taken in their order.
  absl::Status GroupByName() {
    if (names_.empty()) return absl::OkStatus();
    std::vector<absl::string_view> names;
    for (const size_t column : columns_) names.push_back(names_[column]);
    // ONNX exporters also number ports, but pandas' numbers are positions.
    if (std::ranges::none_of(names, IsText)) return absl::OkStatus();
    ASSIGN_OR_RETURN(groups_, GroupColumns(names, options_.ports));
    if (groups_.empty()) return absl::OkStatus();
    std::vector<bool> used(names.size());
    for (ColumnGroup& group : groups_) {
      for (size_t& column : group.columns) {
        used[column] = true;
        column = columns_[column];
      }
    }
    const auto unused = std::ranges::count(used, false);
    if (unused == 0) return absl::OkStatus();
    file_.notices.push_back(absl::StrFormat(
        "Left out column %s%s, which the model does not name.",
        Quote(names[std::find(used.begin(), used.end(), false) - used.begin()]),
        unused > 1 ? absl::StrCat(" and ", unused - 1, " more") : ""));
    return absl::OkStatus();
  }

  absl::Status Choose(absl::string_view choice) {
    const std::pair<std::string, std::string> range =
        absl::StrSplit(choice, absl::MaxSplits('-', 1));
    size_t first = 0, last = 0;
    // A number is a position even where, as in pandas, it is also a name.
    if (!absl::SimpleAtoi(range.first, &first) ||
        !absl::SimpleAtoi(
            absl::StrContains(choice, '-') ? range.second : range.first,
            &last)) {
      const auto matches = std::ranges::count(names_, choice);
      if (matches != 1) {
        return Invalid(
            "%s column is named %s; give --columns names from the header, or "
            "numbers from 1",
            matches == 0 ? "no" : "more than one", Quote(choice));
      }
      first = last = std::ranges::find(names_, choice) - names_.begin() + 1;
    }
    if (first < 1 || first > last || last > width_) {
      return Invalid("--columns has %s, but the columns are 1-%d",
                     Quote(choice), width_);
    }
    while (first <= last) columns_.push_back(first++ - 1);
    return absl::OkStatus();
  }

  std::string Place(size_t column) const {
    return absl::StrFormat("line %d, column %d (%s)", row_.line, column + 1,
                           Quote(row_.cells[column]));
  }

  absl::Status AddRow(std::vector<Array>& arrays) {
    // Empty cells at the end are harmless unless their columns are chosen.
    if (row_.cells.size() < width_ && row_.width >= width_)
      row_.cells.resize(width_);
    if (row_.cells.size() != width_) {
      return Invalid(
          "line %d, column %d: the row has %d values but line %d has %d; every "
          "row needs the same columns",
          row_.line, std::min(row_.cells.size(), width_) + 1, row_.cells.size(),
          width_line_, width_);
    }
    int64_t bytes = 0;
    for (size_t i = 0; i < groups_.size(); ++i) {
      for (const size_t column : groups_[i].columns)
        RETURN_IF_ERROR(AddCell(column, arrays[i]));
      bytes += std::ssize(arrays[i].bytes);
    }
    if (bytes <= kMaxBytes) return absl::OkStatus();
    return Invalid("it has over %d values; split the file",
                   kMaxBytes / sizeof(double));
  }

  absl::Status AddCell(size_t column, Array& array) {
    const absl::string_view cell = row_.cells[column];
    const std::optional<double> value = ParseNumber(cell);
    if (!value || !(std::abs(*value) <= std::numeric_limits<float>::max()))
      return BadCell(column);
    if (const size_t mark = cell.find_first_of(".,"); mark != cell.npos) {
      if (options_.decimal_mark.value_or(cell[mark]) != cell[mark]) {
        return Invalid(
            "%s does not fit --decimal; save the numbers without thousands "
            "separators",
            Place(column));
      }
      Sighting& seen = cell[mark] == ',' ? comma_ : point_;
      if (seen.place.empty()) seen.place = Place(column);
      seen.may_all_be_grouped = seen.may_all_be_grouped && LooksGrouped(cell);
    }
    array.bytes.append(reinterpret_cast<const char*>(&*value), sizeof *value);
    return absl::OkStatus();
  }

  absl::Status BadCell(size_t column) const {
    const absl::string_view cell = row_.cells[column];
    if (cell.empty() || !IsText(cell)) {
      return Invalid("%s is %s; remove that row", Place(column),
                     cell.empty() ? "empty" : "not a finite 32-bit number");
    }
    return Invalid(
        "%s is not a plain number like -1234.5; correct it, or choose other "
        "columns with --columns%s",
        Place(column),
        row_.line == width_line_ ? ", or pass --header if that line is one"
                                 : "");
  }

  absl::Status CheckDecimalMarks() const {
    if (!comma_.place.empty() && !point_.place.empty()) {
      return Invalid(
          "%s has a comma but %s has a point; save the numbers with one "
          "decimal mark and no thousands separators",
          comma_.place, point_.place);
    }
    // Semicolons go with decimal commas, and other separators with points.
    const Sighting& odd = separator_ == ';' ? point_ : comma_;
    if (options_.decimal_mark || odd.place.empty() || !odd.may_all_be_grouped)
      return absl::OkStatus();
    return Invalid(
        "%s may be a fraction or thousands; pass --decimal %s if it is a "
        "fraction, or save it without thousands separators",
        odd.place, separator_ == ';' ? "point" : "comma");
  }

  const absl::string_view text_;
  RecordReader records_;
  const char separator_;
  const CsvOptions& options_;
  Record row_;
  std::vector<absl::string_view> names_;
  size_t width_ = 0;
  int64_t width_line_ = 0;       // The line that set `width_`.
  std::vector<size_t> columns_;  // Those that were chosen.
  std::vector<ColumnGroup> groups_;
  Sighting comma_;
  Sighting point_;
  File file_{.is_table = true};
};

}  // namespace

absl::StatusOr<File> ReadCsv(std::string bytes, const CsvOptions& options) {
  ASSIGN_OR_RETURN(std::string text, DecodeText(std::move(bytes)));
  const std::optional<char> declared = TakeDeclaredSeparator(text);
  return CsvReader(text, declared ? *declared : DetectSeparator(text, options),
                   options)
      .Read();
}

}  // namespace reflexd::arrays
