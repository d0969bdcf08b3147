#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "client/cli/command.h"
#include "client/cli/output.h"

namespace reflexd::cli {

// A command's `-o FILE`. The file is replaced whole or left as it was.
class OutputFile {
 public:
  void Declare(Arguments& arguments);
  const std::string& path() const { return path_; }
  // Fails early, before a long transfer, where Write is sure to.
  absl::Status Check() const;
  // Then prints `report`, with the path and the size filled in.
  absl::Status Write(const Settings& settings, absl::string_view bytes,
                     Written report) const;

 private:
  absl::StatusOr<std::string> Target() const;

  std::string path_;
};

}  // namespace reflexd::cli
