#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_split.h"
#include "client/arrays/arrays.h"
#include "client/cli/command.h"

namespace reflexd::cli {

// The options of a command that reads CSV.
class CsvArguments {
 public:
  void Declare(Arguments& arguments) {
    arguments.Text(
        "--columns", "LIST",
        "Which columns of a CSV, in the order of the ports: names, or numbers "
        "from 1, as in x,y or 2-23 (default: by the header)",
        columns_);
    arguments.Switch("--header",
                     "A CSV's first row is a header; =false if it is not "
                     "(default: detected)",
                     [this](bool on) { header_ = on; });
    arguments.Choice("--decimal", {"auto", "point", "comma"},
                     "A CSV's decimal mark", decimal_);
  }

  // `ports` are what the header may name: see model_columns.h.
  arrays::CsvOptions options(std::vector<arrays::CsvPort> ports = {}) const {
    arrays::CsvOptions csv{.header = header_, .ports = std::move(ports)};
    csv.columns = absl::StrSplit(columns_, ',', absl::SkipEmpty());
    if (decimal_ != "auto") csv.decimal_mark = decimal_ == "comma" ? ',' : '.';
    return csv;
  }

 private:
  std::string columns_;
  std::string decimal_ = "auto";
  std::optional<bool> header_;
};

}  // namespace reflexd::cli
