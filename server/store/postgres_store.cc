#include <utility>

#include "absl/strings/str_cat.h"
#include "core/base/status.h"
#include "server/store/postgres_link.h"
#include "server/store/postgres_segments.h"
#include "server/store/postgres_sessions.h"
#include "server/store/sql_store.h"

namespace reflexd {
namespace {

// Entry i takes the schema from version i to i + 1. Never edit one: add
// another. Replicas of the release before go on running while it is applied.
constexpr const char* kPostgresMigrations[] = {R"(
  CREATE TABLE models (name TEXT PRIMARY KEY, record BYTEA NOT NULL);
  CREATE TABLE versions (
    model TEXT, version BIGINT, record BYTEA NOT NULL,
    PRIMARY KEY (model, version));
  CREATE TABLE chunks (
    model TEXT, version BIGINT, position BIGINT, data BYTEA NOT NULL,
    PRIMARY KEY (model, version, position));
  CREATE TABLE revisions (
    model TEXT, version BIGINT, revision BIGINT, record BYTEA NOT NULL,
    PRIMARY KEY (model, version, revision));
  CREATE TABLE receipts (
    request_id BYTEA PRIMARY KEY, unix_time BIGINT NOT NULL,
    record BYTEA NOT NULL);
  CREATE INDEX receipts_by_time ON receipts (unix_time);
  CREATE TABLE objects (
    kind TEXT, id TEXT, record BYTEA NOT NULL, PRIMARY KEY (kind, id));
  CREATE TABLE object_chunks (
    kind TEXT, id TEXT, position BIGINT, data BYTEA NOT NULL,
    PRIMARY KEY (kind, id, position));
  ALTER TABLE chunks ALTER data SET STORAGE EXTERNAL;
  ALTER TABLE object_chunks ALTER data SET STORAGE EXTERNAL;

  CREATE TABLE sessions (
    model TEXT, key BYTEA, used TIMESTAMPTZ NOT NULL, record BYTEA NOT NULL,
    PRIMARY KEY (model, key));
  CREATE TABLE uses (
    model TEXT, version BIGINT, replica TEXT, sessions BIGINT NOT NULL,
    used TIMESTAMPTZ NOT NULL, PRIMARY KEY (model, version, replica));
  CREATE TABLE leases (
    name TEXT PRIMARY KEY, holder TEXT NOT NULL, expires TIMESTAMPTZ NOT NULL,
    heir TEXT);
)",
                                               R"(
  CREATE TABLE session_holders (
    model TEXT, key BYTEA, replica TEXT NOT NULL, changed_hands TIMESTAMPTZ,
    renewed TIMESTAMPTZ NOT NULL, PRIMARY KEY (model, key));
  ALTER TABLE sessions ADD COLUMN written BIGINT;
  ALTER TABLE sessions ALTER written SET DEFAULT txid_current();
)",
                                               R"(
  CREATE TABLE log_blocks (
    replica TEXT, serial BIGINT, model TEXT NOT NULL,
    generation BIGINT NOT NULL, stream TEXT NOT NULL,
    first_time BIGINT NOT NULL, last_time BIGINT NOT NULL,
    bytes BIGINT NOT NULL, keys BIGINT[] NOT NULL, data BYTEA NOT NULL,
    PRIMARY KEY (replica, serial));
  ALTER TABLE log_blocks ALTER data SET STORAGE EXTERNAL;
  CREATE INDEX log_blocks_by_time
    ON log_blocks (model, generation, stream, last_time, first_time, bytes);
  CREATE TABLE log_writers (
    replica TEXT PRIMARY KEY, backend INTEGER, renewed TIMESTAMPTZ NOT NULL,
    asked BIGINT NOT NULL DEFAULT 0, flushed BIGINT NOT NULL DEFAULT 0);
)"};

// Until the transaction ends.
absl::Status LockName(Sql& database, absl::string_view name) {
  return database.Run(
      "SELECT pg_advisory_xact_lock(hashtextextended('reflexd:' || $1, 0))",
      {name});
}

std::string LeaseName(const ObjectKey& key) {
  return absl::StrCat(key.kind, "/", key.id);
}

class PostgresStore final : public SqlStore, public SharedStore {
 public:
  explicit PostgresStore(const std::string& uri) : link_(uri) {}

  absl::Status Open(const std::string& uri) {
    ASSIGN_OR_RETURN(const auto database, Postgres::Connect(uri));
    RETURN_IF_ERROR(database->Transaction([&] { return Migrate(*database); }));
    return link_.Start(segments_);
  }

  SharedStore* shared() override { return this; }
  SegmentStore* segments() override { return &segments_; }

  absl::Status Update(const std::string& model,
                      const Decision& decide) override {
    return Locked(model, [&](Sql& database) -> absl::Status {
      ASSIGN_OR_RETURN(const std::optional<StoreChange> change, decide());
      if (!change) return absl::OkStatus();
      const auto write = [&](Sql& sql) { return WriteChange(sql, *change); };
      RETURN_IF_ERROR(change->object
                          ? UnderLease(database, change->object->key, write)
                          : write(database));
      return PostgresLink::Notify(database, model);
    });
  }

  absl::Status PutObject(const ObjectKey& key, const std::string& record,
                         absl::Span<const absl::string_view> parts,
                         const std::optional<Receipt>& receipt) override {
    return ChangeObject(key, [&](Sql& database) {
      return WriteObject(database, key, record, parts, receipt);
    });
  }

  absl::Status RemoveObject(const ObjectKey& key,
                            const std::optional<Receipt>& receipt) override {
    return ChangeObject(key, [&](Sql& database) {
      return EraseObject(database, key, receipt);
    });
  }

  absl::Status SaveSessions(const SessionChunks& next) override {
    absl::Status status =
        Locked(kSessionsLock, [&](Sql& database) -> absl::Status {
          while (true) {
            ASSIGN_OR_RETURN(std::optional<SessionChunk> chunk, next());
            if (!chunk) return absl::OkStatus();
            RETURN_IF_ERROR(
                SaveSessionChunk(database, link_.replica(), *chunk));
          }
        });
    link_.ReturnLease(kDrainLease + link_.replica());
    return status;
  }

  // Whichever replica a robot comes to claims its session then.
  absl::Status ResumeSessions(const SessionVisitor& /*visit*/) override {
    return absl::OkStatus();
  }

  absl::Status ClaimSessions(const std::string& model,
                             const SessionQuery& query, Duration ttl,
                             SessionNews& news) override {
    return link_.Use([&](Postgres& database) {
      return SessionClaim{database, link_.replica(), model, query, news}.Run(
          ttl);
    });
  }

  void AnnounceDrain() override {
    link_.TakeLease(kDrainLease + link_.replica(), /*ask=*/false).IgnoreError();
  }

  absl::Status ReportUse(absl::Span<const VersionUse> uses) override {
    std::vector<std::string> models;
    std::vector<int64_t> versions;
    std::vector<int64_t> sessions;
    for (const VersionUse& use : uses) {
      models.push_back(use.model);
      versions.push_back(static_cast<int64_t>(use.version));
      sessions.push_back(use.sessions);
    }
    return Use([&](Sql& database) {
      return database.Run(
          "INSERT INTO uses SELECT m, v, $1, s, now() FROM "
          "unnest($2::text[], $3::bigint[], $4::bigint[]) AS u (m, v, s) "
          "ON CONFLICT (model, version, replica) DO UPDATE "
          "SET sessions = excluded.sessions, used = excluded.used",
          {link_.replica(), Sql::Blob{Postgres::ArrayOfTexts(models)},
           Sql::Blob{Postgres::ArrayOfIntegers(versions)},
           Sql::Blob{Postgres::ArrayOfIntegers(sessions)}});
    });
  }

  absl::StatusOr<std::map<uint64_t, int64_t>> ReadUse(
      const std::string& model, Duration recent) override {
    std::map<uint64_t, int64_t> sessions;
    RETURN_IF_ERROR(Use([&](Sql& database) {
      // A count that has not been reported again is of sessions that are gone.
      return database.Run(
          "SELECT version, CASE WHEN used > now() - interval '5 s' "
          "THEN sessions ELSE 0 END FROM uses WHERE model = $1 AND replica <> "
          "$2 "
          "AND used > now() - interval '5 s' - $3 * interval '1 ms'",
          {model, link_.replica(), InMilliseconds(recent)},
          [&](const Sql::Row& row) {
            sessions[row.Integer(0)] += row.Integer(1);
            return absl::OkStatus();
          });
    }));
    return sessions;
  }

  absl::Status ForgetOld(Duration session_ttl, Duration recent) override {
    return Use([&](Sql& database) {
      RETURN_IF_ERROR(
          database.Run("DELETE FROM uses WHERE used < now() - interval '1 h' - "
                       "$1 * interval '1 ms'",
                       {InMilliseconds(recent)}));
      return ForgetOldSessions(database, session_ttl);
    });
  }

  absl::StatusOr<std::map<std::string, ObjectStamp>> ReadStamps(
      absl::string_view kind) override {
    std::map<std::string, ObjectStamp> stamps;
    RETURN_IF_ERROR(Use([&](Sql& database) {
      // xmin is the transaction that last wrote a row.
      return database.Run(
          "SELECT id, objects.xmin, (holder IS NOT NULL)::integer FROM objects "
          "LEFT JOIN leases ON name = kind || '/' || id AND expires > now() "
          "WHERE kind = $1",
          {kind}, [&](const Sql::Row& row) {
            stamps[row.Bytes(0)] = {row.Integer(1), row.Integer(2) != 0};
            return absl::OkStatus();
          });
    }));
    return stamps;
  }

  absl::Status Exclusively(const std::string& name,
                           const std::function<absl::Status()>& task) override {
    std::optional<absl::Status> outcome;
    const absl::Status locked = Locked(
        "/" + name, [&](Sql& /*database*/) { return outcome.emplace(task()); });
    return outcome.value_or(locked);
  }

  bool connected() const override { return link_.connected(); }
  TimePoint reconnected() const override { return link_.reconnected(); }
  std::set<std::string> TakeChangedModels() override {
    return link_.TakeChangedModels();
  }
  bool TakeObjectsChanged() override { return link_.TakeObjectsChanged(); }
  absl::StatusOr<bool> TakeLease(const ObjectKey& key, bool ask) override {
    return link_.TakeLease(LeaseName(key), ask);
  }
  Lease LeaseOf(const ObjectKey& key) const override {
    return link_.LeaseOf(LeaseName(key));
  }
  void ReturnLease(const ObjectKey& key) override {
    link_.ReturnLease(LeaseName(key));
  }

 private:
  static absl::Status Migrate(Sql& database) {
    RETURN_IF_ERROR(LockName(database, "/schema"));
    // IF NOT EXISTS would need the right to create one even if it does.
    if (!database.Value("SELECT 1 FROM pg_namespace WHERE nspname = 'reflexd'")
             .ok())
      RETURN_IF_ERROR(database.Run("CREATE SCHEMA reflexd"));
    RETURN_IF_ERROR(
        database.Run("CREATE TABLE IF NOT EXISTS schema_versions (version "
                     "BIGINT PRIMARY KEY)"));
    ASSIGN_OR_RETURN(
        uint64_t version,
        database.Integer("SELECT max(version) FROM schema_versions"));
    RETURN_IF_ERROR(
        CheckSchemaVersion(version, std::size(kPostgresMigrations)));
    while (version < std::size(kPostgresMigrations)) {
      RETURN_IF_ERROR(database.RunScript(kPostgresMigrations[version++]));
      RETURN_IF_ERROR(
          database.Run("INSERT INTO schema_versions VALUES ($1)", {version}));
    }
    return absl::OkStatus();
  }

  absl::Status Use(const Work& work) override { return link_.Use(work); }

  absl::Status InTransaction(const Work& work) {
    return Use([&](Sql& database) {
      return database.Transaction([&] { return work(database); });
    });
  }

  absl::Status Locked(const std::string& name, const Work& work) {
    return InTransaction([&](Sql& database) {
      RETURN_IF_ERROR(LockName(database, name));
      return work(database);
    });
  }

  absl::Status ChangeObject(const ObjectKey& key, const Work& write) {
    return InTransaction(
        [&](Sql& database) { return UnderLease(database, key, write); });
  }

  absl::Status UnderLease(Sql& database, const ObjectKey& key,
                          const Work& write) {
    // A replica that freezes here must not hold a job for longer than its
    // lease.
    RETURN_IF_ERROR(
        database.Run("SET LOCAL idle_in_transaction_session_timeout = '5s'"));
    RETURN_IF_ERROR(write(database));
    RETURN_IF_ERROR(link_.CheckLease(database, LeaseName(key)));
    return PostgresLink::Notify(database, PostgresLink::kObjectsChanged);
  }

  PostgresSegments segments_{
      link_};  // First, since the link's thread calls it.
  PostgresLink link_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> OpenPostgresStore(
    const std::string& uri) {
  auto store = std::make_unique<PostgresStore>(uri);
  RETURN_IF_ERROR(Within("--store", store->Open(uri)));
  return store;
}

}  // namespace reflexd
