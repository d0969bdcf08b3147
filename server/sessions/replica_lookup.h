#pragma once

#include <optional>

#include "absl/container/flat_hash_map.h"
#include "server/sessions/session_source.h"
#include "server/sessions/step_job.h"

namespace reflexd {

// A replica takes itself for a session's holder, without asking the store, for
// this long after the session's last step. So a robot at 10 Hz or more never
// waits for the store, and a replica that opens a session which another held
// waits this long before it answers.
inline constexpr std::chrono::milliseconds kHolderTrust(150);
// A holder asks at least this often, so that the store can forget the others.
inline constexpr std::chrono::minutes kHolderRenewal(5);

inline bool IsSurelyHeld(const Session& session, TimePoint now) {
  return now < session.arrival.confirmed_until &&
         now - session.last_used < kHolderTrust;
}

// Decides which jobs must wait for the SessionSource. Not thread-safe.
class ReplicaLookup {
 public:
  // What to ask before the job is admitted, if anything. It asks once for a
  // job, and keeps `job.lookup`.
  std::optional<SessionSource::FetchRequest> RequestFor(
      SessionTable& table, const ModelSnapshot& snapshot, TimePoint now,
      StepJob& job);

 private:
  void NoteSlowAnswer(const StepJob& job, TimePoint now);
  // Answers for the store, if it was too slow for these sessions a moment ago.
  bool AnswerInstead(const SessionSource::FetchRequest& request, TimePoint now,
                     LookupOutcome& outcome) const;

  // The sessions whose last look-up outlasted the robot's deadline, by their
  // hash, and until when its answer holds. They skip the look-up for 2 s, or a
  // slow store would make them miss every step.
  absl::flat_hash_map<size_t, TimePoint> slow_;
  TimePoint slow_until_;
};

}  // namespace reflexd
