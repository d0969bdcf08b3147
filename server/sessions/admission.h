#pragma once

// The two moments at which a step holds its model's session table.

#include "server/models/model.h"
#include "server/observe/metrics.h"
#include "server/sessions/step_job.h"

namespace reflexd {

struct StepMetrics {
  Counter steps;
  Counter retries;
  Counter expired;
  Histogram queue_time = Histogram::OfDurations();
  Histogram batch_rows = Histogram::OfRows();
};

struct Admission {
  SessionTable& table;
  StepMetrics& metrics;
  TimePoint now;
  TimePoint expired_before;  // A session last used before this is gone.
  bool stopped;  // The sessions are being saved, so none may change.

  // Whether another job holds one of this one's sessions.
  static bool MustWait(SessionTable& table, const StepJob& job);

  // Claims the job's sessions, and decides what each row does and on which
  // version. Returns false, claiming none, if it must wait.
  bool Admit(const Lineup& lineup, StepJob& job) const;

  // Keeps the new state of each row that ran, unless the job was refused, and
  // gives back all that Admit and the run took.
  void Commit(StepJob& job) const;

  absl::Status CheckNotStopped() const;

  // Returns whether it removed the session. A claimed one never expires.
  bool RemoveIfExpired(Session& session) const;
};

}  // namespace reflexd
