#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "server/sessions/pacer.h"
#include "server/sessions/recorder.h"

namespace reflexd {

// Gathers the steps and the reports of the sessions that run a job's weights.
// It counts the reports against an allowance, and simulators wait while that is
// spent. Whoever takes from it gets all of a request or none of it, so a
// learner's rounds begin and end at the same steps on any machine. Thread-safe.
class ExploringFeed {
 public:
  struct Route {
    uint64_t version = 0;  // The job's, or 0 to gather nothing.
    bool to_learner = false;
    bool to_log = false;
  };

  // `pacer` may be null.
  explicit ExploringFeed(Pacer* pacer) : pacer_(pacer) {}

  // Drops what the learner has not taken. A job starts with no allowance.
  void SetRoute(const Route& route);
  // Simulators may go on until this many reports have come, counting those that
  // have yet to be taken.
  void Allow(int64_t reports);
  const std::atomic<bool>& spent() const { return spent_; }
  // Whether the allowance is spent, and some of it has yet to be taken.
  bool IsFull() const;

  // As a StepObserver's, but with the reports of the same message.
  void Observe(const StepJob& job);
  void ObserveClose(const ReportedRows& rows,
                    absl::Span<const Outcome> outcomes);

  // Waits until it is full, or until `deadline`. Null if it has nothing.
  std::unique_ptr<GatheredSteps> TakeForLearner(TimePoint deadline);
  // Also gives the route that the steps were gathered for.
  std::unique_ptr<GatheredSteps> TakeForLog(Route& route);
  // To return what was taken, and for their counts. Both gather for kStore.
  Recorder& for_learner() { return for_learner_; }
  Recorder& for_log() { return for_log_; }

 private:
  // Returns whether they have filled it.
  bool Count(absl::Span<const Outcome> outcomes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Pacer* const pacer_;
  std::atomic<bool> on_ = false;
  std::atomic<bool> spent_ = false;
  Recorder for_learner_;
  Recorder for_log_;

  mutable Mutex mutex_;
  CondVar filled_;
  Route route_ ABSL_GUARDED_BY(mutex_);
  int64_t allowance_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t untaken_ ABSL_GUARDED_BY(mutex_) = 0;  // Reports.
};

}  // namespace reflexd
