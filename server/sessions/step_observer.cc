#include "server/sessions/step_observer.h"

namespace reflexd {

void StepMetrics::Observe(const StepJob& job) {
  int64_t ran = 0;
  int64_t repeated = 0;
  for (const RowResult& row : job.result.rows) {
    if (!row.refused()) ++(row.repeated ? repeated : ran);
  }
  steps.Add(ran);
  if (repeated > 0) retries.Add(repeated);
}

void StepMetrics::ObserveViolations(const StepJob& job) {
  for (const RowResult& row : job.result.rows) {
    violations.Add(row.refused_by, /*were_refused=*/true);
    if (!job.refused() && row.runs())
      violations.Add(row.clamped, /*were_refused=*/false);
  }
}

void ObservationFeed::Observe(const StepJob& job) {
  for (int64_t i = 0; i < std::ssize(job.result.rows); ++i) {
    const RowResult& row = job.result.rows[i];
    if (!row.runs()) continue;
    row.version->Observe(job.claims.inputs.ports, i,
                         job.claims.rows[i].session->key_hash, row.started);
  }
}

}  // namespace reflexd
