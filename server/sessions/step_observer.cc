#include "server/sessions/step_observer.h"

namespace reflexd {

void StepMetrics::Observe(const Lineup& /*lineup*/, const StepJob& job) {
  int64_t ran = 0;
  int64_t repeated = 0;
  for (const RowResult& row : job.result.rows) {
    if (!row.refused()) ++(row.repeated ? repeated : ran);
  }
  steps.Add(ran);
  if (repeated > 0) retries.Add(repeated);
}

void ObservationFeed::Observe(const Lineup& lineup, const StepJob& job) {
  if (!lineup.gather_statistics) return;
  for (int64_t i = 0; i < std::ssize(job.result.rows); ++i) {
    const RowResult& row = job.result.rows[i];
    if (row.runs()) row.version->gatherer().Observe(job.claims.inputs.ports, i);
  }
}

}  // namespace reflexd
