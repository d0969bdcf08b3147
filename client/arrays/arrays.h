#pragma once

// Named arrays of numbers from .npy, .npz and CSV files.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/arrays/array.h"
#include "client/arrays/csv_ports.h"

namespace reflexd::arrays {

// What is left unset is detected, and refused if the file is ambiguous.
struct CsvOptions {
  std::optional<bool> header;
  std::optional<char> decimal_mark;
  // Names, numbers from 1 or ranges such as "2-5". Empty for all but an index.
  // They are taken in this order, but a lone range only selects.
  std::vector<std::string> columns;
  // Where the header names these, their columns go by name.
  std::vector<CsvPort> ports;
};

struct Options {
  // The arrays of an .npz to unpack. Empty for all.
  std::vector<std::string> names;
  CsvOptions csv;
  // Otherwise an array of text in an .npz is refused, as not being numbers.
  bool allows_text = false;
};

struct File {
  // An array that was not unpacked has the reason in its place, so that it
  // spoils no other. The one array of an .npy is named "", and so is that of a
  // CSV whose header does not name the ports.
  std::map<std::string, absl::StatusOr<Array>> arrays;
  bool is_table = false;  // Whether it is an .npy or a CSV.
  // What was left out, in sentences for the user.
  std::vector<std::string> notices;

  // "" finds the only array. Errors list the names.
  absl::StatusOr<const Array*> Find(const std::string& name) const;
};

// The name of the array that WriteNpz saved under this one, which is no path.
std::string ArrayName(absl::string_view member);

// Detects the format from the bytes. Nothing is ever unpickled.
absl::StatusOr<File> Parse(std::string bytes, const Options& options = {});

// The same for a file or a pipe. Errors name it.
absl::StatusOr<File> Load(const std::string& path, const Options& options = {});

}  // namespace reflexd::arrays
