#include "server/store/postgres_link.h"

#include <algorithm>
#include <utility>

#include "core/base/entropy.h"
#include "core/base/status.h"
#include "server/observe/log.h"

namespace reflexd {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr size_t kMaxIdleConnections = 4;
constexpr milliseconds kWatchPeriod(100);
// Renewing the leases is also how a silent database is noticed.
constexpr seconds kRenewalPeriod(1);
constexpr seconds kRenewalPatience(3);
constexpr int64_t kLeaseSeconds = 6;
// The holder gives up first, so that two never run one job.
constexpr seconds kLeaseTrusted(kLeaseSeconds - 1);

std::string NewReplicaName() { return absl::StrFormat("%016x", FreshBits()); }

// PostgreSQL's own timeouts do not run while it waits for the rest of a
// statement, or to send a result. A replica that froze or vanished there would
// keep its locks for good. One that is alive has given such a statement up.
absl::Status EndStalledConnections(Sql& database) {
  return database.Run(
      "SELECT pid, pg_terminate_backend(pid) FROM pg_stat_activity "
      "WHERE datname = current_database() AND usename = session_user "
      "AND application_name = current_setting('application_name') "
      "AND (wait_event = 'ClientWrite' OR "
      "wait_event = 'ClientRead' AND state = 'active') "
      "AND state_change < now() - $1 * interval '1 s'",
      {int64_t{Postgres::kUsualPatience.count()}}, [](const Sql::Row& row) {
        Log(LogLevel::kWarning, "stalled_connection_ended",
            {{"backend", row.Integer(0)}});
        return absl::OkStatus();
      });
}

}  // namespace

PostgresLink::PostgresLink(std::string uri)
    : uri_(std::move(uri)), replica_(NewReplicaName()) {}

absl::Status PostgresLink::Start(Guest& guest) {
  guest_ = &guest;
  ASSIGN_OR_RETURN(std::unique_ptr<Postgres> database, Subscribe());
  watcher_ = std::jthread([this, database = std::move(database)](
                              const std::stop_token& stop) mutable {
    Watch(std::move(database), stop);
  });
  return absl::OkStatus();
}

absl::Status PostgresLink::Use(
    const std::function<absl::Status(Postgres&)>& work, Duration patience) {
  if (!connected_) {
    return absl::UnavailableError(
        "the database is out of reach, so nothing was read or changed; robots "
        "are still served, so try again when it is back");
  }
  std::unique_ptr<Postgres> database;
  {
    const MutexLock lock(mutex_);
    for (; database == nullptr && !idle_.empty(); idle_.pop_back()) {
      if (idle_.back()->Reusable()) database = std::move(idle_.back());
    }
  }
  if (database == nullptr) {
    ASSIGN_OR_RETURN(database, Postgres::Connect(uri_));
  }
  database->set_patience(patience);
  absl::Status status = work(*database);
  const MutexLock lock(mutex_);
  if (idle_.size() < kMaxIdleConnections && database->Reusable())
    idle_.push_back(std::move(database));
  return status;
}

absl::Status PostgresLink::Notify(Sql& database, absl::string_view payload) {
  return database.Run("SELECT pg_notify('reflexd', $1)", {payload});
}

std::set<std::string> PostgresLink::TakeChangedModels() {
  const MutexLock lock(mutex_);
  return std::exchange(changed_models_, {});
}

absl::StatusOr<std::unique_ptr<Postgres>> PostgresLink::Subscribe() {
  ASSIGN_OR_RETURN(std::unique_ptr<Postgres> database, Postgres::Connect(uri_));
  database->set_patience(kRenewalPatience);
  RETURN_IF_ERROR(
      database->RunScript("SET synchronous_commit = off; LISTEN reflexd"));
  const MutexLock lock(mutex_);
  idle_.clear();
  connected_ = true;
  changed_models_.insert("");
  objects_changed_ = true;
  return database;
}

void PostgresLink::Watch(std::unique_ptr<Postgres> database,
                         const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    if (database == nullptr) {
      std::this_thread::sleep_for(2 * kWatchPeriod);
      reconnected_ = Clock().Now();  // Before a step can see it connected.
      database = Subscribe().value_or(nullptr);
      if (database != nullptr) Log(LogLevel::kInfo, "store_connected");
    } else if (const absl::Status status = Listen(*database, stop);
               !status.ok()) {
      connected_ = false;
      database = nullptr;
      Log(LogLevel::kError, "store_disconnected",
          {{"error", status.message()}});
    }
  }
}

absl::Status PostgresLink::Listen(Postgres& database,
                                  const std::stop_token& stop) {
  for (TimePoint due = Clock().Now(); !stop.stop_requested();) {
    ASSIGN_OR_RETURN(const auto payloads, database.Notifications(kWatchPeriod));
    for (const std::string& payload : payloads) {
      if (payload == kLeaseWanted) {
        due = Clock().Now();
      } else if (payload == kObjectsChanged) {
        objects_changed_ = true;
      } else if (payload == kFlushWanted) {
        guest_->OnFlushWanted();
      } else if (!payload.starts_with('/')) {  // Left to later releases.
        const MutexLock lock(mutex_);
        changed_models_.insert(payload);
      }
    }
    if (Clock().Now() < due) continue;
    due = Clock().Now() + kRenewalPeriod;
    RETURN_IF_ERROR(RenewLeases(database));
    // These may fail for a full disk or a lack of rights. A lost connection
    // shows in the next round.
    guest_->OnRenewal(database).IgnoreError();
    EndStalledConnections(database).IgnoreError();
  }
  return absl::OkStatus();
}

absl::Status PostgresLink::RenewLeases(Postgres& database) {
  std::vector<std::string> names;
  {
    const MutexLock lock(mutex_);
    for (const auto& [name, lease] : leases_) names.push_back(name);
  }
  const TimePoint until = Clock().Now() + kLeaseTrusted;
  return database.Run(
      "UPDATE leases SET expires = now() + $3 * interval '1 s' "
      "WHERE holder = $1 AND name = ANY($2::text[]) "
      "RETURNING name, (heir IS NOT NULL)::integer",
      {replica_, Sql::Blob{Postgres::ArrayOfTexts(names)}, kLeaseSeconds},
      [&](const Sql::Row& row) {
        const MutexLock lock(mutex_);
        const auto held = leases_.find(row.Bytes(0));
        if (held != leases_.end()) held->second = {until, row.Integer(1) != 0};
        return absl::OkStatus();
      });
}

absl::StatusOr<bool> PostgresLink::TakeLease(const std::string& name,
                                             bool ask) {
  const TimePoint until = Clock().Now() + kLeaseTrusted;
  bool taken = false;
  RETURN_IF_ERROR(Use([&](Sql& database) {
    const auto row = database.Value(
        "INSERT INTO leases VALUES ($1, $2, now() + $3 * interval '1 s', NULL) "
        "ON CONFLICT (name) DO UPDATE "
        "SET holder = $2, expires = excluded.expires, heir = NULL "
        "WHERE leases.holder = $2 OR leases.expires < now() RETURNING name",
        {name, replica_, kLeaseSeconds});
    taken = row.ok();
    if (!absl::IsNotFound(row.status())) return row.status();
    if (!ask) return absl::OkStatus();
    RETURN_IF_ERROR(
        database.Run("UPDATE leases SET heir = $2 WHERE name = $1 AND holder "
                     "<> $2 AND heir IS NULL",
                     {name, replica_}));
    return Notify(database, kLeaseWanted);
  }));
  const MutexLock lock(mutex_);
  if (taken) leases_[name] = {until};
  return taken;
}

SharedStore::Lease PostgresLink::LeaseOf(const std::string& name) const {
  using enum SharedStore::Lease;
  const MutexLock lock(mutex_);
  const auto held = leases_.find(name);
  if (held == leases_.end() || held->second.until < Clock().Now()) return kNone;
  return held->second.wanted ? kWantedElsewhere : kHeld;
}

void PostgresLink::ReturnLease(const std::string& name) {
  {
    const MutexLock lock(mutex_);
    leases_.erase(name);
  }
  // If this fails, the lease runs out.
  Use([&](Sql& database) {
    RETURN_IF_ERROR(database.Run(
        "DELETE FROM leases WHERE name = $1 AND holder = $2 AND heir IS NULL",
        {name, replica_}));
    RETURN_IF_ERROR(
        database.Run("UPDATE leases SET holder = heir, heir = NULL WHERE name "
                     "= $1 AND holder = $2",
                     {name, replica_}));
    return Notify(database, kObjectsChanged);
  }).IgnoreError();
}

absl::Status PostgresLink::CheckLease(Sql& database,
                                      const std::string& name) const {
  if (const MutexLock lock(mutex_); !leases_.contains(name))
    return absl::OkStatus();
  // The lock keeps it from changing hands before the commit.
  const auto row = database.Value(
      "SELECT name FROM leases WHERE name = $1 AND holder = $2 FOR SHARE",
      {name, replica_});
  if (!absl::IsNotFound(row.status())) return row.status();
  return absl::AbortedError("another replica has taken it over; try again");
}

}  // namespace reflexd
