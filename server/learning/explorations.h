#pragma once

#include <map>
#include <memory>
#include <string>

#include "server/learning/exploration_stream.h"

namespace reflexd {

// The store has an object of this kind for each model that is being learned on
// replicas. Its record is a reflex.stored.SharedWeights.
inline constexpr char kSharedWeightsKind[] = "weights";

// Keeps this server's exploring sessions on their jobs' weights. A server
// *leads* a job whose learner it runs. With replicas it *follows* the others:
// it takes their weights from the store, and writes its sessions' steps to the
// log. The sessions stay on one version while a job changes hands. Thread-safe,
// and slow.
class Explorations {
 public:
  struct Place {
    VersionPtr version;
    std::shared_ptr<Stepper> stepper;
  };

  // All must outlive it.
  Explorations(Catalog& catalog, Store& store, Devices& devices,
               Dispatcher& dispatcher, ExperienceLog& log)
      : catalog_(catalog),
        store_(store),
        devices_(devices),
        dispatcher_(dispatcher),
        log_(log) {}

  ExperienceLog& log() const { return log_; }

  // It changes nothing.
  absl::StatusOr<VersionPtr> Load(const api::Job& job, Graph policy,
                                  uint64_t revision) const;
  // Puts the model's exploring sessions on the weights of `loaded`. Their steps
  // go to the learner, and with `to_log` also to the log. Refuses a policy that
  // the model's guards do not fit.
  absl::StatusOr<Place> Lead(const api::Job& job, VersionPtr loaded,
                             bool to_log);
  // If the job is still running, another replica is expected to lead it.
  void StopLeading(const api::Job& job);

  // Catches up with the jobs that other replicas lead, and then keeps up with
  // them for as long as `patience` while simulators are at work. One thread at
  // a time may call it.
  void Follow(absl::Span<const std::shared_ptr<const api::Job>> jobs,
              Duration patience);

 private:
  struct Entry {
    std::string job;
    Place place;
    bool is_led = false;
    int64_t stamp = 0;  // Of the shared weights that it has.
  };

  // These two put an entry's sessions on its version, and take them off.
  absl::Status Open(const api::Job& job, VersionPtr version)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Close(const std::string& model) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Null unless the model that is served now has an entry for the job.
  Entry* EntryOf(const api::Job& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void DiscardLogIfOver(const api::Job& job);

  // Closes what it no longer follows, and returns the jobs to follow.
  std::vector<const api::Job*> JobsToFollow(
      absl::Span<const std::shared_ptr<const api::Job>> jobs);
  absl::Status TakeWeights(const api::Job& job, int64_t stamp);
  // Returns whether any simulator is waiting for a leader.
  bool SendSpentAllowances();

  Catalog& catalog_;
  Store& store_;
  Devices& devices_;
  Dispatcher& dispatcher_;
  ExperienceLog& log_;
  // These two belong to Follow.
  TimePoint eager_until_;
  std::map<std::string, std::string> failures_;  // As logged, by model.

  Mutex mutex_;
  std::map<std::string, Entry> entries_ ABSL_GUARDED_BY(mutex_);  // By model.
};

}  // namespace reflexd
