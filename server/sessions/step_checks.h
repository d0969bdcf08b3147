#pragma once

// What stands between a computed action and the robot. A check refuses the rows
// or the job that fail it, which then move no session.

#include "server/sessions/step_job.h"

namespace reflexd {

// A late action is as bad as a wrong one.
void RefuseIfLate(StepJob& job, const Clock& clock);

// All checks, for a job that has run.
void CheckResult(StepJob& job, const Clock& clock);

}  // namespace reflexd
