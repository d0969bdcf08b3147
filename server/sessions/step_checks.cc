#include "server/sessions/step_checks.h"

#include "server/sessions/step_guards.h"

namespace reflexd {
namespace {

void RefuseNonFinite(StepJob& job) {
  for (size_t i = 0; i < job.claims.rows.size(); ++i) {
    if (job.claims.rows[i].finite) continue;
    job.RefuseRow(
        i, absl::OutOfRangeError(
               "the model's result is not finite, or it computed an index or a "
               "whole number out of range, so the session did not move; check "
               "the scale of the input, or reset it"));
  }
}

// A late action is as bad as a wrong one.
void RefuseIfLate(StepJob& job, const Clock& clock) {
  const StepRequest& request = job.request;
  if (job.refused() || request.deadline == kNever ||
      request.deadline_limits_only_the_wait || clock.Now() <= request.deadline)
    return;
  job.result.refusal = {absl::DeadlineExceededError(
      "the step's time ran out while it ran; no session moved")};
}

}  // namespace

void RefuseIfUnwanted(StepJob& job, const Clock& clock) {
  RefuseIfLate(job, clock);
  if (!job.refused() && job.receiver != nullptr && job.receiver->cancelled())
    job.result.refusal = {absl::CancelledError("no session moved")};
}

void CheckResult(StepJob& job, const Clock& clock) {
  RefuseNonFinite(job);
  GuardActions(job);
  RefuseIfLate(job, clock);
}

}  // namespace reflexd
