#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <string>
#include <variant>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace reflexd {

// A connection to a database. Not thread-safe.
class Sql {
 public:
  struct Blob {
    absl::string_view bytes;
  };
  using Argument = std::variant<int64_t, uint64_t, absl::string_view, Blob>;
  using Arguments = std::initializer_list<Argument>;

  // Valid during the call that it is passed to.
  class Row {
   public:
    virtual int64_t Integer(int column) const = 0;
    virtual std::string Bytes(int column) const = 0;

   protected:
    ~Row() = default;
  };
  using Visitor = std::function<absl::Status(const Row&)>;

  virtual ~Sql() = default;

  // Runs one statement, with `arguments` for its $1, $2 and so on.
  absl::Status Run(const char* sql, Arguments arguments = {},
                   const Visitor& visit = nullptr) {
    return Execute(sql, arguments, visit);
  }
  virtual absl::Status RunScript(const std::string& sql) = 0;
  // The first column of the first row, or NOT_FOUND.
  absl::StatusOr<std::string> Value(const char* sql, Arguments arguments = {});
  // The first column of the only row, or 0 if there is none or it is null.
  absl::StatusOr<int64_t> Integer(const char* sql, Arguments arguments = {});
  // Commits what `body` did, unless it fails.
  absl::Status Transaction(const std::function<absl::Status()>& body);

 private:
  virtual absl::Status Execute(const char* sql, Arguments arguments,
                               const Visitor& visit) = 0;
  virtual absl::Status Begin() = 0;
};

}  // namespace reflexd
