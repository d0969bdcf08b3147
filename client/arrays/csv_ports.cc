#include "client/arrays/csv_ports.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <optional>
#include <tuple>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd::arrays {
namespace {

using Words = std::vector<std::string>;

bool IsLetter(char c) {
  return absl::ascii_isalpha(c) || static_cast<uint8_t>(c) >= 0x80;
}

// "Joint_Pos[2] (rad)" has the words "joint", "pos" and "2".
Words WordsOf(absl::string_view name) {
  if (absl::EndsWith(name, ")") || absl::EndsWith(name, "]")) {
    const size_t unit = name.rfind(name.back() == ')' ? '(' : '[');
    if (unit != name.npos && unit > 0 &&
        std::ranges::any_of(name.substr(unit), IsLetter)) {
      name = name.substr(0, unit);
    }
  }
  Words words;
  char before = ' ';
  for (const char c : name) {
    if (IsLetter(c) || absl::ascii_isdigit(c)) {
      const bool continues =
          IsLetter(c) ? IsLetter(before) && !(absl::ascii_isupper(c) &&
                                              absl::ascii_islower(before))
                      : absl::ascii_isdigit(before);
      if (!continues) words.emplace_back();
      words.back() += absl::ascii_tolower(c);
    }
    before = c;
  }
  return words;
}

// A column whose name starts with a port's.
struct PortColumn {
  size_t column = 0;
  // The numbers that follow the port's name. Unset if words follow, as in
  // "position_x", but also in "position_error", which is something else.
  std::optional<std::vector<int64_t>> index;
};
using PortColumns = std::vector<PortColumn>;

std::optional<std::vector<int64_t>> IndexIn(
    absl::Span<const std::string> words) {
  std::vector<int64_t> index;
  for (const std::string& word : words) {
    if (!absl::SimpleAtoi(word, &index.emplace_back())) return std::nullopt;
  }
  return index;
}

// For each port, the columns that fit no other port's name better.
std::vector<PortColumns> ColumnsByPort(
    absl::Span<const absl::string_view> names,
    absl::Span<const CsvPort> ports) {
  std::vector<Words> port_words;
  for (const CsvPort& port : ports) port_words.push_back(WordsOf(port.name));
  std::vector<PortColumns> found(ports.size());
  for (size_t column = 0; column < names.size(); ++column) {
    const Words words = WordsOf(names[column]);
    std::optional<size_t> best;
    std::tuple<bool, size_t, bool> best_fit;
    for (size_t i = 0; i < ports.size(); ++i) {
      const Words& start = port_words[i];
      const bool exact = names[column] == ports[i].name;
      const bool starts = !start.empty() && start.size() <= words.size() &&
                          std::equal(start.begin(), start.end(), words.begin());
      const std::tuple fit(exact, start.size(),
                           absl::StartsWith(names[column], ports[i].name));
      if ((exact || starts) && (!best || fit > best_fit)) {
        best = i;
        best_fit = fit;
      }
    }
    if (!best) continue;
    found[*best].push_back({column, IndexIn(absl::MakeConstSpan(words).subspan(
                                        port_words[*best].size()))});
  }
  return found;
}

size_t WidthOf(const std::vector<int64_t>& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1},
                         std::multiplies<>());
}

bool IsNumbered(const PortColumn& column) {
  return column.index && !column.index->empty();
}

// The port's columns in the order of its elements, if it has just enough.
std::optional<ColumnGroup> WholePort(const CsvPort& port,
                                     const PortColumns& all) {
  PortColumns indexed = all;
  std::erase_if(indexed, [](const PortColumn& c) { return !c.index; });
  std::ranges::stable_sort(indexed, {}, &PortColumn::index);
  for (size_t i = 1; i < indexed.size(); ++i) {
    if (IsNumbered(indexed[i]) && indexed[i].index == indexed[i - 1].index)
      return std::nullopt;
  }
  const bool may_have_labels = port.use != CsvPort::Use::kOptional &&
                               std::ranges::none_of(all, IsNumbered);
  for (const bool labelled : {false, true}) {
    if (labelled && !may_have_labels) break;
    const PortColumns& columns = labelled ? all : indexed;
    for (const std::vector<int64_t>& shape : port.row_shapes) {
      if (columns.size() != WidthOf(shape)) continue;
      ColumnGroup group{port.name, shape};
      for (const PortColumn& c : columns) group.columns.push_back(c.column);
      return group;
    }
  }
  return std::nullopt;
}

// What the header says about one port.
struct NamedPort {
  const CsvPort* port;
  PortColumns columns;
  std::optional<ColumnGroup> whole;
};

// Whether `width` columns, taken in the order of the ports, put each named one
// where it belongs. Each port has its shape number `choice`, or its last.
bool FitsInOrder(const std::vector<NamedPort>& required, size_t width,
                 size_t choice) {
  size_t next = 0;
  for (const auto& [port, columns, whole] : required) {
    const auto& shapes = port->row_shapes;
    const size_t first = next;
    next += WidthOf(whole ? whole->row_shape
                          : shapes[std::min(choice, shapes.size() - 1)]);
    if (whole) {
      size_t place = first;
      for (const size_t column : whole->columns) {
        if (column != place++) return false;
      }
      continue;
    }
    for (const PortColumn& named : columns) {
      if (IsNumbered(named) || named.column < first || named.column >= next)
        return false;
    }
  }
  return next == width;
}

absl::Status Incomplete(const std::vector<NamedPort>& required) {
  const NamedPort& lacking = *std::ranges::find_if(
      required, [](const NamedPort& named) { return !named.whole; });
  return Invalid(
      "its header names ports of the model, but has %d columns for %s, which "
      "needs %d; name a port's columns as in obs or obs_0,obs_1, or list the "
      "columns with --columns in the order %s",
      lacking.columns.size(), Quote(lacking.port->name),
      WidthOf(lacking.port->row_shapes[0]),
      absl::StrJoin(required, ", ", [](std::string* out, const auto& named) {
        *out += Quote(named.port->name);
      }));
}

std::vector<ColumnGroup> WholeGroups(const std::vector<NamedPort>& ports) {
  std::vector<ColumnGroup> groups;
  ColumnGroup joined;
  for (const auto& [port, columns, whole] : ports) {
    if (!whole) continue;
    if (port->use != CsvPort::Use::kJoined) {
      groups.push_back(*whole);
      continue;
    }
    joined.columns.insert(joined.columns.end(), whole->columns.begin(),
                          whole->columns.end());
  }
  joined.row_shape = {std::ssize(joined.columns)};
  if (!joined.columns.empty()) groups.push_back(std::move(joined));
  return groups;
}

}  // namespace

int64_t CountNamedPorts(absl::Span<const absl::string_view> names,
                        absl::Span<const CsvPort> ports) {
  return std::ssize(ports) - std::ranges::count_if(ColumnsByPort(names, ports),
                                                   &PortColumns::empty);
}

absl::StatusOr<std::vector<ColumnGroup>> GroupColumns(
    absl::Span<const absl::string_view> names,
    absl::Span<const CsvPort> ports) {
  std::vector<PortColumns> columns = ColumnsByPort(names, ports);
  std::vector<NamedPort> all, required;
  size_t required_columns = 0, optional_columns = 0;
  for (size_t i = 0; i < ports.size(); ++i) {
    all.push_back({&ports[i], columns[i], WholePort(ports[i], columns[i])});
    if (ports[i].use != CsvPort::Use::kOptional) {
      required.push_back(all.back());
      required_columns += columns[i].size();
    } else if (all.back().whole) {
      optional_columns += all.back().whole->columns.size();
    }
  }
  if (required.empty()) return std::vector<ColumnGroup>();
  if (std::ranges::all_of(required, [](const NamedPort& named) {
        return named.whole.has_value();
      })) {
    return WholeGroups(all);
  }
  if (!std::ranges::all_of(names, IsUtf8) &&
      std::ranges::any_of(required, [](const NamedPort& named) {
        return std::ranges::any_of(named.port->name, [](char c) {
          return static_cast<uint8_t>(c) >= 0x80;
        });
      })) {
    return Invalid(
        "its header is not UTF-8, so it cannot be compared with the names of "
        "the model's ports; save it as UTF-8");
  }
  const bool in_order = required_columns == 0
                            ? optional_columns < names.size()
                            : FitsInOrder(required, names.size(), 0) ||
                                  FitsInOrder(required, names.size(), 1);
  if (in_order) return std::vector<ColumnGroup>();
  return Incomplete(required);
}

}  // namespace reflexd::arrays
