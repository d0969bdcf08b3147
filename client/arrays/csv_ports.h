#pragma once

// Which columns of a CSV belong to which of a model's ports, by their names.

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace reflexd::arrays {

struct CsvPort {
  enum class Use {
    kRequired,  // It gets an array of its own, as in an .npz.
    kJoined,    // Required too, but all such ports share the unnamed array.
    kOptional,  // It gets an array if the header names it.
  };

  std::string name;
  // What one row may be. The first shape that the header has columns for wins.
  std::vector<std::vector<int64_t>> row_shapes;
  Use use = Use::kRequired;
};

// The columns that make up one array, counted from 0.
struct ColumnGroup {
  std::string array;
  std::vector<int64_t> row_shape;
  std::vector<size_t> columns;
};

// How many of the ports have a column among `names`.
int64_t CountNamedPorts(absl::Span<const absl::string_view> names,
                        absl::Span<const CsvPort> ports);

// A column belongs to a port if its name is the port's, whatever the case and
// the punctuation, perhaps followed by an index, a label or a unit. Empty if
// the header does not name all that is required and the columns are to be taken
// in their order. Refuses a header that contradicts that order.
absl::StatusOr<std::vector<ColumnGroup>> GroupColumns(
    absl::Span<const absl::string_view> names, absl::Span<const CsvPort> ports);

}  // namespace reflexd::arrays
