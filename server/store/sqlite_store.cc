#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <utility>

#include "core/base/mutex.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "server/store/sql_store.h"
#include "server/store/sqlite.h"

namespace reflexd {
namespace {

// Entry i takes the schema from version i to i + 1. Never edit one: add
// another.
constexpr const char* kMigrations[] = {R"(
  CREATE TABLE models (name TEXT PRIMARY KEY, record BLOB NOT NULL);
  CREATE TABLE versions (
    model TEXT, version INTEGER, record BLOB NOT NULL,
    PRIMARY KEY (model, version));
  CREATE TABLE chunks (
    model TEXT, version INTEGER, position INTEGER, data BLOB NOT NULL,
    PRIMARY KEY (model, version, position));
  CREATE TABLE revisions (
    model TEXT, version INTEGER, revision INTEGER, record BLOB NOT NULL,
    PRIMARY KEY (model, version, revision));
  CREATE TABLE receipts (
    request_id BLOB PRIMARY KEY, unix_time INTEGER NOT NULL,
    record BLOB NOT NULL);
  CREATE INDEX receipts_by_time ON receipts (unix_time);
  CREATE TABLE sessions (model TEXT NOT NULL, record BLOB NOT NULL);
  CREATE TABLE objects (
    kind TEXT, id TEXT, record BLOB NOT NULL, PRIMARY KEY (kind, id));
  CREATE TABLE object_chunks (
    kind TEXT, id TEXT, position INTEGER, data BLOB NOT NULL,
    PRIMARY KEY (kind, id, position));
)"};

// A checkpoint is written to the log and then again to the database. One that
// fitted only once would stay in the log, and block even a deletion.
absl::Status CheckRoom(const std::string& directory, int64_t bytes) {
  // For statistics and sessions.
  constexpr uintmax_t kLargestReserve = 64 << 20;
  std::error_code error;
  const auto disk = std::filesystem::space(directory, error);
  const auto needed = 2 * bytes + static_cast<int64_t>(std::min(
                                      disk.capacity / 16, kLargestReserve));
  if (error || disk.capacity == 0 ||
      std::cmp_greater_equal(disk.available, needed))
    return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the data directory's disk is too full: storing this needs %s free, and "
      "there is %s; free space, or delete a model",
      FormatBytes(needed), FormatBytes(static_cast<int64_t>(disk.available))));
}

// Held until it is destroyed or the process ends, however that happens.
class DirectoryLock {
 public:
  ~DirectoryLock() {
    if (file_ >= 0) close(file_);
  }

  absl::Status Take(const std::string& directory) {
    std::error_code error;
    std::filesystem::create_directories(directory, error);
    if (error) return absl::ErrnoToStatus(error.value(), "cannot create it");
    file_ =
        open((directory + "/lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (file_ < 0) return absl::ErrnoToStatus(errno, "cannot write to it");
    if (flock(file_, LOCK_EX | LOCK_NB) == 0) return absl::OkStatus();
    if (errno != EWOULDBLOCK)
      return absl::ErrnoToStatus(errno, "cannot lock it");
    return absl::FailedPreconditionError(
        "it is in use by another reflexd; stop that one, or give each server a "
        "directory of its own");
  }

 private:
  int file_ = -1;
};

class SqliteStore final : public SqlStore {
 public:
  absl::Status Open(const std::string& directory) {
    directory_ = directory;
    if (!directory.empty()) RETURN_IF_ERROR(lock_.Take(directory));
    const MutexLock lock(mutex_);
    // Absolute, so that SQLite cannot take it for a URI.
    std::error_code error;
    const std::string path =
        directory.empty()
            ? ""
            : (std::filesystem::absolute(directory, error) / "reflexd.db")
                  .string();
    RETURN_IF_ERROR(database_.Open(path));
    return Migrate(database_);
  }

  absl::Status Update(const std::string& /*model*/,
                      const Decision& decide) override {
    ASSIGN_OR_RETURN(const std::optional<StoreChange> change, decide());
    if (!change) return absl::OkStatus();
    const MutexLock lock(mutex_);
    RETURN_IF_ERROR(
        Commit(change->checkpoint ? std::ssize(change->checkpoint->bytes) : 0,
               [&](Sql& database) { return WriteChange(database, *change); }));
    if (!change->removed_versions.empty()) Shrink(database_);
    return absl::OkStatus();
  }

  absl::Status PutObject(const ObjectKey& key, const std::string& record,
                         absl::Span<const absl::string_view> parts) override {
    int64_t bytes = 0;
    for (const absl::string_view part : parts) bytes += std::ssize(part);
    const MutexLock lock(mutex_);
    return Commit(bytes, [&](Sql& database) {
      return WriteObject(database, key, record, parts);
    });
  }

  absl::Status RemoveObject(const ObjectKey& key) override {
    const MutexLock lock(mutex_);
    RETURN_IF_ERROR(
        Commit(0, [&](Sql& database) { return EraseObject(database, key); }));
    Shrink(database_);
    return absl::OkStatus();
  }

  absl::Status SaveSessions(const SessionChunks& next) override {
    const MutexLock lock(mutex_);
    return Commit(0, [&](Sql& database) -> absl::Status {
      while (true) {
        ASSIGN_OR_RETURN(const std::optional<SessionChunk> chunk, next());
        if (!chunk) return absl::OkStatus();
        std::string records;
        for (const StoredSession& session : chunk->sessions)
          records += session.record;
        RETURN_IF_ERROR(database.Run("INSERT INTO sessions VALUES ($1, $2)",
                                     {chunk->model, Sql::Blob{records}}));
      }
    });
  }

  absl::Status ResumeSessions(const SessionVisitor& visit) override {
    const MutexLock lock(mutex_);
    RETURN_IF_ERROR(database_.Run("SELECT model, record FROM sessions", {},
                                  [&](const Sql::Row& row) {
                                    return visit(row.Bytes(0), row.Bytes(1));
                                  }));
    // With a condition, an empty table needs no write, nor so a free disk.
    return database_.Run("DELETE FROM sessions WHERE 1");
  }

 private:
  absl::Status Use(const Work& work) override {
    const MutexLock lock(mutex_);
    return work(database_);
  }

  static absl::Status Migrate(Sqlite& database) {
    ASSIGN_OR_RETURN(const std::string text,
                     database.Value("PRAGMA user_version"));
    const auto found = static_cast<uint32_t>(std::stoll(text));
    RETURN_IF_ERROR(CheckSchemaVersion(found, std::size(kMigrations)));
    // The first two take effect only in a new file.
    RETURN_IF_ERROR(database.RunScript(
        "PRAGMA page_size = 8192; PRAGMA auto_vacuum = INCREMENTAL;"
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
        "PRAGMA journal_size_limit = 16777216; PRAGMA secure_delete = OFF;"));
    for (size_t version = found; version < std::size(kMigrations); ++version) {
      RETURN_IF_ERROR(database.Transaction([&] {
        return database.RunScript(absl::StrFormat(
            "%s PRAGMA user_version = %d;", kMigrations[version], version + 1));
      }));
    }
    return absl::OkStatus();
  }

  static void EmptyLog(Sqlite& database) {
    database.Run("PRAGMA wal_checkpoint(TRUNCATE)").IgnoreError();
  }

  static void Shrink(Sqlite& database) {
    database.Run("PRAGMA incremental_vacuum").IgnoreError();
    EmptyLog(database);  // Only then does the file shrink.
  }

  // Runs a transaction that adds `bytes` of data, besides records.
  absl::Status Commit(int64_t bytes, const Work& write)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    // A write that fails leaves the log as long as it got. Emptying that takes
    // no space only if no earlier commit is still in it.
    const bool large = bytes > kChunkBytes;
    if (large) EmptyLog(database_);
    if (bytes > 0 && !directory_.empty())
      RETURN_IF_ERROR(CheckRoom(directory_, bytes));
    absl::Status status =
        database_.Transaction([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
          return write(database_);
        });
    if (large && !status.ok()) EmptyLog(database_);
    return status;
  }

  std::string directory_;
  DirectoryLock lock_;
  Mutex mutex_;
  Sqlite database_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> OpenSqliteStore(
    const std::string& directory) {
  auto store = std::make_unique<SqliteStore>();
  RETURN_IF_ERROR(
      Within("data directory " + Quote(directory), store->Open(directory)));
  return store;
}

}  // namespace reflexd
