#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "core/base/mutex.h"
#include "server/models/guards.h"
#include "server/models/version.h"

namespace reflexd {

// A model's versions and settings at one moment. A batch takes one and so sees
// no change half way.
struct ModelSnapshot {
  std::string name;
  std::map<uint64_t, VersionPtr> versions;
  VersionPtr active;
  VersionPtr canary;  // May be null.
  double canary_share = 0;
  std::set<std::string, std::less<>> canary_sessions;  // Besides its share.
  uint64_t canary_serial = 0;  // Changes whenever a canary is set.
  VersionPtr shadow;           // May be null.
  uint64_t shadow_serial = 0;
  std::set<uint64_t> revoked;
  // Versions whose sessions leave them at their next step, for a new episode.
  std::set<uint64_t> vacated;
  bool require_steps = false;
  bool record = false;
  uint64_t record_rows = 0;
  uint64_t reset_every = 0;      // Steps. 0 for never.
  uint64_t deleted_through = 0;  // The last version before its last deletion.
  GuardSettings guard_settings;  // In the active version's order of joints.

  // The Model fills these three in. The first is null unless a job learns from
  // rewards, and it is not among `versions`. Without guards, the second is
  // empty.
  VersionPtr learning;
  std::map<uint64_t, absl::StatusOr<std::shared_ptr<const Guards>>> guards;
  std::shared_ptr<GuardCounts> violations;

  // Then every session has state: the last action that its robot was given.
  bool bounds_change() const {
    return !guard_settings.bounds[kMaxActionChange].empty();
  }

  // The learning version if such a request follows it, or else null.
  const Version* LearningFor(bool explores, uint64_t asked_version) const {
    return explores && asked_version == 0 ? learning.get() : nullptr;
  }
  // Any that it has, even a revoked or the learning one, or else null.
  const Version* Kept(uint64_t number) const;

  // A version that may run. 0 means the active one.
  absl::StatusOr<VersionPtr> Find(uint64_t number) const;
  // Null if the model has no guards. A version that they do not fit cannot run.
  absl::StatusOr<std::shared_ptr<const Guards>> GuardsOf(
      const Version& version) const;
  // For a robot that plays `output` as a chunk. Never null.
  absl::StatusOr<std::shared_ptr<const Guards>> ChunkGuardsOf(
      const Version& version, absl::string_view output) const;
};

// A name that robots call, and what it stands for now. Thread-safe.
class Model {
 public:
  explicit Model(ModelSnapshot snapshot);

  const std::string& name() const { return name_; }
  std::shared_ptr<const ModelSnapshot> snapshot() const;
  // It keeps the learning version.
  void Publish(ModelSnapshot snapshot);
  // Null for none. It refuses a version that the guards do not fit.
  absl::Status SetLearning(VersionPtr version);

 private:
  std::shared_ptr<const ModelSnapshot> Complete(ModelSnapshot snapshot) const;
  void Replace(std::shared_ptr<const ModelSnapshot> snapshot)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(changing_);

  const std::string name_;
  const std::shared_ptr<GuardCounts> violations_ =
      std::make_shared<GuardCounts>();
  Mutex changing_;  // Each change builds on the snapshot before it.
  mutable Mutex mutex_;
  std::shared_ptr<const ModelSnapshot> snapshot_ ABSL_GUARDED_BY(mutex_);
};

absl::Status NoSuchVersion(absl::string_view model, uint64_t number,
                           uint64_t active);

// Names appear in paths, labels and logs, so they are kept plain.
absl::Status CheckModelName(absl::string_view name);

}  // namespace reflexd
