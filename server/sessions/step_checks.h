#pragma once

// What stands between a computed action and the robot. A check refuses the rows
// or the job that fail it, which then move no session.

#include "server/sessions/step_job.h"

namespace reflexd {

// For a job that is still running: whether it is late, or its client has gone.
void RefuseIfUnwanted(StepJob& job, const Clock& clock);

// All checks, for a job that has run.
void CheckResult(StepJob& job, const Clock& clock);

}  // namespace reflexd
