#pragma once

#include "server/observe/metrics.h"
#include "server/sessions/step_job.h"

namespace reflexd {

// Sees each request that a model answers, and changes nothing of it. The job
// still holds its sessions, so each session's steps come in order. Any thread
// may call, with no lock held, and the robot waits meanwhile.
class StepObserver {
 public:
  virtual void Observe(const StepJob& job) = 0;
  // Sees a job in which a row has `clamped` or `refused_by`, even a refused
  // job.
  virtual void ObserveViolations(const StepJob& /*job*/) {}
  // Sees the reports that are new to this server, before the step or the close
  // that brought them. After a crash or a move, another server may see one too.
  virtual void ObserveOutcomes(absl::Span<const Outcome> /*outcomes*/) {}
  // `mark` is of the last step that the robot used, or 0 if it does not say.
  virtual void ObserveClose(const SessionKey& /*session*/, uint32_t /*mark*/) {}

 protected:
  ~StepObserver() = default;
};

struct StepMetrics final : StepObserver {
  explicit StepMetrics(GuardCounts& violations) : violations(violations) {}

  void Observe(const StepJob& job) override;
  void ObserveViolations(const StepJob& job) override;

  GuardCounts& violations;
  Counter steps;
  Counter retries;
  Counter held;  // Rows that waited for a learner.
  Histogram queue_time = Histogram::OfDurations();
  Histogram batch_rows = Histogram::OfRows();
};

// Hands each version the observations that it has run on.
struct ObservationFeed final : StepObserver {
  void Observe(const StepJob& job) override;
};

}  // namespace reflexd
