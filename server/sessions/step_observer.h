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

 protected:
  ~StepObserver() = default;
};

struct StepMetrics final : StepObserver {
  void Observe(const StepJob& job) override;

  Counter steps;
  Counter retries;
  Histogram queue_time = Histogram::OfDurations();
  Histogram batch_rows = Histogram::OfRows();
};

// Hands each version the observations that it has run on.
struct ObservationFeed final : StepObserver {
  void Observe(const StepJob& job) override;
};

}  // namespace reflexd
