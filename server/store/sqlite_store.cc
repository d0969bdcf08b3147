#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <ctime>
#include <filesystem>
#include <utility>

#include "core/base/mutex.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "server/store/sqlite.h"
#include "server/store/store.h"

namespace reflexd {
namespace {

using Blob = Sqlite::Blob;
using Row = Sqlite::Row;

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

absl::Status Migrate(Sqlite& database) {
  ASSIGN_OR_RETURN(const std::string text,
                   database.Value("PRAGMA user_version"));
  const auto found = static_cast<uint32_t>(std::stoll(text));
  if (found > std::size(kMigrations)) {
    return absl::FailedPreconditionError(
        absl::StrFormat("a newer reflexd wrote it: its schema is version %d, "
                        "and this one reads "
                        "up to %d; upgrade the server",
                        found, std::size(kMigrations)));
  }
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

// A checkpoint is written to the log and then again to the database. One that
// fitted only once would stay in the log, and block even a deletion.
absl::Status CheckRoom(const std::string& directory, int64_t bytes) {
  constexpr uintmax_t kLargestReserve = 64
                                        << 20;  // For statistics and sessions.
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

class SqliteStore final : public Store {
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
    ASSIGN_OR_RETURN(database_, Sqlite::Open(path));
    return Migrate(database_);
  }

  absl::Status Apply(const StoreChange& change) override {
    const MutexLock lock(mutex_);
    RETURN_IF_ERROR(
        Commit(change.checkpoint ? std::ssize(change.checkpoint->bytes) : 0,
               [&](Sqlite& database) {
                 RETURN_IF_ERROR(Remove(database, change));
                 return Write(database, change);
               }));
    if (!change.removed_versions.empty()) Shrink(database_);
    return absl::OkStatus();
  }

  absl::Status PutObject(const ObjectKey& key, const std::string& record,
                         absl::Span<const absl::string_view> parts) override {
    int64_t bytes = 0;
    for (const absl::string_view part : parts) bytes += std::ssize(part);
    const MutexLock lock(mutex_);
    return Commit(bytes, [&](Sqlite& database) {
      if (!parts.empty()) RETURN_IF_ERROR(RemoveObjectData(database, key));
      int64_t position = 0;
      for (absl::string_view part : parts) {
        for (; !part.empty(); part = absl::ClippedSubstr(part, kChunkBytes)) {
          RETURN_IF_ERROR(
              database.Run("INSERT INTO object_chunks VALUES (?, ?, ?, ?)",
                           {key.kind, key.id, position++,
                            Blob{part.substr(0, kChunkBytes)}}));
        }
      }
      return database.Run("REPLACE INTO objects VALUES (?, ?, ?)",
                          {key.kind, key.id, Blob{record}});
    });
  }

  absl::Status RemoveObject(const ObjectKey& key) override {
    const MutexLock lock(mutex_);
    RETURN_IF_ERROR(Commit(0, [&](Sqlite& database) {
      RETURN_IF_ERROR(RemoveObjectData(database, key));
      return database.Run("DELETE FROM objects WHERE (kind, id) = (?, ?)",
                          {key.kind, key.id});
    }));
    Shrink(database_);
    return absl::OkStatus();
  }

  absl::StatusOr<std::map<std::string, std::string>> ReadObjects(
      absl::string_view kind) override {
    const MutexLock lock(mutex_);
    std::map<std::string, std::string> records;
    RETURN_IF_ERROR(
        database_.Run("SELECT id, record FROM objects WHERE kind = ?", {kind},
                      [&](const Row& row) {
                        records[row.Bytes(0)] = row.Bytes(1);
                        return absl::OkStatus();
                      }));
    return records;
  }

  absl::StatusOr<std::string> ReadObjectChunk(const ObjectKey& key,
                                              int64_t index) override {
    const MutexLock lock(mutex_);
    return database_.Value(
        "SELECT data FROM object_chunks WHERE (kind, id, position) = (?, ?, ?)",
        {key.kind, key.id, index});
  }

  absl::StatusOr<std::map<std::string, StoredModel>> ReadModels() override {
    const MutexLock lock(mutex_);
    std::map<std::string, StoredModel> models;
    RETURN_IF_ERROR(database_.Run("SELECT name, record FROM models", {},
                                  [&](const Row& row) {
                                    models[row.Bytes(0)].record = row.Bytes(1);
                                    return absl::OkStatus();
                                  }));
    RETURN_IF_ERROR(database_.Run(
        "SELECT model, version, record FROM versions", {}, [&](const Row& row) {
          models[row.Bytes(0)].versions[row.Integer(1)] = row.Bytes(2);
          return absl::OkStatus();
        }));
    return models;
  }

  absl::StatusOr<std::string> ReadChunk(const std::string& model,
                                        uint64_t version,
                                        int64_t index) override {
    const MutexLock lock(mutex_);
    return database_.Value(
        "SELECT data FROM chunks WHERE (model, version, position) = (?, ?, ?)",
        {model, version, index});
  }

  absl::StatusOr<std::string> ReadRevision(const std::string& model,
                                           uint64_t version,
                                           uint64_t revision) override {
    const MutexLock lock(mutex_);
    return database_.Value(
        "SELECT record FROM revisions "
        "WHERE (model, version, revision) = (?, ?, ?)",
        {model, version, revision});
  }

  absl::StatusOr<std::string> ReadReceipt(
      const std::string& request_id) override {
    const MutexLock lock(mutex_);
    return database_.Value("SELECT record FROM receipts WHERE request_id = ?",
                           {Blob{request_id}});
  }

  absl::Status SaveSessions(
      const std::function<absl::StatusOr<std::optional<SessionChunk>>()>& next)
      override {
    const MutexLock lock(mutex_);
    Sqlite& database = database_;
    return database.Transaction(
        [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) -> absl::Status {
          // With a condition, an empty table needs no write, nor so a free
          // disk.
          RETURN_IF_ERROR(database.Run("DELETE FROM sessions WHERE 1"));
          while (true) {
            ASSIGN_OR_RETURN(const std::optional<SessionChunk> chunk, next());
            if (!chunk) return absl::OkStatus();
            RETURN_IF_ERROR(database.Run("INSERT INTO sessions VALUES (?, ?)",
                                         {chunk->model, Blob{chunk->record}}));
          }
        });
  }

  absl::Status ReadSessions(
      const std::function<absl::Status(const SessionChunk&)>& visit) override {
    const MutexLock lock(mutex_);
    return database_.Run("SELECT model, record FROM sessions", {},
                         [&](const Row& row) {
                           return visit({row.Bytes(0), row.Bytes(1)});
                         });
  }

 private:
  static void EmptyLog(Sqlite& database) {
    database.Run("PRAGMA wal_checkpoint(TRUNCATE)").IgnoreError();
  }

  static void Shrink(Sqlite& database) {
    database.Run("PRAGMA incremental_vacuum").IgnoreError();
    EmptyLog(database);  // Only then does the file shrink.
  }

  // Runs a transaction that adds `bytes` of data, besides records.
  absl::Status Commit(int64_t bytes,
                      const std::function<absl::Status(Sqlite&)>& write)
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

  static absl::Status RemoveObjectData(Sqlite& database, const ObjectKey& key) {
    return database.Run("DELETE FROM object_chunks WHERE (kind, id) = (?, ?)",
                        {key.kind, key.id});
  }

  static absl::Status Remove(Sqlite& database, const StoreChange& change) {
    for (const uint64_t version : change.removed_versions) {
      for (const char* sql :
           {"DELETE FROM versions WHERE model = ? AND version = ?",
            "DELETE FROM chunks WHERE model = ? AND version = ?",
            "DELETE FROM revisions WHERE model = ? AND version = ?"}) {
        RETURN_IF_ERROR(database.Run(sql, {change.model, version}));
      }
    }
    if (change.remove_sessions) {
      RETURN_IF_ERROR(
          database.Run("DELETE FROM sessions WHERE model = ?", {change.model}));
    }
    if (change.revision && change.revision->number > kRevisionsKept) {
      RETURN_IF_ERROR(
          database.Run("DELETE FROM revisions WHERE model = ? AND version = ? "
                       "AND revision <= ?",
                       {change.model, change.revision->version,
                        change.revision->number - kRevisionsKept}));
    }
    return database.Run("DELETE FROM receipts WHERE unix_time < ?",
                        {std::time(nullptr) - kReceiptSeconds});
  }

  static absl::Status Write(Sqlite& database, const StoreChange& change) {
    const std::string& model = change.model;
    RETURN_IF_ERROR(database.Run("REPLACE INTO models VALUES (?, ?)",
                                 {model, Blob{change.written.record}}));
    for (const auto& [version, record] : change.written.versions) {
      RETURN_IF_ERROR(database.Run("REPLACE INTO versions VALUES (?, ?, ?)",
                                   {model, version, Blob{record}}));
    }
    if (const auto& checkpoint = change.checkpoint) {
      for (int64_t i = 0; i * kChunkBytes < std::ssize(checkpoint->bytes);
           ++i) {
        RETURN_IF_ERROR(database.Run(
            "INSERT INTO chunks VALUES (?, ?, ?, ?)",
            {model, checkpoint->version, i,
             Blob{checkpoint->bytes.substr(i * kChunkBytes, kChunkBytes)}}));
      }
    }
    if (const auto& revision = change.revision) {
      RETURN_IF_ERROR(database.Run("INSERT INTO revisions VALUES (?, ?, ?, ?)",
                                   {model, revision->version, revision->number,
                                    Blob{revision->record}}));
    }
    if (!change.receipt) return absl::OkStatus();
    return database.Run("INSERT INTO receipts VALUES (?, ?, ?)",
                        {Blob{change.receipt->request_id}, std::time(nullptr),
                         Blob{change.receipt->record}});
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
