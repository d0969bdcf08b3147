#include <algorithm>
#include <mutex>
#include <optional>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "server/store/data_directory.h"
#include "server/store/segment_store.h"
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
)",
                                       R"(
  -- No table changes. But a release that knows only schema 1 would ignore the
  -- guards in these records, and take a learning job for a supervised one.
)"};

// Each deletes up to $1 rows of data whose version or object has been removed.
constexpr char kRemoveOrphanChunks[] =
    "DELETE FROM chunks WHERE rowid IN (SELECT rowid FROM chunks AS c "
    "WHERE NOT EXISTS (SELECT 1 FROM versions AS v "
    "WHERE v.model = c.model AND v.version = c.version) LIMIT $1)";
constexpr char kRemoveOrphanRevisions[] =
    "DELETE FROM revisions WHERE rowid IN (SELECT rowid FROM revisions AS r "
    "WHERE NOT EXISTS (SELECT 1 FROM versions AS v "
    "WHERE v.model = r.model AND v.version = r.version) LIMIT $1)";
constexpr char kRemoveOrphanObjectChunks[] =
    "DELETE FROM object_chunks WHERE rowid IN "
    "(SELECT rowid FROM object_chunks AS c "
    "WHERE NOT EXISTS (SELECT 1 FROM objects AS o "
    "WHERE o.kind = c.kind AND o.id = c.id) LIMIT $1)";

// SQLite has one writer, so a larger checkpoint is written in stages of this
// size, and changes to other models go between them.
constexpr int64_t kStageBytes = 8 * kChunkBytes;

// A mutex that a thread cannot take again ahead of one that is waiting for it.
class ABSL_LOCKABLE FairMutex {
 public:
  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() {
    const std::lock_guard next_in_line(turnstile_);
    mutex_.lock();
  }
  void unlock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }

 private:
  std::mutex turnstile_;
  std::mutex mutex_;
};

class ABSL_SCOPED_LOCKABLE FairLock {
 public:
  explicit FairLock(FairMutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex)
      : mutex_(mutex) {
    mutex_.lock();
  }
  ~FairLock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }
  FairLock(const FairLock&) = delete;

 private:
  FairMutex& mutex_;
};

// Even a deletion needs room, since it is written to SQLite's log first. Three
// things keep it possible on a full disk. The log can always be emptied,
// because no transaction commits before its pages have room in the database.
// The directory holds a reserve of space. And a removal commits only its
// records; its data follows in pieces that are as small as they have to be.
class SqliteStore final : public SqlStore {
 public:
  absl::Status Open(const std::string& path) {
    const FairLock lock(mutex_);
    if (path.empty()) return Connect("");
    RETURN_IF_ERROR(directory_.emplace().Open(path));
    segments_ = NewDiskSegments(directory_->experience_path());
    absl::Status status = Connect("");
    if (absl::IsResourceExhausted(status)) {
      directory_->ReleaseReserve();
      status = Connect("");
    }
    // This mode needs no file for the log's index, but locks out a backup.
    if (absl::IsResourceExhausted(status))
      status = Connect("PRAGMA locking_mode = EXCLUSIVE");
    if (status.ok()) ReclaimSpace();  // A crash may have cut that short.
    return status;
  }

  SegmentStore* segments() override { return segments_.get(); }

  absl::Status Update(const std::string& /*model*/,
                      const Decision& decide) override {
    ASSIGN_OR_RETURN(const std::optional<StoreChange> change, decide());
    if (!change) return absl::OkStatus();
    if (change->checkpoint &&
        std::ssize(change->checkpoint->bytes) > kStageBytes)
      return UpdateInStages(*change);
    const Work write = [&](Sql& database) {
      return WriteChange(database, *change, DataRemoval::kLeftToCaller);
    };
    const bool removes = !change->removed_versions.empty();
    const FairLock lock(mutex_);
    if (change->checkpoint) {
      RETURN_IF_ERROR(CommitData(std::ssize(change->checkpoint->bytes), write));
    } else {
      RETURN_IF_ERROR(Commit(change->revision ? Reserve::kUntouched
                             : removes        ? Reserve::kAll
                                              : Reserve::kHalf,
                             write));
    }
    if (removes) ReclaimSpace();
    return absl::OkStatus();
  }

  absl::Status PutObject(const ObjectKey& key, const std::string& record,
                         absl::Span<const absl::string_view> parts,
                         const std::optional<Receipt>& receipt) override {
    int64_t bytes = 0;
    for (const absl::string_view part : parts) bytes += std::ssize(part);
    const Work write = [&](Sql& database) {
      return WriteObject(database, key, record, parts, receipt);
    };
    const FairLock lock(mutex_);
    return bytes > 0 ? CommitData(bytes, write) : Commit(Reserve::kHalf, write);
  }

  absl::Status RemoveObject(const ObjectKey& key,
                            const std::optional<Receipt>& receipt) override {
    const FairLock lock(mutex_);
    RETURN_IF_ERROR(Commit(Reserve::kAll, [&](Sql& database) {
      return EraseObject(database, key, receipt, DataRemoval::kLeftToCaller);
    }));
    ReclaimSpace();
    return absl::OkStatus();
  }

  absl::Status SaveSessions(const SessionChunks& next) override {
    const FairLock lock(mutex_);
    EmptyLog();  // `next` cannot start over, so there is only one attempt.
    RETURN_IF_ERROR(Attempt([&](Sql& database) -> absl::Status {
      RETURN_IF_ERROR(DeleteSessions(database));
      while (true) {
        ASSIGN_OR_RETURN(const std::optional<SessionChunk> chunk, next());
        if (!chunk) return absl::OkStatus();
        std::string records;
        for (const StoredSession& session : chunk->sessions)
          records += session.record;
        RETURN_IF_ERROR(database.Run("INSERT INTO sessions VALUES ($1, $2)",
                                     {chunk->model, Sql::Blob{records}}));
      }
    }));
    return directory_ ? directory_->MarkSessionsStale(false) : absl::OkStatus();
  }

  absl::Status ResumeSessions(const SessionVisitor& visit) override {
    const FairLock lock(mutex_);
    if (!directory_ || !directory_->sessions_are_stale()) {
      RETURN_IF_ERROR(database_.Run("SELECT model, record FROM sessions", {},
                                    [&](const Sql::Row& row) {
                                      return visit(row.Bytes(0), row.Bytes(1));
                                    }));
    }
    const absl::Status deleted = Commit(Reserve::kHalf, DeleteSessions);
    if (!directory_ || !(deleted.ok() || absl::IsResourceExhausted(deleted)))
      return deleted;
    return directory_->MarkSessionsStale(!deleted.ok());
  }

 private:
  // How much of the directory's reserve a write may use on a full disk. Records
  // get half, so that they cannot use up what a removal needs.
  enum class Reserve { kUntouched, kHalf, kAll };

  absl::Status Use(const Work& work) override {
    const FairLock lock(mutex_);
    return work(database_);
  }

  absl::Status Connect(const std::string& pragmas)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    RETURN_IF_ERROR(
        database_.Open(directory_ ? directory_->database_path() : ""));
    RETURN_IF_ERROR(database_.RunScript(pragmas));
    return Migrate(database_);
  }

  static absl::Status Migrate(Sqlite& database) {
    ASSIGN_OR_RETURN(const int64_t number,
                     database.Integer("PRAGMA user_version"));
    const auto found = static_cast<uint32_t>(number);
    RETURN_IF_ERROR(CheckSchemaVersion(found, std::size(kMigrations)));
    // Only a new file takes these, and the second writes even to an old one.
    if (found == 0) {
      RETURN_IF_ERROR(database.RunScript(
          "PRAGMA page_size = 8192; PRAGMA auto_vacuum = INCREMENTAL;"));
    }
    RETURN_IF_ERROR(database.RunScript(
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

  static absl::Status DeleteSessions(Sql& database) {
    // With a condition, an empty table needs no write, and so no free space.
    return database.Run("DELETE FROM sessions WHERE 1");
  }

  void EmptyLog() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    database_.Run("PRAGMA wal_checkpoint(TRUNCATE)").IgnoreError();
  }

  // Runs one transaction.
  absl::Status Attempt(const Work& write)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    absl::Status status =
        database_.Transaction([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
          RETURN_IF_ERROR(write(database_));
          return directory_ ? database_.AllocatePages() : absl::OkStatus();
        });
    // A write that fails leaves the log as long as it got.
    if (absl::IsResourceExhausted(status)) EmptyLog();
    return status;
  }

  // Runs a transaction, and on a full disk tries it once more with the room
  // that the log and the reserve give up.
  absl::Status Commit(Reserve reserve, const Work& write)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!directory_) return Attempt(write);
    directory_->FillReserve();
    absl::Status status = Attempt(write);
    if (!absl::IsResourceExhausted(status)) return status;
    directory_->FillReserve();
    if (reserve == Reserve::kAll ||
        (reserve == Reserve::kHalf && directory_->has_half_of_reserve()))
      directory_->ReleaseReserve();
    status = Attempt(write);
    EmptyLog();
    directory_->FillReserve();
    return status;
  }

  // The same for a transaction that adds `bytes` of data besides its records.
  absl::Status CommitData(int64_t bytes, const Work& write)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (bytes > kChunkBytes) EmptyLog();
    // The data is written to the log, and then again to the database.
    if (directory_) RETURN_IF_ERROR(directory_->CheckRoom(2 * bytes));
    return Commit(Reserve::kUntouched, write);
  }

  // The version appears only with the last transaction, which has its record.
  absl::Status UpdateInStages(StoreChange change) {
    const StoreChange::Checkpoint checkpoint = *change.checkpoint;
    change.checkpoint.reset();
    const int64_t size = std::ssize(checkpoint.bytes);
    {
      const FairLock lock(mutex_);
      if (directory_) RETURN_IF_ERROR(directory_->CheckRoom(2 * size));
      ++uploads_in_stages_;
    }
    absl::Status status;
    for (int64_t offset = 0; status.ok() && offset < size;
         offset += kStageBytes) {
      const FairLock lock(mutex_);
      status = Commit(Reserve::kUntouched, [&](Sql& database) {
        return WriteChunks(database, change.model, checkpoint, offset,
                           kStageBytes);
      });
    }
    const FairLock lock(mutex_);
    if (status.ok()) {
      status = Commit(Reserve::kUntouched, [&](Sql& database) {
        return WriteChange(database, change, DataRemoval::kLeftToCaller);
      });
    }
    --uploads_in_stages_;
    ReclaimSpace();
    return status;
  }

  // Repeats `step`, which does up to a given amount of work and says how much
  // it did, until it has no more. What fails is tried again in smaller pieces.
  void InPieces(
      const std::function<absl::StatusOr<int64_t>(Sql&, int64_t)>& step)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    for (int64_t limit = int64_t{1} << 30; limit > 0; EmptyLog()) {
      const absl::StatusOr<int64_t> done = step(database_, limit);
      if (done.ok() && *done < limit) return;
      if (done.ok()) continue;
      if (!absl::IsResourceExhausted(done.status())) return;
      if (directory_) directory_->ReleaseReserve();
      limit = std::min<int64_t>(limit / 4, 1024);
    }
  }

  // Deletes the data of what has been removed, and gives its space back to the
  // disk. What it cannot do now is left for the next time.
  void ReclaimSpace() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    for (const char* sql : {kRemoveOrphanChunks, kRemoveOrphanRevisions,
                            kRemoveOrphanObjectChunks}) {
      // Staged chunks have no version yet, and are no orphans.
      if (sql == kRemoveOrphanChunks && uploads_in_stages_ > 0) continue;
      InPieces([&](Sql& database, int64_t rows) -> absl::StatusOr<int64_t> {
        RETURN_IF_ERROR(database.Run(sql, {rows}));
        return database.Integer("SELECT changes()");
      });
    }
    InPieces([](Sql& database, int64_t pages) -> absl::StatusOr<int64_t> {
      constexpr char kFreePages[] = "PRAGMA freelist_count";
      ASSIGN_OR_RETURN(const int64_t before, database.Integer(kFreePages));
      if (before == 0) return 0;
      RETURN_IF_ERROR(database.RunScript(
          absl::StrFormat("PRAGMA incremental_vacuum(%d)", pages)));
      ASSIGN_OR_RETURN(const int64_t after, database.Integer(kFreePages));
      return before - after;
    });
    EmptyLog();  // Only then does the file shrink.
    if (directory_) directory_->FillReserve();
  }

  std::unique_ptr<SegmentStore> segments_;
  FairMutex mutex_;
  // Unset for a store that keeps nothing.
  std::optional<DataDirectory> directory_ ABSL_GUARDED_BY(mutex_);
  Sqlite database_ ABSL_GUARDED_BY(mutex_);
  int uploads_in_stages_ ABSL_GUARDED_BY(mutex_) = 0;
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
