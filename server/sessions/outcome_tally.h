#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <vector>

#include "core/base/mutex.h"
#include "server/sessions/step_observer.h"

namespace reflexd {

// Steps by their latency, in buckets that are at most an eighth wide.
struct LatencyCounts {
  static constexpr size_t kBuckets = 256;
  static size_t BucketOf(Duration latency);
  static double MiddleSeconds(size_t bucket);

  std::array<uint64_t, kBuckets> steps = {};
};

// What one version's steps came to, over some time.
struct StepTally {
  uint64_t steps = 0;
  uint64_t violations = 0;
  uint64_t reports = 0;
  uint64_t ended_steps = 0;  // The lengths of the episodes that ended.
  LatencyCounts latency;
};

// An episode that one version ran from its start to its reported end.
struct EndedEpisode {
  uint64_t version = 0;
  uint64_t robot = 0;   // A hash of its session's owner and id.
  uint64_t report = 0;  // A hash that every copy of its last report has.
  double total_reward = 0;
  uint64_t steps = 0;
  bool terminated = false;
  bool may_be_copy = false;  // See Outcome.
};

// What a model's robots did while its canary was neither set nor changed.
struct OutcomePeriod {
  uint64_t canary_serial = 0;
  std::map<uint64_t, StepTally> versions;
  std::vector<EndedEpisode> episodes;
};

// Gathers each version's episodes, guard violations and latency, for the
// metrics and until the experience log takes them. Thread-safe.
class OutcomeTally final : public StepObserver {
 public:
  explicit OutcomeTally(const Clock& clock) : clock_(clock) {}

  // Before the snapshot is published.
  void Configure(const ModelSnapshot& snapshot);

  void Observe(const StepJob& job) override;
  void ObserveViolations(const StepJob& job) override;
  void ObserveOutcomes(absl::Span<const Outcome> outcomes) override;

  // What has been gathered since the last call. Counts of steps alone are held
  // back for up to ten seconds, so that a model whose robots report nothing
  // writes little.
  std::vector<OutcomePeriod> Take();
  // The next Take holds nothing back.
  void Hurry();
  bool IsFilling() const;

  // Of the canary, on this server, if `serial` is still the canary's.
  uint64_t CanaryViolations(uint64_t serial) const;
  // The episodes that have found no room since the last call.
  int64_t TakeDropped();
  void Collect(const ModelSnapshot& snapshot, MetricSink& sink) const;

 private:
  // Since the server started. Prometheus's counters cannot fall, so returns
  // above and below zero are summed apart.
  struct Totals {
    int64_t terminated = 0;
    int64_t truncated = 0;
    double steps = 0;
    double positive_return = 0;
    double negative_return = 0;
  };

  void AddEpisode(const Outcome& outcome) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EndPeriod() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Clock& clock_;

  mutable Mutex mutex_;
  // Its versions keep their entries, so that a step allocates nothing.
  OutcomePeriod period_ ABSL_GUARDED_BY(mutex_);
  std::vector<OutcomePeriod> ended_periods_ ABSL_GUARDED_BY(mutex_);
  int64_t dropped_ ABSL_GUARDED_BY(mutex_) = 0;
  TimePoint due_ ABSL_GUARDED_BY(mutex_);
  uint64_t canary_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t canary_violations_ ABSL_GUARDED_BY(mutex_) = 0;
  // A cache of the latest episodes' `report`, to keep copies out of the
  // metrics.
  std::array<uint64_t, 4096> recent_ ABSL_GUARDED_BY(mutex_) = {};
  std::map<uint64_t, Totals> totals_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reflexd
