#include "server/store/sqlite.h"

#include <sqlite3.h>

#include <cerrno>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "core/base/status.h"

namespace reflexd {
namespace {

absl::Status DiskIsFull() {
  return absl::ResourceExhaustedError(
      "the data directory's disk is full, so nothing was changed; free space, "
      "or delete a model, a dataset or a job");
}

struct Binder {
  sqlite3_stmt* statement;
  int index;

  int operator()(int64_t number) const {
    return sqlite3_bind_int64(statement, index, number);
  }
  int operator()(uint64_t number) const {
    return (*this)(static_cast<int64_t>(number));
  }
  // A null pointer would bind NULL.
  int operator()(absl::string_view text) const {
    return sqlite3_bind_text64(statement, index,
                               text.empty() ? "" : text.data(), text.size(),
                               SQLITE_STATIC, SQLITE_UTF8);
  }
  int operator()(Sql::Blob blob) const {
    return sqlite3_bind_blob64(statement, index,
                               blob.bytes.empty() ? "" : blob.bytes.data(),
                               blob.bytes.size(), SQLITE_STATIC);
  }
};

class SqliteRow final : public Sql::Row {
 public:
  explicit SqliteRow(sqlite3_stmt* statement) : statement_(statement) {}

  int64_t Integer(int column) const override {
    return sqlite3_column_int64(statement_, column);
  }
  std::string Bytes(int column) const override {
    const auto* data =
        static_cast<const char*>(sqlite3_column_blob(statement_, column));
    return {data, data + sqlite3_column_bytes(statement_, column)};
  }

 private:
  sqlite3_stmt* statement_;
};

}  // namespace

void Sqlite::Closer::operator()(sqlite3* database) const {
  sqlite3_close(database);
}

absl::Status Sqlite::Open(const std::string& path) {
  database_.reset();
  sqlite3* database = nullptr;
  const int code =
      sqlite3_open_v2(path.c_str(), &database,
                      SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE, nullptr);
  database_.reset(database);
  if (code != SQLITE_OK) return Error(code);
  sqlite3_busy_timeout(database, 5000);  // For a backup that is reading.
  return absl::OkStatus();
}

absl::Status Sqlite::Execute(const char* sql, Arguments arguments,
                             const Visitor& visit) {
  sqlite3_stmt* statement = nullptr;
  errno = 0;
  int code = sqlite3_prepare_v2(database_.get(), sql, -1, &statement, nullptr);
  const absl::Cleanup finalize = [&] { sqlite3_finalize(statement); };
  int index = 0;
  for (const Argument& argument : arguments) {
    if (code != SQLITE_OK) break;
    const std::string name = "$" + std::to_string(++index);
    code = std::visit(Binder{statement, sqlite3_bind_parameter_index(
                                            statement, name.c_str())},
                      argument);
  }
  if (code != SQLITE_OK) return Error(code);
  while ((code = sqlite3_step(statement)) == SQLITE_ROW) {
    if (visit) RETURN_IF_ERROR(visit(SqliteRow(statement)));
  }
  return code == SQLITE_DONE ? absl::OkStatus() : Error(code);
}

absl::Status Sqlite::RunScript(const std::string& sql) {
  errno = 0;
  const int code =
      sqlite3_exec(database_.get(), sql.c_str(), nullptr, nullptr, nullptr);
  return code == SQLITE_OK ? absl::OkStatus() : Error(code);
}

absl::Status Sqlite::AllocatePages() {
  int page_size = 0;
  sqlite3_int64 bytes = 0;
  RETURN_IF_ERROR(Run("PRAGMA page_size", {}, [&](const Row& row) {
    page_size = static_cast<int>(row.Integer(0));
    return absl::OkStatus();
  }));
  RETURN_IF_ERROR(Run("PRAGMA page_count", {}, [&](const Row& row) {
    bytes = row.Integer(0) * page_size;
    return absl::OkStatus();
  }));
  // SQLite acts on the hint only if it has a chunk size.
  sqlite3_file_control(database_.get(), "main", SQLITE_FCNTL_CHUNK_SIZE,
                       &page_size);
  const int code = sqlite3_file_control(database_.get(), "main",
                                        SQLITE_FCNTL_SIZE_HINT, &bytes);
  if (code == SQLITE_IOERR_WRITE) return DiskIsFull();
  return code == SQLITE_OK ? absl::OkStatus() : Error(code);
}

absl::Status Sqlite::Error(int code) const {
  // SQLite does not record the cause of a failed commit, so errno may have to
  // do.
  const int recorded = sqlite3_system_errno(database_.get());
  const int cause = errno != 0 ? errno : recorded;
  const bool from_system = code == SQLITE_IOERR || code == SQLITE_CANTOPEN;
  if (code == SQLITE_FULL ||
      (from_system && (cause == ENOSPC || cause == EFBIG || cause == EDQUOT))) {
    return DiskIsFull();
  }
  const std::string message = sqlite3_errmsg(database_.get());
  if (code == SQLITE_CORRUPT || code == SQLITE_NOTADB) {
    return absl::DataLossError("the store is damaged (" + message +
                               "); restore it from a backup");
  }
  return absl::InternalError(
      "the store failed: " + message +
      (from_system ? ": " + std::generic_category().message(cause) : ""));
}

}  // namespace reflexd
