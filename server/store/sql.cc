#include "server/store/sql.h"

#include <optional>
#include <utility>

#include "core/base/status.h"

namespace reflexd {

absl::StatusOr<std::string> Sql::Value(const char* sql, Arguments arguments) {
  std::optional<std::string> value;
  RETURN_IF_ERROR(Run(sql, arguments, [&](const Row& row) {
    if (!value) value = row.Bytes(0);
    return absl::OkStatus();
  }));
  if (!value) return absl::NotFoundError("it is not in the store");
  return *std::move(value);
}

absl::StatusOr<int64_t> Sql::Integer(const char* sql, Arguments arguments) {
  int64_t integer = 0;
  RETURN_IF_ERROR(Run(sql, arguments, [&](const Row& row) {
    integer = row.Integer(0);
    return absl::OkStatus();
  }));
  return integer;
}

absl::Status Sql::Transaction(const std::function<absl::Status()>& body) {
  RETURN_IF_ERROR(Begin());
  absl::Status status = body();
  if (status.ok()) status = Run("COMMIT");
  // After some errors the database has rolled back already.
  if (!status.ok()) Run("ROLLBACK").IgnoreError();
  return status;
}

}  // namespace reflexd
