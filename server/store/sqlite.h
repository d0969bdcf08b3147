#pragma once

#include <memory>
#include <string>

#include "server/store/sql.h"

struct sqlite3;

namespace reflexd {

// A connection to one SQLite file.
class Sqlite final : public Sql {
 public:
  // An empty `path` is a temporary file. It closes the file that was open.
  absl::Status Open(const std::string& path);

  absl::Status RunScript(const std::string& sql) override;

  // Grows the database file to hold the transaction in progress. A commit only
  // writes to the log, which could never be emptied if its pages did not fit.
  absl::Status AllocatePages();

 private:
  struct Closer {
    void operator()(sqlite3* database) const;
  };

  absl::Status Execute(const char* sql, Arguments arguments,
                       const Visitor& visit) override;
  absl::Status Begin() override { return Run("BEGIN IMMEDIATE"); }
  absl::Status Error(int code) const;

  std::unique_ptr<sqlite3, Closer> database_;
};

}  // namespace reflexd
