#pragma once

#include <atomic>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/base/mutex.h"
#include "server/sessions/replica_lookup.h"
#include "server/sessions/session_image.h"
#include "server/sessions/step_job.h"

namespace reflexd {

// One model's sessions, and their lock. A batch takes the lock twice, to admit
// and to commit. Whatever walks the table lets steps in every few hundred
// entries. Thread-safe.
class SessionManager {
 public:
  struct Options {
    const Clock& clock;
    Duration ttl;  // Zero for never.
    SessionQuota& quota;
    // Set while the sessions are being saved, so that none may change.
    const std::atomic<bool>& stopped;
    bool has_replicas = false;
  };
  // Jobs that need something slow before they can be admitted.
  struct Detours {
    // An answer from the other replicas.
    std::vector<std::pair<StepJob*, SessionSource::FetchRequest>> fetches;
    // Version::PrepareToExplore, for the versions of their results.
    std::vector<StepJob*> to_prepare;
  };

  explicit SessionManager(const Options& options);

  // Admits or refuses the jobs, and takes two kinds out of `jobs`. One that
  // needs something slow goes into `detours`, and holds nothing. One whose
  // session is in flight is kept until the next Commit.
  void Admit(const ModelSnapshot& snapshot, std::vector<StepJob*>& jobs,
             Detours& detours);
  // Adds the jobs that Admit kept to `unblocked`, in their order.
  void Commit(absl::Span<StepJob* const> jobs,
              std::vector<StepJob*>& unblocked);

  // These two return how many were open. `standings`, if given, gets what was
  // known of each session that is found.
  absl::StatusOr<int64_t> Close(absl::string_view owner,
                                absl::Span<const absl::string_view> ids,
                                absl::Span<Outcomes::Standing> standings = {});
  absl::StatusOr<int64_t> CloseAll(absl::string_view owner);
  // Frees expired sessions. A step never sees one, swept or not.
  void Sweep();

  absl::StatusOr<SessionPage> List(size_t start, size_t count, bool with_state);
  // Opens all of `images` or none, leaving out those that are open here at that
  // step or a later one. Returns how many it opened. They must fit their
  // versions.
  absl::StatusOr<int64_t> Restore(absl::Span<const SessionImage> images,
                                  bool beyond_limit);

  absl::Status CheckNotStopped() const;
  int64_t open() const;
  int64_t expired() const;

 private:
  using Visitor = absl::FunctionRef<void(SessionTable&, TimePoint now, size_t)>;

  // Visits 0 to `count` - 1 with the lock held. Fails on a stop.
  absl::Status ForEachIndex(size_t count, Visitor visit);
  size_t positions() const;

  const Options options_;

  mutable Mutex mutex_;
  SessionTable table_ ABSL_GUARDED_BY(mutex_);
  ReplicaLookup lookup_ ABSL_GUARDED_BY(mutex_);
  std::vector<StepJob*> blocked_ ABSL_GUARDED_BY(mutex_);
  // No session has been idle since before this, except that a sweep in progress
  // keeps its own.
  TimePoint oldest_use_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reflexd
