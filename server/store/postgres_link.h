#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "core/base/mutex.h"
#include "server/store/postgres.h"
#include "server/store/shared_store.h"

namespace reflexd {

// One replica's tie to PostgreSQL: a pool of connections, and a thread that
// listens for changes, renews the leases, frees the locks of lost replicas and
// reconnects. Thread-safe.
class PostgresLink {
 public:
  // The payloads of notifications, besides a model's name.
  static constexpr char kObjectsChanged[] = "/objects";
  static constexpr char kLeaseWanted[] = "/lease";
  static constexpr char kFlushWanted[] = "/flush";

  // Has work done on the link's thread, and so must not wait.
  class Guest {
   public:
    virtual void OnFlushWanted() = 0;
    // Once a second, with the connection that listens.
    virtual absl::Status OnRenewal(Sql& database) = 0;

   protected:
    ~Guest() = default;
  };

  explicit PostgresLink(std::string uri);

  // Returns once it listens. `guest` must outlive the link.
  absl::Status Start(Guest& guest);

  // This run's name in the database.
  const std::string& replica() const { return replica_; }
  bool connected() const { return connected_; }
  TimePoint reconnected() const { return reconnected_; }

  // Lends `work` a connection, or fails at once while there is none to be had.
  absl::Status Use(const std::function<absl::Status(Postgres&)>& work,
                   Duration patience = Postgres::kUsualPatience);

  // Every replica hears of it when the transaction commits.
  static absl::Status Notify(Sql& database, absl::string_view payload);
  std::set<std::string> TakeChangedModels();
  bool TakeObjectsChanged() { return objects_changed_.exchange(false); }

  // See SharedStore.
  absl::StatusOr<bool> TakeLease(const std::string& name, bool ask);
  SharedStore::Lease LeaseOf(const std::string& name) const;
  void ReturnLease(const std::string& name);
  // Ends a transaction that writes `name`: fails if its lease has been lost.
  absl::Status CheckLease(Sql& database, const std::string& name) const;

 private:
  struct HeldLease {
    TimePoint until;
    bool wanted = false;
  };

  absl::StatusOr<std::unique_ptr<Postgres>> Subscribe();
  // Returns when the connection fails, or on a stop.
  absl::Status Listen(Postgres& database, const std::stop_token& stop);
  absl::Status RenewLeases(Postgres& database);
  void Watch(std::unique_ptr<Postgres> database, const std::stop_token& stop);

  const std::string uri_;
  const std::string replica_;
  Guest* guest_ = nullptr;
  std::atomic<bool> connected_ = false;
  std::atomic<TimePoint> reconnected_ = TimePoint::min();
  std::atomic<bool> objects_changed_ = false;

  mutable Mutex mutex_;
  std::vector<std::unique_ptr<Postgres>> idle_ ABSL_GUARDED_BY(mutex_);
  std::set<std::string> changed_models_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, HeldLease> leases_ ABSL_GUARDED_BY(mutex_);

  std::jthread watcher_;
};

}  // namespace reflexd
