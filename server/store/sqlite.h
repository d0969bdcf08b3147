#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <string>
#include <variant>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

struct sqlite3;
struct sqlite3_stmt;

namespace reflexd {

// A connection to one SQLite file. Not thread-safe.
class Sqlite {
 public:
  struct Blob {
    absl::string_view bytes;
  };
  using Argument = std::variant<int64_t, uint64_t, absl::string_view, Blob>;

  // Valid during the call that it is passed to.
  class Row {
   public:
    explicit Row(sqlite3_stmt* statement) : statement_(statement) {}
    int64_t Integer(int column) const;
    std::string Bytes(int column) const;

   private:
    sqlite3_stmt* statement_;
  };
  using Visitor = std::function<absl::Status(const Row&)>;

  // An empty `path` is a temporary file.
  static absl::StatusOr<Sqlite> Open(const std::string& path);

  // Runs one statement, with `arguments` for its ?1, ?2 and so on.
  absl::Status Run(const char* sql,
                   std::initializer_list<Argument> arguments = {},
                   const Visitor& visit = nullptr);
  absl::Status RunScript(const std::string& sql);
  // The first column of the first row, or NOT_FOUND.
  absl::StatusOr<std::string> Value(
      const char* sql, std::initializer_list<Argument> arguments = {});
  // Commits what `body` did, unless it fails.
  absl::Status Transaction(const std::function<absl::Status()>& body);

 private:
  struct Closer {
    void operator()(sqlite3* database) const;
  };

  absl::Status Error(int code) const;

  std::unique_ptr<sqlite3, Closer> database_;
};

}  // namespace reflexd
