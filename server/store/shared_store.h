#pragma once

#include <set>

#include "server/observe/clock.h"
#include "server/store/store.h"

namespace reflexd {

// What a store that several replicas use can do besides. Thread-safe. While the
// database is out of reach, whatever needs it is UNAVAILABLE.
class SharedStore {
 public:
  struct VersionUse {
    std::string model;
    uint64_t version = 0;
    int64_t sessions = 0;
  };

  struct ObjectStamp {
    int64_t stamp = 0;  // Changes with the object.
    bool leased = false;
  };

  // Keys of sessions. Those kept or taken are watched, and all are in `keys`.
  struct SessionQuery {
    std::vector<std::string> keys;     // To claim, if they are saved.
    std::vector<std::string> watched;  // To learn the holder of.
    std::set<std::string> kept;        // To go on holding, unless another does.
    std::set<std::string> taken;       // To hold from now on, whoever did.
    // Those taken at a step after 0. If the store knows no holder, it may have
    // forgotten one whose robot never paused, so they count as changing hands.
    std::set<std::string> under_way;
  };

  struct SessionNews {
    std::string records;            // Of the claimed sessions.
    std::string copied_records;     // Instead, if they come from a backup.
    std::set<std::string> foreign;  // Another replica was their holder.
    std::set<std::string> leaving;  // That replica is about to save them.
    // How long ago each went from one running replica to another, if lately.
    std::map<std::string, Duration> changed_hands;
  };

  enum class Lease { kNone, kHeld, kWantedElsewhere };

  virtual bool connected() const = 0;
  // When it last came back in reach, or TimePoint::min().
  virtual TimePoint reconnected() const = 0;

  // These two do not wait. An empty name stands for every model, after a time
  // in which changes may have been missed.
  virtual std::set<std::string> TakeChangedModels() = 0;
  virtual bool TakeObjectsChanged() = 0;

  // Runs `task` while no other replica runs one under that name.
  virtual absl::Status Exclusively(
      const std::string& name, const std::function<absl::Status()>& task) = 0;

  // Removes the saved sessions that `query` names, and gives the records of the
  // ones idle for at most `ttl`. So one replica gets each, and becomes its
  // holder if it is watched. It waits for a replica that is saving its
  // sessions, but only for a second. After an error, `news` has what is known.
  virtual absl::Status ClaimSessions(const std::string& model,
                                     const SessionQuery& query, Duration ttl,
                                     SessionNews& news) = 0;
  // Tells the others that this replica will save its sessions soon, if it can.
  virtual void AnnounceDrain() = 0;

  // Says which versions this replica is using now. Call it every two seconds.
  virtual absl::Status ReportUse(absl::Span<const VersionUse> uses) = 0;
  // The versions that other replicas have used within `recent`, with the
  // sessions that they have on each.
  virtual absl::StatusOr<std::map<uint64_t, int64_t>> ReadUse(
      const std::string& model, Duration recent) = 0;
  virtual absl::Status ForgetOld(Duration session_ttl, Duration recent) = 0;

  virtual absl::StatusOr<std::map<std::string, ObjectStamp>> ReadStamps(
      absl::string_view kind) = 0;

  // One replica at a time has an object's lease, which renews itself while the
  // database is in reach. Between taking and returning it, this replica's
  // writes of that object are ABORTED if the lease has gone to another. Returns
  // false if another has it; `ask` then asks that one to hand it over.
  virtual absl::StatusOr<bool> TakeLease(const ObjectKey& key, bool ask) = 0;
  virtual Lease LeaseOf(const ObjectKey& key) const = 0;  // It does not wait.
  virtual void ReturnLease(const ObjectKey& key) = 0;

 protected:
  ~SharedStore() = default;
};

// Keeps everything in the schema "reflexd" of the database at `uri`, and
// creates that. No error repeats the URI's password.
absl::StatusOr<std::unique_ptr<Store>> OpenPostgresStore(
    const std::string& uri);

}  // namespace reflexd
